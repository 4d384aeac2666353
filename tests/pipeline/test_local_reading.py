"""The short cuts taken on local files, at their real sizes, beside the general way."""

import os
import random

import pytest

from pipeline.runtime.errors import DataLoss
from pipeline.runtime.limits import MIB
from pipeline.streaming.fetch import Fetch
from tests.support.engine import drain, ids_of, stream, with_engine
from tests.support.records import example, flip_bit, frame, write_records


def padded(sizes):
    return [example(id=[n], pad=[bytes(size)]) for n, size in enumerate(sizes)]


def batches_and_skips(folder, is_local):
    async def run(engine):
        engine.catalog.storage.is_local = is_local
        batches, end = await drain(engine, on_error="skip", file_buffer_size=9, batch_size=16)
        return [batch["ids"] for batch in batches], end["skipped"]

    return with_engine(folder, run)


@pytest.mark.parametrize("sizes", [[100_000], [5, 200_000], [700], [300] * 400 + [3 * MIB]])
@pytest.mark.parametrize("fault", ["none", "payload", "length", "cut"])
def test_a_long_file_gives_what_it_would_from_a_store(tmp_path, sizes, fault):
    count = len(sizes) * (10 * MIB // sum(sizes))
    records = padded(random.Random(0).sample(sizes * (count // len(sizes)), count))
    path, victim = write_records(tmp_path / "part", records), count * 2 // 3
    offset = sum(len(frame(record)) for record in records[:victim])
    expected = set(range(count if fault in ("none", "payload") else victim))
    if fault == "cut":
        os.truncate(path, offset + 20)
    elif fault != "none":
        flip_bit(path, offset + (20 if fault == "payload" else 1))
        expected.discard(victim)
    batches, skipped = batches_and_skips(tmp_path, is_local=True)
    assert (batches, skipped) == batches_and_skips(tmp_path, is_local=False)
    assert sorted(n for batch in batches for n in batch) == sorted(expected)
    assert skipped == (fault != "none")


def test_records_across_the_ends_of_reads_come_whole(tmp_path):
    sizes = random.Random(1).choices([0, 1, 900, 20_000, 400_000], [20, 20, 20, 5, 1], k=2000)
    write_records(tmp_path / "part", padded(sizes))
    assert ids_of(stream(tmp_path, shuffle=False)[0]) == list(range(2000))


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_file_replaced_before_its_records_are_fetched_is_an_error(tmp_path, monkeypatch, shuffle):
    path = write_records(tmp_path / "data/part", padded([100_000] * 60))
    other = write_records(tmp_path / "other", padded([100_000] * 60)[::-1])
    read_local = Fetch._read_local

    def replace_and_read(*arguments):
        if other.exists():
            other.replace(path)  # every frame of it is sound, and of the expected size
        read_local(*arguments)

    monkeypatch.setattr(Fetch, "_read_local", replace_and_read)
    with pytest.raises(DataLoss, match="replaced"):
        stream(tmp_path / "data", shuffle=shuffle)


def test_one_small_batch_reads_little_of_many_long_files(tmp_path):
    path = write_records(tmp_path / "00", padded([1000] * 6000))
    for copy in range(1, 16):
        (tmp_path / f"{copy:02d}").write_bytes(path.read_bytes())

    async def bytes_read(engine):
        batches, _ = await drain(engine, shuffle=False, batch_size=32, max_batches=1)
        assert ids_of(batches) == list(range(32))
        return engine.resources.totals.bytes_read

    assert with_engine(tmp_path, bytes_read) < 6 * MIB


def test_a_step_across_two_epochs_does_not_keep_two_buffers(tmp_path):
    count, size = 15_000, 10_000
    write_records(tmp_path / "part", padded([size] * count))

    async def peak(engine):
        batches, _ = await drain(engine, num_epochs=2, file_buffer_size=count, batch_size=64)
        assert len(ids_of(batches)) == 2 * count
        return engine.resources.budget.peak

    assert count * size < with_engine(tmp_path, peak) < 1.8 * count * size
