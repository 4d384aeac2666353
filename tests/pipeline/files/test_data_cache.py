"""`--data-cache`: plain copies of remote and compressed files, which change no order."""

import asyncio
import errno
import os
import random
import shutil
from contextlib import closing

import pytest

from benchmarks.slow_store import SlowStore
from recordfeed_engine.core.errors import DataLoss, InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.options.stream import StreamOptions
from tests.support.engine import ID_OPTIONS, drain, ids_of, stream, with_engine
from tests.support.forked import run_command
from tests.support.http import Server, eventually
from tests.support.metrics import scrape
from tests.support.records import example, flip_bit, write_ids, write_records

FILES, RECORDS = 8, 300
OPTIONS = {"file_buffer_size": 400, "file_parallelism": 3, "batch_size": 100}


def write_files(folder, compression="GZIP", first=0):
    noise = random.Random(0).randbytes
    for file in range(FILES):
        ids = range(first + file * RECORDS, first + (file + 1) * RECORDS)
        records = [example(id=[n], pad=[noise(500)]) for n in ids]
        write_records(folder / f"part-{file}", records, compression)
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def cached(tmp_path, size=None):
    return Limits(data_cache=str(tmp_path / "cache"), data_cache_bytes=size)


def expected_ids(tmp_path, **options):
    return ids_of(stream(write_files(tmp_path / "plain", ""), **OPTIONS | options)[0])


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("shuffle", [True, False, "global"])
def test_five_epochs_from_a_bucket_fetch_each_byte_once(tmp_path, shuffle, compression):
    pytest.importorskip("obstore")
    data, options = write_files(tmp_path / "data", compression), {"shuffle": shuffle}
    flags = "--data-cache", tmp_path / "cache", "--state-dir", tmp_path / "state"
    with SlowStore(data, 0.002) as store, Server("s3://bucket", *flags, env=store.env()) as server:
        ids = server.ids(file_pattern="part-*", num_epochs=5, **OPTIONS | options)
        metrics = scrape(server.url)
    assert ids == expected_ids(tmp_path, num_epochs=5, **options)
    # Planning looks at the files' starts too, which in files this small is most of them.
    assert size_of(data) <= store.counts["bytes"] < 2.1 * size_of(data)
    assert metrics["read_bytes_total"] == size_of(data)
    assert metrics["data_cache_bytes"] == metrics["data_cache_filled_bytes_total"]
    assert metrics["data_cache_bytes"] == size_of(tmp_path / "plain") == size_of(tmp_path / "cache")
    assert metrics["data_cache_misses_total"] == FILES
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700


def test_a_cache_of_half_the_data_serves_half_of_each_later_epoch(tmp_path):
    data = write_files(tmp_path / "data")

    async def run(engine):
        read = []
        for epoch in range(4):
            await drain(engine, start_epoch=epoch, **OPTIONS)
            read.append(engine.resources.totals.bytes_read - sum(read))
        return read

    half = size_of(write_files(tmp_path / "plain", "")) // 2 + 1000
    first, *later = with_engine(data, run, limits=cached(tmp_path, half))
    assert first == size_of(data) and max(later) <= 0.6 * first
    assert size_of(tmp_path / "cache") <= half


def flip_in_each(cache, byte):
    for path in cache.glob("*.tfrecord"):
        flip_bit(path, byte)


MISHAPS = {
    "deleted": lambda cache: shutil.rmtree(cache, ignore_errors=True),
    "cut": lambda cache: [os.truncate(path, 5000) for path in cache.glob("*.tfrecord")],
    "payload": lambda cache: flip_in_each(cache, 100_000),
    "header": lambda cache: flip_in_each(cache, 1),
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("when", ["between", "during"])
@pytest.mark.parametrize("origin", ["GZIP", "store"])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"shuffle": "global"}], ids=str)
def test_a_damaged_or_deleted_copy_loses_nothing(tmp_path, options, origin, when, mishap):
    data = write_files(tmp_path / "data", origin.replace("store", ""))
    options = ID_OPTIONS | OPTIONS | options | {"num_epochs": 6}

    async def run(engine):
        engine.catalog.storage.is_local = origin != "store"
        await drain(engine, **options | {"num_epochs": 1})
        assert len(list((tmp_path / "cache").glob("*.tfrecord"))) == FILES
        ids = []
        if when == "between":
            MISHAPS[mishap](tmp_path / "cache")
        with closing(await engine.open_stream(StreamOptions.read(options, Limits()))) as opened:
            while batches := await opened.next():
                if when == "during" and not ids:
                    MISHAPS[mishap](tmp_path / "cache")
                ids += [n for batch in batches for n in batch.body["id"].tolist()]
            assert opened.skipped == 0
        return ids

    assert with_engine(data, run, limits=cached(tmp_path)) == expected_ids(tmp_path, **options)


def test_a_replaced_file_is_never_served_from_its_old_copy(tmp_path):
    data = write_files(tmp_path / "data")
    stream(data, limits=cached(tmp_path))
    write_files(data, first=10_000)
    assert min(ids_of(stream(data, limits=cached(tmp_path))[0])) == 10_000


def test_a_damaged_original_is_reported_every_time_and_never_cached(tmp_path):
    data = write_files(tmp_path / "data")
    flip_bit(data / "part-3", 50_000)
    for _ in range(2):
        with pytest.raises(DataLoss, match="part-3"):
            stream(data, limits=cached(tmp_path))
        assert stream(data, limits=cached(tmp_path), on_error="skip")[1]["skipped"] >= 1
    assert len(list((tmp_path / "cache").iterdir())) == FILES - 1


