"""Planning is done once, whoever asks and however often; and a pass's ranks get the same files."""

import asyncio
import json
from contextlib import closing

import numpy as np
import pytest

from recordfeed_engine.catalog import catalog, indexer
from recordfeed_engine.core.errors import DataLoss, InvalidArgument, Unavailable
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.engine import Engine
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.files.storage.remembering import RememberingStorage
from recordfeed_engine.options.sources import ChoiceOptions
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.global_kernels import RECORDS_PER_ANCHOR
from recordfeed_engine.order.index import FileIndex
from tests.support.engine import ID_OPTIONS, drain, ids_of, with_engine
from tests.support.forked import run_command
from tests.support.planning import plan, planning_reads
from tests.support.records import example, flip_bit, write_ids, write_records

GLOBAL = {"shuffle": "global"}
RAGGED = {"dtype": "int64", "kind": "ragged"}


def with_indexes(root, folder, work):
    """A new engine, as after a restart. Returns the result, and the bytes that were scanned."""

    async def run():
        async with Engine(str(root), Limits(), 2, index_dir=folder) as engine:
            return await work(engine), engine.resources.totals.bytes_read

    return asyncio.run(run())


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def opened(engine, **options):
    return closing(
        await engine.open_stream(StreamOptions.read(ID_OPTIONS | options, engine.limits))
    )


def add_ninth_file(folder):
    write_records(folder / "part-00008", [example(id=[n]) for n in range(80, 90)])


@pytest.mark.parametrize(
    "places",
    [
        [{"world_size": 2, "rank": rank} for rank in (0, 1)],
        [{"step_stride": 2, "step_offset": offset} for offset in (1, 0)],
        [{"num_shards": 2, "shard_index": index} for index in (1, 0)],
    ],
)
def test_a_file_that_lands_between_two_starts_waits_for_the_next_pass(tmp_path, places):
    write_ids(tmp_path, [10] * 8)

    async def run(engine):
        first, _ = await drain(engine, batch_size=4, **places[0])
        add_ninth_file(tmp_path)
        assert (await drain(engine))[1]["records"] == 90  # another job, which changes nothing
        second, _ = await drain(engine, batch_size=4, **places[1])
        assert sorted(ids_of(first + second)) == list(range(80))
        again = [(await drain(engine, batch_size=4, **place))[0] for place in places]
        assert sorted(ids_of(again[0] + again[1])) == list(range(90))

    with_engine(tmp_path, run)


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_rank_that_comes_back_gets_the_files_that_the_others_are_reading(tmp_path, reconnects):
    write_ids(tmp_path, [10] * 8)
    job = {"world_size": 2, "batch_size": 4}

    async def run(engine):
        [first], _ = await drain(engine, max_batches=1, **job)
        with await opened(engine, rank=1, **job):
            add_ninth_file(tmp_path)
            batches, _ = await drain(engine, cursor=first["cursor"] if reconnects else None, **job)
        assert len(batches) == 10 - reconnects
        assert [warning["code"] for warning in batches[0]["warnings"]] == ["old_listing"]

    with_engine(tmp_path, run)


def test_files_that_were_refused_are_listed_anew(tmp_path):
    write_records(tmp_path / "a-0-of-2", [example(id=[0])])

    async def run(engine):
        with pytest.raises(InvalidArgument, match="missing_shards"):
            await drain(engine, world_size=2)
        write_records(tmp_path / "a-1-of-2", [example(id=[1])])
        assert (await drain(engine, world_size=2, rank=1))[1]["records"] == 1

    with_engine(tmp_path, run)


def test_a_retry_joins_the_work_and_progress_never_goes_back(tmp_path, monkeypatch):
    """Nothing is stored or kept idle, so only the planning itself holds the finished indexes."""
    for source in range(18):
        write_ids(tmp_path / f"{source}", [50, 50])
    options = GLOBAL | {"file_pattern": None, "sources": {f"{n}": f"{n}" for n in range(18)}}
    listed, turns = [], asyncio.Semaphore(0)

    def find_files(storage, pattern, *more, find=catalog.find_files):
        listed.append(pattern)
        return find(storage, pattern, *more)

    async def build(*arguments, build=indexer.build):
        await turns.acquire()
        await build(*arguments)

    async def run(engine):
        engine.catalog.patience, seen = 0.005, [0]
        for done in range(18):
            while seen[-1] < done / 18 - 1e-9 or len(seen) == 1:
                with pytest.raises(Unavailable) as raised:
                    await plan(engine, **options)
                seen.append(raised.value.details["progress"])
            turns.release()
        engine.catalog.patience = 60
        assert len((await plan(engine, **options)).feed.sources) == 18
        assert seen == sorted(seen) and len(listed) == 18
        assert engine.resources.totals.bytes_read == size_of(tmp_path)

    monkeypatch.setattr(catalog, "find_files", find_files)
    monkeypatch.setattr(indexer, "build", build)
    monkeypatch.setattr(indexer, "_IDLE_BYTES", 0)
    with_engine(tmp_path, run)


