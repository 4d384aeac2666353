"""The short cuts taken on local files, at their real sizes, beside the general way."""

import asyncio
import os
import random
from contextlib import closing

import pytest

from recordfeed_engine.core.errors import DataLoss, Error, NotFound
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.files.storage.local import LocalStorage
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.buffered import BufferedOrder
from recordfeed_engine.stream.fetch import Fetch
from tests.support.engine import ID_OPTIONS, add_jitter, drain, ids_of, stream, with_engine
from tests.support.order import epoch_order
from tests.support.records import example, flip_bit, frame, write_ids, write_records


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


@pytest.mark.parametrize("always_cached", [True, False])
@pytest.mark.parametrize("shuffle", [True, False])
def test_many_small_files_keep_their_order_among_other_kinds(tmp_path, shuffle, always_cached):
    # Small, empty, large, compressed, and small but inflating to several chunks.
    kinds = [(20, 9, ""), (0, 0, ""), (20, 9000, ""), (20, 9, "GZIP"), (40, 100_000, "GZIP")]
    files = []
    for index, kind in enumerate(random.Random(2).choices(kinds, [80, 5, 3, 10, 2], k=500)):
        count, size, compression = kind
        files.append(list(range(100 * index, 100 * index + count)))
        records = [example(id=[n], pad=[bytes(size)]) for n in files[-1]]
        path = write_records(tmp_path / f"{index:03d}", records, compression)
        if kind == kinds[0] and index % 50 == 49:
            flip_bit(path, 20)
            del files[-1][0]

    async def run(engine):
        if not always_cached:
            add_jitter(engine)
        options = {"shuffle": shuffle, "file_buffer_size": 100, "num_epochs": 2}
        return await drain(engine, on_error="skip", **options)

    batches, end = with_engine(tmp_path, run)
    epochs = [epoch_order(files, epoch, file_buffer_size=100, shuffle=shuffle) for epoch in (0, 1)]
    assert ids_of(batches) == epochs[0] + epochs[1]
    assert end["skipped"] == 2 * sum(len(ids) == 19 for ids in files) > 0


def test_a_small_file_that_goes_away_fails_the_stream_in_its_place(tmp_path, monkeypatch):
    write_ids(tmp_path, [10] * 300)
    doomed, read = sorted(tmp_path.iterdir())[200], LocalStorage._read

    def remove_and_read(*arguments):
        doomed.unlink(missing_ok=True)
        return read(*arguments)

    async def ids_until_it_fails(engine):
        options = StreamOptions.read(ID_OPTIONS | {"shuffle": False, "batch_size": 10}, Limits())
        ids = []
        with closing(await engine.open_stream(options)) as opened:
            monkeypatch.setattr(LocalStorage, "_read", remove_and_read)
            with pytest.raises(NotFound, match=doomed.name):
                while batches := await opened.next():
                    ids += [n for batch in batches for n in batch.body["id"].tolist()]
        return ids

    assert with_engine(tmp_path, ids_until_it_fails) == list(range(2000))


def test_a_fault_in_choosing_the_next_file_ends_the_stream(tmp_path, monkeypatch):
    write_ids(tmp_path, [10] * 3)
    monkeypatch.setattr(BufferedOrder, "file_order", lambda *_: 1 / 0)
    with pytest.raises(Error) as raised:
        with_engine(tmp_path, lambda engine: asyncio.wait_for(drain(engine), 60))
    assert raised.value.code == "internal"
