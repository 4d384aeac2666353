"""Ranks on one server share a feed, and none can hold up the others."""

import asyncio

import pytest

from pipeline.options.stream import StreamOptions
from pipeline.ordering import steps
from pipeline.runtime.errors import NotFound
from pipeline.streaming import feed, stream
from tests.support.engine import ID_OPTIONS, drain, ids_of, with_engine
from tests.support.records import write_ids

OPTIONS = {"batch_size": 10, "world_size": 4, "file_buffer_size": 50, "num_epochs": 3}


@pytest.fixture
def size(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(feed, "WINDOW_A_MEMBER", 150_000)
    write_ids(tmp_path, [1500] * 4, padding=100)
    return 3 * sum(file.stat().st_size for file in tmp_path.iterdir())


class Rank:
    def __init__(self, stream):
        self.stream, self.ids = stream, []

    @classmethod
    async def open(cls, engine, rank):
        options = StreamOptions.read(ID_OPTIONS | OPTIONS | {"rank": rank}, engine.limits)
        return cls(await engine.open_stream(options))

    async def reach(self, step):
        while len(self.ids) < 10 * step and (batches := await self.stream.next()):
            self.ids += [n for batch in batches for n in batch.body["id"].tolist()]


async def in_lockstep(ranks, steps):
    for step in steps:
        await asyncio.gather(*(rank.reach(step) for rank in ranks))


def feeds_of(engine):
    return [each for group in engine.feeds.values() for each in group]


def test_ranks_in_step_read_the_files_once(tmp_path, size):
    async def run(engine):
        ranks = [await Rank.open(engine, rank) for rank in range(4)]
        await in_lockstep(ranks, range(452))
        for rank in ranks:
            rank.stream.close()
        assert sorted(n for rank in ranks for n in rank.ids) == sorted(3 * list(range(6000)))
        return engine.resources.totals.bytes_read

    assert with_engine(tmp_path, run) == size


def test_a_stalled_and_a_late_rank_block_nobody_and_later_rejoin(tmp_path, size):
    async def run(engine):
        ranks = [await Rank.open(engine, rank) for rank in range(3)]
        await in_lockstep(ranks, range(5))
        await in_lockstep(ranks[:2], range(150))
        reserved = engine.resources.budget.reserved
        await in_lockstep(ranks[:2], range(150, 300))
        assert engine.resources.budget.reserved <= reserved * 1.01
        ranks.append(await Rank.open(engine, 3))
        await in_lockstep(ranks[2:], range(50))
        assert len(feeds_of(engine)) >= 2
        await in_lockstep(ranks, range(350))
        assert len(feeds_of(engine)) == 1
        await in_lockstep(ranks, range(350, 452))
        for number, rank in enumerate(ranks):
            rank.stream.close()
            assert rank.ids == ids_of((await drain(engine, rank=number, **OPTIONS))[0])

    with_engine(tmp_path, run)


def test_a_rank_that_resumes_after_an_outage_does_not_inherit_it(tmp_path, size):
    async def run(engine):
        ranks = [await Rank.open(engine, rank) for rank in range(2)]
        await in_lockstep(ranks, range(100))
        (tmp_path / "part-00000").rename(tmp_path / "_away")
        with pytest.raises(NotFound):
            await ranks[0].reach(452)
        (tmp_path / "_away").rename(tmp_path / "part-00000")
        _, end = await drain(engine, cursor=ranks[0].stream.cursor(), **OPTIONS)
        assert end["records"] + len(ranks[0].ids) == 4500
        for rank in ranks:
            rank.stream.close()

    with_engine(tmp_path, run)


def test_twenty_epochs_claim_no_more_memory_than_two(tmp_path, monkeypatch):
    # Small blocks and jobs, so that how many happen to be in flight does not move the peak.
    monkeypatch.setattr(steps, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(stream, "_JOB_BYTES", 100_000)
    write_ids(tmp_path, [3000] * 4, padding=100)

    def peak(epochs):
        async def run(engine):
            await drain(engine, num_epochs=epochs, batch_size=1000, file_buffer_size=2000)
            return engine.resources.budget.peak

        return with_engine(tmp_path, run)

    assert peak(20) <= 1.1 * peak(2)