def test_a_full_disk_only_gives_up_the_copies(tmp_path, monkeypatch):
    def full(descriptor, data, write=os.write):
        if len(data) > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    data, expected = write_files(tmp_path / "data"), expected_ids(tmp_path)
    monkeypatch.setattr(os, "write", full)
    assert ids_of(stream(data, limits=cached(tmp_path), **OPTIONS)[0]) == expected
    assert not list((tmp_path / "cache").iterdir())


def test_a_kill_while_it_fills_leaves_a_draft_that_the_next_server_removes(tmp_path):
    noise = random.Random(0).randbytes
    records = [example(id=[n], pad=[noise(20_000)]) for n in range(3000)]
    write_records(tmp_path / "data/part", records, "ZLIB")
    cache = tmp_path / "cache"
    with Server(tmp_path / "data", "--data-cache", cache) as server:
        options = {"file_pattern": "part", "shuffle": False, "format": "safetensors"}
        with server.http.stream("POST", "/v1/batches", json=options):  # and never read
            eventually(lambda: list(cache.glob("*.draft")))
            server.kill()
    assert [path.suffix for path in cache.iterdir()] == [".draft"]
    batches, _ = stream(tmp_path / "data", limits=cached(tmp_path), shuffle=False)
    assert ids_of(batches) == list(range(3000))
    assert [path.suffix for path in cache.iterdir()] == [".tfrecord"]


def test_two_servers_share_one_cache(tmp_path):
    data, flags = write_files(tmp_path / "data"), ("--data-cache", tmp_path / "cache")
    options = OPTIONS | {"file_pattern": "part-*", "num_epochs": 3}

    async def both(*servers):
        return await asyncio.gather(*(asyncio.to_thread(each.ids, **options) for each in servers))

    with Server(data, *flags) as first, Server(data, *flags) as second:
        assert asyncio.run(both(first, second)) == [expected_ids(tmp_path, num_epochs=3)] * 2
    assert size_of(tmp_path / "cache") == size_of(tmp_path / "plain")


def test_the_global_shuffle_names_the_flags_and_evicts_other_data_for_its_own(tmp_path):
    data, other = write_files(tmp_path / "data"), write_files(tmp_path / "other")
    with pytest.raises(InvalidArgument, match="--data-cache DIR"):
        stream(data, shuffle="global")
    with pytest.raises(InvalidArgument, match="--data-cache-bytes"):
        stream(data, shuffle="global", limits=cached(tmp_path, size_of(data) // 2))
    room = cached(tmp_path, size_of(data) * 3 // 2)
    stream(other, limits=room)
    assert stream(data, shuffle="global", limits=room)[1]["records"] == FILES * RECORDS
    assert size_of(tmp_path / "cache") <= room.data_cache_bytes


def test_the_sources_of_a_mix_do_not_evict_each_other(tmp_path):
    first, _ = (write_files(tmp_path / "data" / name) for name in "ab")
    options = {"file_pattern": None, "sources": {"a": "a", "b": "b"}, "shuffle": "global"}
    with pytest.raises(InvalidArgument, match="--data-cache-bytes"):
        stream(tmp_path / "data", limits=cached(tmp_path, size_of(first) * 3 // 2), **options)


@pytest.mark.parametrize("size", [100, 30_000])
def test_a_split_may_end_inside_a_compressed_file(tmp_path, size):
    write_ids(tmp_path / "data", [size] * 3, "GZIP")
    options = {"split": f"[:{size * 3 // 2}]", "num_epochs": 2, "shuffle": False}
    for _ in range(2):
        batches, _ = stream(tmp_path / "data", limits=cached(tmp_path), batch_size=1000, **options)
        assert ids_of(batches) == [*range(size * 3 // 2)] * 2
        shutil.rmtree(tmp_path / "cache")


def test_a_cached_gzip_file_resumes_without_being_read(tmp_path):
    data = write_files(tmp_path / "data")
    batches, _ = stream(data, limits=cached(tmp_path), **OPTIONS)

    async def run(engine):
        assert (await drain(engine, cursor=batches[20]["cursor"], **OPTIONS))[0] == batches[21:]
        return engine.catalog.cache.misses

    assert with_engine(data, run, limits=cached(tmp_path)) == 0
    assert stream(data, cursor=batches[20]["cursor"], **OPTIONS)[0] == batches[21:]


def test_the_index_command_fills_it(tmp_path):
    data, env = write_files(tmp_path / "data"), {"XDG_STATE_HOME": str(tmp_path / "state")}
    for _ in range(2):  # the second time, the index is stored already
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        ran = run_command("index", data / "part-*", "--data-cache", tmp_path / "cache", env=env)
        assert ran.returncode == 0, ran.stderr
    assert len(list((tmp_path / "cache").iterdir())) == FILES
    flags = "--data-cache", tmp_path / "cache"
    with Server(tmp_path / "data", *flags, env=env) as server:
        assert len(server.ids(file_pattern="part-*", shuffle="global")) == FILES * RECORDS
        assert scrape(server.url)["data_cache_misses_total"] == 0


def test_a_cache_under_root_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="under ROOT"):
        stream(write_files(tmp_path), limits=cached(tmp_path))


@pytest.mark.parametrize("options", [{}, {"split": "[:90%]"}, {"shuffle": "global"}], ids=str)
def test_a_gzip_shard_of_no_bytes_is_damage(tmp_path, options):
    data = write_files(tmp_path / "data")
    (data / "part-9.gz").touch()
    with pytest.raises(DataLoss, match=r"part-9.gz.*no bytes"):
        stream(data, limits=cached(tmp_path), **options)
    if not options:
        _, end = stream(data, on_error="skip")
        assert (end["records"], end["skipped"]) == (FILES * RECORDS, 1)
        assert run_command("verify", data).returncode == 1
