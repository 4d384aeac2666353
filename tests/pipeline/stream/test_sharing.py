"""Ranks on one server share a feed, and none can hold up the others. No constant is shrunk here."""

import asyncio
from unittest.mock import Mock

import pytest

from recordfeed_engine.catalog import catalog
from recordfeed_engine.core.errors import NotFound, ResourceExhausted
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.steps import Cutter
from recordfeed_engine.stream.feed import Follower
from tests.support.engine import ID_OPTIONS, drain, ids_of, stream, with_engine
from tests.support.order import epoch_order
from tests.support.records import example, flip_bit, write_ids, write_records


def write_padded(folder, files, records, size):
    ids = [list(range(file * records, (file + 1) * records)) for file in range(files)]
    for file, own in enumerate(ids):
        write_records(folder / f"part-{file}", [example(id=[n], pad=[bytes(size)]) for n in own])
    return ids


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return folder, write_padded(folder, 4, 512, 110_000)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Too small to be fetched one by one, so their bytes are held."""
    folder = tmp_path_factory.mktemp("documents")
    return folder, write_padded(folder, 4, 500, 16_000)


class Rank:
    def __init__(self, engine, options):
        self._engine, self._options = engine, ID_OPTIONS | {"num_epochs": 0} | options
        self.batches = []

    async def connect(self, keep=0):
        """Goes on after the first `keep` batches that it had."""
        del self.batches[keep:]
        options = self._options | {"cursor": self.batches[-1][0] if keep else None}
        self.stream = await self._engine.open_stream(
            StreamOptions.read(options, self._engine.limits)
        )
        return self

    async def reach(self, step):
        while len(self.batches) < step and (batches := await self.stream.next()):
            self.batches += [(each.fields["cursor"], each.body["id"].tolist()) for each in batches]


def job(engine, world_size, **options):
    return [
        Rank(engine, options | {"world_size": world_size, "rank": r}) for r in range(world_size)
    ]


async def in_lockstep(ranks, steps):
    for step in steps:
        await asyncio.gather(*(rank.reach(step) for rank in ranks))


async def connect(ranks):
    return await asyncio.gather(*(rank.connect() for rank in ranks))


def check_and_close(ranks, files, steps, **order):
    ids = [n for step in range(steps) for rank in ranks for n in rank.batches[step][1]]
    epochs = range(len(ids) // sum(map(len, files)) + 1)
    assert ids == [n for epoch in epochs for n in epoch_order(files, epoch, **order)][: len(ids)]
    for rank in ranks:
        rank.stream.close()


def feeds_of(engine):
    return [each for group in engine.feeds.values() for each in group]


def test_ranks_in_step_read_the_files_once(documents):
    folder, files = documents

    async def run(engine):
        ranks = await connect(job(engine, 4, batch_size=10, num_epochs=2))
        await in_lockstep(ranks, range(102))
        check_and_close(ranks, files, 100)
        return engine.resources.totals.bytes_read

    stored = sum(file.stat().st_size for file in folder.iterdir())
    # Two epochs. A record that the end of a read cuts is read again from its start.
    assert 2 <= with_engine(folder, run) / stored < 2.05


@pytest.mark.parametrize("is_local", [True, False])
def test_eight_image_ranks_keep_one_buffer_through_a_late_start_and_a_cut(images, is_local):
    folder, files = images

    async def run(engine):
        engine.catalog.storage.is_local = is_local  # elsewhere, the buffer holds the bytes
        ranks = job(engine, 8, batch_size=64)
        await connect(ranks[:7])
        await in_lockstep(ranks[:7], range(17))  # as far as a client's prefetch runs ahead
        await ranks[7].connect()
        await ranks[7].reach(1)
        assert len(feeds_of(engine)) == 1
        await in_lockstep(ranks, range(18))
        ranks[3].stream.close()
        await ranks[3].connect(keep=2)
        await ranks[3].reach(3)
        assert len(feeds_of(engine)) == 1
        await in_lockstep(ranks, range(20))
        check_and_close(ranks, files, 19)
        assert engine.resources.budget.peak < (400 if is_local else 1200) * MIB

    with_engine(folder, run)


def test_a_stalled_rank_blocks_nobody_and_later_rejoins(documents):
    folder, files = documents

    async def run(engine):
        engine.catalog.storage.is_local = False  # references alone would all fit the window
        ranks = await connect(job(engine, 2, batch_size=64, file_buffer_size=500))
        await in_lockstep(ranks, range(3))
        await ranks[0].reach(100)
        reserved = engine.resources.budget.reserved
        await ranks[0].reach(200)
        assert engine.resources.budget.reserved <= reserved * 1.25
        await ranks[1].reach(60)
        assert len(feeds_of(engine)) == 2
        await ranks[1].reach(185)
        for step in range(186, 210):  # one stays a prefetch ahead of the other
            await asyncio.gather(ranks[0].reach(step + 15), ranks[1].reach(step))
        assert len(feeds_of(engine)) == 1
        check_and_close(ranks, files, 209, file_buffer_size=500)

    with_engine(folder, run)


def test_1024_ranks_fit_and_list_the_files_once(tmp_path, monkeypatch):
    files, listings = write_ids(tmp_path, [1100] * 4), []

    def find_files(*arguments, find=catalog.find_files):
        listings.append(arguments)
        return find(*arguments)

    async def run(engine):
        ranks = job(engine, 1024, batch_size=2)
        for rank in ranks:
            await rank.connect()
        await in_lockstep(ranks, [2])
        assert len({id(each.plan.feed.sources[0].source) for each in engine.streams}) == 1
        assert len(listings) == len(feeds_of(engine)) == 1
        assert engine.resources.budget.peak < Limits().memory_limit / 4
        check_and_close(ranks, files, 2)

    monkeypatch.setattr(catalog, "find_files", find_files)
    with_engine(tmp_path, run)


def test_a_new_job_sees_new_files_while_an_old_one_runs(tmp_path):
    write_ids(tmp_path, [5])

    async def run(engine):
        ranks = await connect(job(engine, 2))
        write_ids(tmp_path, [5, 4])
        ends = [(await drain(engine, world_size=2, rank=rank))[1] for rank in range(2)]
        assert sum(end["records"] for end in ends) == 9
        for rank in ranks:
            rank.stream.close()

    with_engine(tmp_path, run)


def test_after_a_reconnection_every_rank_of_the_next_pass_sees_new_files(tmp_path):
    write_ids(tmp_path, [5])

    async def run(engine):
        ranks = await connect(job(engine, 2))
        ranks[0].stream.close()
        await ranks[0].connect()
        write_ids(tmp_path, [5, 4])
        ends = [(await drain(engine, world_size=2, rank=rank))[1] for rank in (1, 0)]
        assert sum(end["records"] for end in ends) == 9
        for rank in ranks:
            rank.stream.close()

    with_engine(tmp_path, run)


def test_two_parts_of_one_large_file_are_read_side_by_side(documents):
    batches, _ = stream(documents[0], file_pattern="part-0", split="[:450]+[-40:]", batch_size=500)
    assert ids_of(batches) == epoch_order([range(450), range(460, 500)])


def test_steps_that_are_cut_keep_their_bytes_when_memory_runs_out(documents, monkeypatch):
    def refuse(cutter, run, start, stop, keep=Cutter._keep):
        with monkeypatch.context() as patch:
            patch.setattr(cutter._memory, "hold", Mock(side_effect=ResourceExhausted("full")))
            keep(cutter, run, start, stop)

    def block(cutter, finish=Cutter._block):
        blocks.append(finish(cutter))
        return blocks[-1]

    blocks = []
    monkeypatch.setattr(Cutter, "_keep", refuse)
    monkeypatch.setattr(Cutter, "_block", block)
    with pytest.raises(ResourceExhausted, match="full"):
        stream(documents[0], batch_size=1, file_buffer_size=10)
    assert len(blocks[0].references) and blocks[0].holds


def test_a_rank_that_resumes_after_an_outage_does_not_inherit_it(tmp_path):
    files = write_padded(tmp_path, 4, 500, 16_000)
    options = {"batch_size": 50, "file_buffer_size": 50, "num_epochs": 6}

    async def run(engine):
        ranks = await connect(job(engine, 2, **options))
        await in_lockstep(ranks, range(5))
        (tmp_path / "part-0").rename(tmp_path / ".away")
        with pytest.raises(NotFound):
            await ranks[0].reach(120)
        (tmp_path / ".away").rename(tmp_path / "part-0")
        ranks[0].stream.close()
        await ranks[0].connect(keep=len(ranks[0].batches))
        await ranks[0].reach(120)
        everything = [n for e in range(6) for n in epoch_order(files, e, file_buffer_size=50)]
        assert [ids for _, ids in ranks[0].batches] == [
            everything[start : start + 50] for start in range(0, 12_000, 100)
        ]
        for rank in ranks:
            rank.stream.close()

    with_engine(tmp_path, run)


def test_many_epochs_claim_no_more_memory_than_all_stages_can_hold(documents):
    """The data is 32 MB, so 30 epochs would show a leak of even a twentieth of it."""

    async def run(engine):
        await drain(engine, num_epochs=30, batch_size=100, file_buffer_size=500)
        return engine.resources.budget.peak

    assert with_engine(documents[0], run) < 160 * MIB


def test_a_resume_reads_only_the_headers_of_large_records(images):
    folder, files = images
    options = {"file_buffer_size": 20, "batch_size": 10, "file_parallelism": 1}

    async def run(engine):
        cursor = (await drain(engine, max_batches=1, **options | {"batch_size": 1000}))[1]["cursor"]
        before = engine.resources.totals.bytes_read
        batches, _ = await drain(engine, cursor=cursor, max_batches=3, **options)
        assert (
            ids_of(batches)
            == epoch_order(files, file_buffer_size=20, file_parallelism=1)[1000:1030]
        )
        return engine.resources.totals.bytes_read - before

    assert with_engine(folder, run) < 55e6  # a replay of the records themselves would take 112 MB


def test_a_resume_past_a_damaged_large_record_is_exact_with_or_without_skip(tmp_path):
    write_padded(tmp_path, 2, 60, 40_000)
    flip_bit(tmp_path / "part-0", 10 * 40_000)
    options = {"file_buffer_size": 5, "batch_size": 10}

    async def run(engine):
        batches, end = await drain(engine, on_error="skip", **options)
        assert end["skipped"] == 1
        cursor = batches[6]["cursor"]
        rest, _ = await drain(engine, on_error="skip", cursor=cursor, **options)
        assert ids_of(rest) == ids_of(batches[7:])
        assert ids_of((await drain(engine, cursor=cursor, **options))[0]) == ids_of(rest)

    with_engine(tmp_path, run)


@pytest.mark.parametrize("records", [40, 4000])
def test_a_rank_resumed_after_its_last_batch_ends_beside_a_finished_feed(tmp_path, records):
    write_ids(tmp_path, [records])
    options = {"world_size": 4, "batch_size": 5}

    async def run(engine):
        batches, _ = await drain(engine, **options)
        other = await engine.open_stream(StreamOptions.read(ID_OPTIONS | options, engine.limits))
        plan = other.plan
        # A member that stays, as a slow rank does, keeps the feed after its last block.
        stayer = Follower(plan.feed, plan.start, "slow", engine.feeds, engine.resources)
        while not (await stayer.next_block())[0].steps[-1].is_last:
            pass
        other.close()
        try:
            resuming = drain(engine, cursor=batches[-1]["cursor"], **options)
            return await asyncio.wait_for(resuming, 20)
        finally:
            stayer.leave()

    batches, end = with_engine(tmp_path, run)
    assert (batches, end["reason"]) == ([], "exhausted")
