"""Streams that would not all fit in memory at once."""

import asyncio

import pytest

from recordfeed_engine.core.errors import ResourceExhausted
from recordfeed_engine.core.limits import GIB, MIB, Limits
from tests.support.engine import drain, ids_of, stream, with_engine
from tests.support.records import example, write_ids, write_records


def test_64_loader_workers_take_turns(tmp_path):
    write_ids(tmp_path, [32 * 64 * 2])
    wide = {"dtype": "float32", "shape": [40_000], "default": 1.0}  # 5 MB a batch
    options = {"features": {"id": "int64", "wide": wide}, "world_size": 8, "step_stride": 8}

    async def run(engine):
        places = [{"rank": n // 8, "step_offset": n % 8} for n in range(64)]
        return await asyncio.gather(*(drain(engine, **options, **place) for place in places))

    workers = with_engine(tmp_path, run, limits=Limits(memory_limit=64 * MIB))
    assert sorted(n for batches, _ in workers for n in ids_of(batches)) == list(range(4096))


def write_records_of_20_megabytes(folder):
    for part in range(4):
        records = [example(id=[4 * part + n], pad=[bytes(20_000_000)]) for n in range(4)]
        write_records(folder / f"{part}", records)


def test_records_of_20_megabytes_run_under_a_gibibyte(tmp_path):
    write_records_of_20_megabytes(tmp_path)
    batches, _ = stream(tmp_path, limits=Limits(memory_limit=GIB), batch_size=2, num_epochs=2)
    assert sorted(ids_of(batches)) == sorted([*range(16)] * 2)

    async def from_a_store(engine):
        engine.catalog.storage.is_local = False
        with pytest.raises(ResourceExhausted, match=r"lower file_(buffer_size|parallelism)"):
            await drain(engine, batch_size=2)
        return await drain(engine, batch_size=2, file_buffer_size=1, file_parallelism=1)

    batches, _ = with_engine(tmp_path, from_a_store, limits=Limits(memory_limit=256 * MIB))
    assert sorted(ids_of(batches)) == list(range(16))


def test_working_ahead_of_a_slow_trainer_does_not_use_up_the_memory(tmp_path):
    write_records_of_20_megabytes(tmp_path)

    async def from_a_store(engine):
        engine.catalog.storage.is_local = False
        options = {"batch_size": 2, "file_buffer_size": 1, "file_parallelism": 1}
        return await drain(engine, step_seconds=0.15, **options)

    batches, _ = with_engine(tmp_path, from_a_store, limits=Limits(memory_limit=224 * MIB))
    assert sorted(ids_of(batches)) == list(range(16))


def test_500_small_sources_run_under_a_gibibyte(tmp_path):
    for source in range(500):
        write_records(tmp_path / f"{source}", [example(id=[source], pad=[bytes(1000)])] * 20)
    sources = {f"s{source}": f"{source}" for source in range(500)}
    options = {"file_pattern": None, "sources": sources, "on_exhausted": "continue"}
    batches, _ = stream(tmp_path, limits=Limits(memory_limit=GIB), batch_size=500, **options)
    assert sorted(ids_of(batches)) == sorted([*range(500)] * 20)
