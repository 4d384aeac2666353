"""`shuffle: "global"` and its index."""

import asyncio
import os
import threading
from collections import Counter

import numpy as np
import pytest

import recordfeed
from recordfeed_engine.catalog import index_building
from recordfeed_engine.core.errors import Conflict, DataLoss, InvalidArgument, Unavailable
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.engine import Engine
from tests.support.engine import drain, ids_of, stream, with_engine
from tests.support.forked import run_command
from tests.support.http import Server, error_of
from tests.support.metrics import scrape
from tests.support.order import global_order
from tests.support.records import example, flip_bit, frame, write_ids, write_records

GLOBAL = {"shuffle": "global"}


def with_index(root, folder, work):
    """As a server that has just started, and keeps its indexes in `folder`."""

    async def run():
        async with Engine(str(root), Limits(), 2, index_dir=folder) as engine:
            return await work(engine)

    return asyncio.run(run())


def ids_and_bytes(root, folder, **options):
    async def run(engine):
        batches, _ = await drain(engine, **GLOBAL | options)
        return ids_of(batches), engine.resources.totals.bytes_read

    return with_index(root, folder, run)


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 513, 4097])
def test_each_epoch_is_the_documented_permutation(tmp_path, count):
    write_ids(tmp_path, [count // 3, 0, count - count // 3])
    ids = ids_of(stream(tmp_path, num_epochs=2, batch_size=500, file_random_seed=5, **GLOBAL)[0])
    assert ids == [n for epoch in range(2) for n in global_order(range(count), epoch, 5)]
    assert sorted(ids[:count]) == list(range(count))


def test_small_datasets_are_shuffled_uniformly(tmp_path):
    write_ids(tmp_path, [3, 1])
    ids = ids_of(stream(tmp_path, num_epochs=2400, batch_size=400, **GLOBAL)[0])
    counts = np.array(list(Counter(map(tuple, np.reshape(ids, (-1, 4)).tolist())).values()))
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 49.7  # passed once in 1,000 times by chance


def test_one_class_files_are_mixed_and_a_rank_reads_only_its_own(tmp_path):
    for label in range(100):
        records = frame(example(id=[label], pad=[bytes(200)])) * 1024
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/class-{label}").write_bytes(records)
    root, folder = tmp_path / "data", tmp_path / "index"
    labels, _ = ids_and_bytes(root, folder, batch_size=256)
    classes = [len(set(batch)) for batch in np.reshape(labels, (-1, 256))]
    assert 92 <= np.mean(classes) < 93
    assert stored_bytes(folder) < 5 * len(labels)
    _, read = ids_and_bytes(root, folder, batch_size=256, world_size=8, rank=3)
    assert read == pytest.approx(stored_bytes(root) / 8, rel=0.01)


def test_a_resume_replays_nothing_and_its_cursor_is_short(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [2000, 3000])
    options = GLOBAL | {"batch_size": 100, "file_random_seed": -(2**63)}
    options |= {"split": "[:10%]+[20%:100%]", "where": "id % 1000 != 123456789", "num_epochs": 9}
    batches, _ = with_index(root, folder, lambda engine: drain(engine, **options))
    assert max(len(batch["cursor"]) for batch in batches) < 200
    plain = {"batch_size": 100, "max_batches": 1}
    cursor = with_index(root, folder, lambda e: drain(e, **GLOBAL, batch_size=4500))[0][0]["cursor"]
    ids, read = ids_and_bytes(root, folder, cursor=cursor, **plain)
    assert ids == global_order(range(5000))[4500:4600] and read < stored_bytes(root) / 45


@pytest.mark.parametrize("fault", ["truncated", "flipped", "empty", "foreign", "stale", "newer"])
def test_an_index_that_does_not_fit_is_rebuilt(tmp_path, fault):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [100, 150], padding=10)
    expected, first_read = ids_and_bytes(root, folder)
    assert (expected, first_read) == (global_order(range(250)), 2 * stored_bytes(root))
    assert ids_and_bytes(root, folder) == (expected, stored_bytes(root))
    small, large = sorted(folder.iterdir(), key=lambda file: file.stat().st_size)
    sound = small.read_bytes()
    if fault == "stale":
        write_ids(root, [100], padding=20)
    elif fault == "flipped":
        flip_bit(small, 200)
    else:
        others = {"truncated": sound[:-40], "empty": b"", "foreign": large.read_bytes()}
        small.write_bytes(others.get(fault, sound[:4] + b"\2" + sound[5:]))
    again = (root / "part-00000").stat().st_size
    assert ids_and_bytes(root, folder) == (expected, stored_bytes(root) + again)
    assert ids_and_bytes(root, folder) == (expected, stored_bytes(root))


def test_a_change_that_hides_from_the_files_version_fails_once_and_is_then_indexed(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    records = [example(id=[n], pad=[bytes(n)]) for n in range(50)]
    path = write_records(root / "part", records)
    ids_and_bytes(root, folder)
    before = path.stat()
    write_records(path, records[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataLoss, match="'part' has changed"):
        ids_and_bytes(root, folder, on_error="skip")
    assert ids_and_bytes(root, folder)[0] == global_order(range(49, -1, -1))


def test_an_index_that_cannot_be_stored_is_kept_in_memory_and_built_once(tmp_path):
    write_ids(tmp_path / "data", [100, 150])
    (tmp_path / "file").touch()

    async def run(engine):
        for _ in range(2):
            ranks = (drain(engine, rank=rank, world_size=4, **GLOBAL) for rank in range(4))
            assert sum(end["records"] for _, end in await asyncio.gather(*ranks)) == 250
        return engine.resources.totals.bytes_read

    read = with_index(tmp_path / "data", tmp_path / "file/index", run)
    assert read == 3 * stored_bytes(tmp_path / "data")


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("size", [10, 80_000])
def test_damaged_records_keep_their_places(tmp_path, size, is_local):
    records = [example(id=[n], pad=[bytes(size)]) for n in range(40)]
    framed = len(frame(records[0]))
    flip_bit(write_records(tmp_path / "a", records[:20]), 7 * framed + 20)
    os.truncate(write_records(tmp_path / "b", records[20:]), 15 * framed + 20)

    async def run(engine):
        engine.catalog.storage.is_local = is_local
        batches, end = await drain(engine, on_error="skip", batch_size=4, **GLOBAL)
        order = global_order(range(36))
        steps = [[n for n in order[at : at + 4] if n not in (7, 35)] for at in range(0, 36, 4)]
        assert ([batch["ids"] for batch in batches], end["skipped"]) == (steps, 2)
        for pattern, record, said in (("a", 7, "checksum is wrong"), ("b", 15, "truncated")):
            with pytest.raises(DataLoss, match=said) as raised:
                await drain(engine, file_pattern=pattern, **GLOBAL)
            assert raised.value.details == {
                "file": pattern,
                "record": record,
                "offset": record * framed,
            }
        chosen, end = await drain(engine, on_error="skip", where="id >= 0", batch_size=4, **GLOBAL)
        assert (ids_of(chosen), end["skipped"]) == (ids_of(batches), 2)
        assert [batch["size"] for batch in chosen] == [4] * 8 + [2]

    with_engine(tmp_path, run)


def test_a_cursor_is_refused_once_damage_has_changed_the_number_of_records(tmp_path):
    write_ids(tmp_path, [50, 50])
    cursor = stream(tmp_path, **GLOBAL)[0][0]["cursor"]
    flip_bit(tmp_path / "part-00001", 2)
    with pytest.raises(Conflict, match="numbers of records differ"):
        stream(tmp_path, cursor=cursor, on_error="skip", **GLOBAL)


def test_uncached_files_give_the_same_records(tmp_path):
    write_ids(tmp_path, [300, 200], padding=100)

    async def run(engine):
        await drain(engine, max_batches=1, **GLOBAL)  # building the index reads them
        for path in tmp_path.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return ids_of((await drain(engine, batch_size=100, **GLOBAL))[0])

    assert with_engine(tmp_path, run) == global_order(range(500))


def test_a_compressed_file_is_refused_with_the_remedies(tmp_path):
    write_ids(tmp_path, [5, 5], "GZIP")
    write_ids(tmp_path, [5])

    async def run(engine):
        for _ in range(2):  # the second time, `split` has indexed it
            with pytest.raises(
                InvalidArgument, match=r"'part-00001' is compressed; unpack.*buffer"
            ):
                await drain(engine, **GLOBAL)
            assert (await drain(engine, split="[3:]"))[1]["records"] == 7

    with_engine(tmp_path, run)


def test_a_long_build_reports_its_progress_and_goes_on(tmp_path, monkeypatch):
    write_ids(tmp_path, [100] * 4)
    turns = threading.Semaphore(2)

    def finished(draft, finish=index_building._Draft.finished):
        assert turns.acquire(timeout=60)
        return finish(draft)

    async def run(engine):
        engine.catalog.patience, seen = 0.01, [0]
        while not seen[-1]:
            with pytest.raises(Unavailable) as raised:
                await drain(engine, **GLOBAL)
            seen.append(raised.value.details["progress"])
        assert 0 < seen[-1] <= 1
        turns.release(2)
        engine.catalog.patience = 60
        assert (await drain(engine, **GLOBAL))[1]["records"] == 400
        assert engine.resources.totals.bytes_read == 2 * stored_bytes(tmp_path)

    monkeypatch.setattr(index_building._Draft, "finished", finished)
    with_engine(tmp_path, run)


def test_the_command_builds_what_a_server_of_any_root_uses(tmp_path):
    root, env = tmp_path / "root", {"XDG_STATE_HOME": str(tmp_path / "state")}
    write_ids(root / "sub", [100, 150])
    built = run_command("index", root / "sub/part-*", env=env)
    assert built.stdout.startswith("2 files, 250 records"), built.stderr
    with Server(root, env=env) as server:
        client = recordfeed.Client(server.url)
        options = GLOBAL | {"features": {"id": "int64"}, "num_epochs": 1, "transport": "ws"}
        ids = [n for batch in client.stream("sub", **options) for n in batch["id"].tolist()]
        assert ids == global_order(range(250))
        assert scrape(server.url)["read_bytes_total"] == stored_bytes(root / "sub")
        for spelled in ("global", "Global", {"s": "Z2xvYmFs"}):
            assert server.ids(file_pattern="sub", shuffle=spelled) == ids
        assert "shuffle" in error_of(server.http.get("/v1/batches?shuffle=all"), 400)["message"]
    assert [path.name for path in root.iterdir()] == ["sub"]
