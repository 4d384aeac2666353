"""Mapped and small local files, at their real sizes, beside the way that a store is read."""

import asyncio
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from recordfeed_engine.core.errors import DataLoss, Error, NotFound, Unavailable
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.files.reading import local_files
from recordfeed_engine.files.storage import local
from recordfeed_engine.files.storage.local import LocalStorage
from recordfeed_engine.files.storage.mappings import Mapping
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.buffered import BufferedOrder
from recordfeed_engine.stream import fetch_kernels
from tests.support.engine import ID_OPTIONS, add_jitter, drain, ids_of, stream, with_engine
from tests.support.http import eventually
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


def overwrite(path, other):
    with path.open("r+b") as file:
        file.write(other.read_bytes())


CHANGES = {
    "emptied": (lambda path, _: os.truncate(path, 0), DataLoss, "shortened"),
    "shortened": (lambda path, _: os.truncate(path, 1_000_000), DataLoss, "shortened"),
    "replaced": (lambda path, other: other.replace(path), DataLoss, "replaced"),
    "overwritten": (overwrite, DataLoss, "replaced or changed"),
    "deleted": (lambda path, _: path.unlink(), NotFound, "no longer exists"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("shuffle", [True, "global"])
@pytest.mark.parametrize("size", [500, 100_000])
def test_a_mapped_file_that_changes_ends_the_stream(
    tmp_path, monkeypatch, size, shuffle, on_error, change
):
    records = [example(id=[1000 + n], pad=[bytes(size)]) for n in range(6_000_000 // size)]
    path = write_records(tmp_path / "data/part", records)
    # Every frame of the other is sound, and of the expected size.
    other = write_records(
        tmp_path / "other", [example(id=[9999 + 5000], pad=[bytes(size)])] * len(records)
    )
    act, kind, said = CHANGES[change]
    gather, changed = fetch_kernels.gather_checked, threading.Lock()

    def change_and_gather(references, states, *rest):
        if fetch_kernels.MAPPED in states and changed.acquire(blocking=False):
            act(path, other)
        return gather(references, states, *rest)

    async def ids_until_it_fails(engine):
        options = ID_OPTIONS | {"shuffle": shuffle, "on_error": on_error, "num_epochs": 0}
        ids = []
        with closing(await engine.open_stream(StreamOptions.read(options, Limits()))) as opened:
            with pytest.raises(kind, match=said):
                while batches := await opened.next():
                    ids += [n for batch in batches for n in batch.body["id"].tolist()]
            assert opened.skipped == 0
        return ids

    monkeypatch.setattr(fetch_kernels, "gather_checked", change_and_gather)
    assert set(with_engine(tmp_path / "data", ids_until_it_fails)) <= set(range(1000, 13_000))
    assert changed.locked()


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_file_that_is_cut_under_its_reader_is_not_taken_for_damage(
    tmp_path, monkeypatch, on_error
):
    path = write_records(tmp_path / "part", padded([500] * 4000))
    monkeypatch.setattr(Mapping, "read_ahead", lambda *_: os.truncate(path, 4096))
    with pytest.raises(DataLoss, match="shortened"):
        stream(tmp_path, on_error=on_error)


def test_a_bus_error_outside_our_mappings_still_ends_the_process(tmp_path):
    script = """
import mmap, os
from recordfeed_engine.files.storage.mappings import guard_mappings, map_file
guard_mappings()
with open("file", "w+b") as file:
    file.write(b"x" * 9000), file.flush()
    ours, theirs = map_file(file.fileno(), 9000), mmap.mmap(file.fileno(), 0)
    file.truncate(0)
print(ours.view()[5000])
print(theirs[5000])
"""
    ran = subprocess.run(
        [sys.executable, "-uc", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ran.stdout, ran.returncode) == ("0\n", -signal.SIGBUS), ran.stderr


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_mappings_are_bounded_and_end_with_their_stream(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(local_files, "_MOST_TOUCHED_BYTES", MIB)
    files = write_ids(tmp_path, [3000] * 5, padding=100)
    batches, _ = stream(tmp_path, shuffle=shuffle, num_epochs=2, batch_size=500)
    assert sorted(ids_of(batches)) == sorted([n for ids in files for n in ids] * 2)
    eventually(lambda: str(tmp_path) not in Path("/proc/self/maps").read_text(), 5)


@pytest.mark.parametrize("size", [100, 50_000])
@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_fuse_mount_may_give_a_file_a_new_inode(tmp_path, monkeypatch, shuffle, size):
    monkeypatch.setattr(local, "_file_system", lambda _: local._FUSE)
    path = write_records(tmp_path / "data/part", padded([size] * (count := 3_000_000 // size)))

    async def run(engine):
        options = ID_OPTIONS | {"shuffle": shuffle, "num_epochs": 3, "batch_size": count // 20}
        with closing(await engine.open_stream(StreamOptions.read(options, Limits()))) as opened:
            while await opened.next():
                shutil.copy2(path, tmp_path / "copy").replace(path)
            return opened.records

    assert with_engine(tmp_path / "data", run) == 3 * count


def test_running_out_of_descriptors_once_has_no_lasting_effect(tmp_path, monkeypatch):
    write_ids(tmp_path, [3000], padding=100)

    def no_descriptor(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async def run(engine):
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="Too many"):
            patch.setattr(os, "open", no_descriptor)
            await drain(engine)
        with mock.patch.object(local_files, "map_file", wraps=local_files.map_file) as mapped:
            assert (await drain(engine))[1]["records"] == 3000
        assert mapped.called

    with_engine(tmp_path, run)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_reading_a_store_stops_near_the_end_of_a_split(tmp_path, compression):
    noise = random.Random(0).randbytes
    path = write_records(
        tmp_path / "part", [example(id=[n], pad=[noise(1000)]) for n in range(20_000)], compression
    )

    async def run(engine):
        engine.catalog.storage.is_local = False
        await drain(engine, split="[:2%]")  # which builds the index
        before = engine.resources.totals.bytes_read
        assert (await drain(engine, split="[:2%]", num_epochs=5))[1]["records"] == 2000
        return engine.resources.totals.bytes_read - before

    assert with_engine(tmp_path, run) < 5 * 0.025 * path.stat().st_size


def test_a_resume_leaves_large_records_that_it_replays_unread(tmp_path):
    write_records(tmp_path / "part", padded([100_000] * 600))
    options = {"file_buffer_size": 50, "batch_size": 8}
    batches, _ = stream(tmp_path, **options)

    async def run(engine):
        resumed, _ = await drain(engine, cursor=batches[60]["cursor"], max_batches=1, **options)
        assert resumed == batches[61:62]
        return engine.resources.totals.bytes_read

    assert with_engine(tmp_path, run) < 15_000_000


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
        engine.catalog.storage.is_local = False  # so that the buffer holds the bytes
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
    doomed, read = sorted(tmp_path.iterdir())[200], LocalStorage.read_blocking

    def remove_and_read(*arguments):
        doomed.unlink(missing_ok=True)
        return read(*arguments)

    async def ids_until_it_fails(engine):
        options = StreamOptions.read(ID_OPTIONS | {"shuffle": False, "batch_size": 10}, Limits())
        ids = []
        with closing(await engine.open_stream(options)) as opened:
            monkeypatch.setattr(LocalStorage, "read_blocking", remove_and_read)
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


def test_a_small_file_that_inflates_to_many_times_its_size_is_read_once(tmp_path):
    write_records(
        tmp_path / "part", [example(id=[n], pad=[bytes(500)]) for n in range(800)], "GZIP"
    )

    async def bytes_read(engine):
        batches, _ = await drain(engine, shuffle=False)
        assert ids_of(batches) == list(range(800))
        return engine.resources.totals.bytes_read

    assert with_engine(tmp_path, bytes_read) == (tmp_path / "part").stat().st_size