def test_thirty_conditions_read_the_files_once_and_not_at_all_after_a_restart(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [300] * 3)
    sources = {f"{n}": {"file_pattern": ".", "where": f"id % 30 == {n}"} for n in range(30)}
    options = GLOBAL | {"file_pattern": None, "sources": sources}
    for expected in size_of(root), 0:
        assert with_indexes(root, folder, lambda engine: plan(engine, **options))[1] == expected
    (batches, _), _ = with_indexes(root, folder, lambda engine: drain(engine, **options))
    assert sorted(ids_of(batches)) == list(range(900))


@pytest.mark.parametrize("asking", [{"features": ["id"]}, {"where": "id > 3"}])
def test_each_source_of_a_mix_is_sampled_by_a_few_megabytes(tmp_path, asking):
    data = write_records(tmp_path / "0", [example(id=[n], pad=[bytes(4000)]) for n in range(5000)])
    (tmp_path / "1").write_bytes(data.read_bytes())
    options = asking | {"file_pattern": None, "sources": {"a": "0", "b": "1"}}
    sizes = with_engine(tmp_path, lambda engine: planning_reads(engine, **options))
    assert sum(sizes) < 2 * 5 * MIB


def test_a_name_that_the_small_sample_lacks_is_looked_for_further(tmp_path):
    records = [example(id=[n], pad=[bytes(4000)]) for n in range(1500)]
    write_records(tmp_path / "a", [*records, example(id=[-1], rare=[1])])
    mix = {"file_pattern": None, "sources": {"a": "a"}}

    async def run(engine):
        assert ids_of((await drain(engine, where="rare == 1"))[0]) == [-1]
        planned = await plan(engine, features=["id", "rare"], **mix)
        assert [(each.name, each.kind) for each in planned.columns] == [
            ("id", "dense"),
            ("rare", "ragged"),
        ]

    with_engine(tmp_path, run)


def test_patterns_in_one_folder_share_its_listing():
    class Counting:
        calls = 0

        def find(self, path):
            raise AssertionError("it was to be listed")

        def children(self, folder, wanted):
            self.calls += 1
            return [File(f"d/{name}", 1, "") for name in ("web-0", "code-0") if wanted(name)]

    remembering = RememberingStorage(storage := Counting())
    for name in "web-0", "code-0":
        assert [each.path for each in remembering.children("d", name.__eq__)] == [f"d/{name}"]
    assert storage.calls == 1


async def count(engine):
    choice = await engine.catalog.choose(ChoiceOptions.read({"file_pattern": "."}, engine.limits))
    return await engine.catalog.count_chosen(choice)


def test_counting_reads_nothing_once_there_is_an_index_but_still_reports_damage(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [30, 0, 5])
    with_indexes(root, folder, lambda engine: plan(engine, **GLOBAL))
    assert with_indexes(root, folder, count) == ([30, 0, 5], 0)
    flip_bit(root / "part-00000", 14)
    with_indexes(root, folder, lambda engine: plan(engine, where="id > 0", **GLOBAL))
    with pytest.raises(DataLoss, match="checksum"):
        with_indexes(root, folder, count)


def test_a_wrong_compression_type_is_refused_with_or_without_an_index(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [5])
    for _ in range(2):
        with pytest.raises(InvalidArgument, match="compression_type is GZIP"):
            with_indexes(root, folder, lambda e: drain(e, compression_type="GZIP", **GLOBAL))
        with_indexes(root, folder, lambda engine: drain(engine, **GLOBAL))


def test_an_index_has_its_anchors_before_anyone_can_take_their_address():
    """Made on first use, two threads could each make them, and one array would be freed."""
    index = FileIndex(np.full(2 * RECORDS_PER_ANCHOR, 4, np.uint32), True, False)
    assert vars(index)["anchors"].tolist() == [20 * RECORDS_PER_ANCHOR * n for n in range(3)]


def test_what_a_killed_build_left_is_replaced_or_removed(tmp_path):
    root, folder = tmp_path / "data", tmp_path / "index"
    write_ids(root, [50])
    with_indexes(root, folder, lambda engine: plan(engine, **GLOBAL))
    [stored] = folder.iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[:100])
    (folder / ".k3x9_draft").write_bytes(whole[:100])
    with_indexes(root, folder, lambda engine: plan(engine, **GLOBAL))
    assert [(path, path.read_bytes()) for path in folder.iterdir()] == [(stored, whole)]


def test_the_command_indexes_for_where_and_pack_whatever_the_servers_root(tmp_path):
    root = tmp_path / "root"
    write_records(root / "sub/a", [example(id=[n], tokens=[n] * (1 + n % 5)) for n in range(99)])
    options = {"features": {"id": "int64", "tokens": RAGGED}, "pack": 8}
    flags = "--where", "id > 3", "--options", json.dumps(options), "--state-dir", tmp_path / "state"
    built = run_command("index", root / "sub/a", *flags)
    assert built.stdout.startswith("1 files, 99 records"), built.stderr
    options |= GLOBAL | {"where": "id>3"}
    assert with_indexes(root, tmp_path / "state/index", lambda e: plan(e, **options))[1] == 0
    assert "JSON object" in run_command("index", root, "--options", "pack=8").stderr
