"""A feed is one reader pool and one shuffle buffer. Ranks with equal options share it.

The order is a pure function, so sharing is only a cache: a follower that a feed cannot serve
starts another at its own position, and gets the same bytes.
"""

import asyncio
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

from pipeline.ordering.block import Block
from pipeline.ordering.order import Position
from pipeline.ordering.steps import Schedule, Sequencer
from pipeline.reading.pool import ReaderPool
from pipeline.reading.source import Source
from pipeline.runtime.errors import Error, reportable
from pipeline.runtime.limits import MIB
from pipeline.runtime.memory import Allowance
from pipeline.runtime.resources import Resources

# How far apart, in bytes of records for each member, a group may drift and still share.
WINDOW_A_MEMBER = 32 * MIB
_MOST_OF_BUDGET = 8
_FEWEST_BLOCKS = 2
_BLOCKS_FLOOR = 4 * MIB


@dataclass(frozen=True)
class FeedPlan:
    source: Source
    schedule: Schedule
    parallelism: int
    members: int  # ranks times loader workers
    sharing_key: Hashable | None  # None for a lone trainer, who has nobody to share with


@dataclass
class _Kept:
    block: Block
    produced_before: int
    seen_by: set[Hashable] = field(default_factory=set)


class Feed:
    def __init__(self, plan: FeedPlan, start: Position, resources: Resources) -> None:
        source, schedule = plan.source, plan.schedule
        self._plan = plan
        self._window = min(
            WINDOW_A_MEMBER * plan.members, resources.budget.limit // _MOST_OF_BUDGET
        )
        self._kept: deque[_Kept] = deque()
        self._steps: dict[tuple[int, int], tuple[_Kept, int]] = {}
        self._produced = 0
        self._wanted, self._changed = asyncio.Event(), asyncio.Event()
        self.failure: Error | None = None
        self.head = start[:2]  # where the next block will begin
        self.followers: set[Follower] = set()
        with ExitStack() as cleanup:
            buffer_memory = Allowance(resources.budget, "the shuffle buffer")
            cleanup.callback(buffer_memory.close)
            self._memory = Allowance(
                resources.budget, "ordered records", _BLOCKS_FLOOR, keep_peak=True
            )
            cleanup.callback(self._memory.close)
            files = schedule.order.reading_plan(start, schedule.end_epoch)
            self.pool = ReaderPool(source, files, plan.parallelism, schedule.order.lanes, resources)
            cleanup.callback(self.pool.close)
            sequencer = Sequencer(
                source, schedule, start, self.pool.take, buffer_memory, self._memory
            )
            self._cleanup = cleanup.pop_all()
        self._task = asyncio.create_task(self._produce(sequencer, resources))
        self.buffer_memory = buffer_memory

    def can_serve(self, position: Position) -> bool:
        return position[:2] in self._steps or position[:2] == self.head

    def has_recently_passed(self, position: Position) -> bool:
        """Far enough from the window's edge that joining will not end in starting over."""
        found = self._steps.get(position[:2])
        return found is not None and self._produced - found[0].produced_before <= self._window // 2

    async def take(self, follower: "Follower") -> tuple[Block, int] | None:
        """The block with the follower's next step and that step's index; None if it is gone."""
        while (found := self._steps.get(follower.position[:2])) is None:
            if self.failure:
                raise self.failure
            if follower.position[:2] != self.head:
                return None
            self._wanted.set()
            await self._changed.wait()
        kept, index = found
        kept.seen_by.add(follower.member)
        follower.position = kept.block.steps[-1].after
        if kept is self._kept[-1]:
            self._wanted.set()  # one block is prepared ahead of the leader
        self._forget_old_blocks()
        return kept.block, index

    async def _produce(self, sequencer: Sequencer, resources: Resources) -> None:
        blocks, ended = sequencer.blocks(), False
        try:
            while not ended:
                item = await resources.compute.run(next, blocks)
                if isinstance(item, Block):
                    last = item.steps[-1]
                    ended = bool(last.failure) or self._plan.schedule.is_over(last.after)
                    self.pool.resume_readers()
                    self._publish(item)
                    await self._wanted.wait()
                else:
                    await self.pool.wait_for(item)
        except asyncio.CancelledError:
            pass  # a cancelled task would keep this frame, and with it the shuffle buffer
        except Exception as failure:
            self.failure = reportable(failure)
            self._changed.set()

    def _publish(self, block: Block) -> None:
        kept = _Kept(block, self._produced)
        self._kept.append(kept)
        self._steps |= {step.before[:2]: (kept, index) for index, step in enumerate(block.steps)}
        self._produced += block.nbytes
        self.head = block.steps[-1].after[:2]
        self.failure = block.steps[-1].failure
        self._forget_old_blocks()
        self._wanted.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def _forget_old_blocks(self) -> None:
        while self._kept:
            kept = self._kept[0]
            too_old = self._produced - kept.produced_before > self._window
            if not (too_old and len(self._kept) > _FEWEST_BLOCKS) and self._is_needed(kept):
                return
            self._kept.popleft()
            self._memory.release(id(kept.block))
            for step in kept.block.steps:
                del self._steps[step.before[:2]]

    def _is_needed(self, kept: _Kept) -> bool:
        first, last = kept.block.steps[0].before[:2], kept.block.steps[-1].before[:2]
        return len(kept.seen_by) < self._plan.members or any(
            first <= follower.position[:2] <= last for follower in self.followers
        )

    def close(self) -> None:
        self._task.cancel()
        self._cleanup.close()
        self._kept.clear()
        self._steps.clear()


class Follower:
    """One response's way through the steps. `feeds` lists the server's feeds, by group."""

    def __init__(
        self,
        plan: FeedPlan,
        start: Position,
        member: Hashable,
        feeds: dict[Hashable, list[Feed]],
        resources: Resources,
    ) -> None:
        self.position = start
        self.member = member
        self._plan = plan
        self._feeds = feeds
        self._resources = resources
        self._group = plan.sharing_key or object()
        self._feed: Feed | None = None
        self._waited_before = 0.0

    @property
    def waited_on_storage(self) -> float:
        return self._waited_before + (self._feed.pool.waiting_on_storage if self._feed else 0)

    async def next_block(self) -> tuple[Block, int]:
        while (taken := await self._best_feed().take(self)) is None:
            pass
        return taken

    def leave(self) -> None:
        if feed := self._feed:
            self._waited_before, self._feed = self.waited_on_storage, None
            feed.followers.remove(self)
            if not feed.followers:
                feed.close()
                self._feeds[self._group].remove(feed)
                if not self._feeds[self._group]:
                    del self._feeds[self._group]

    def _best_feed(self) -> Feed:
        """Prefer the feed that is furthest on, so that a group which has split joins up again."""
        own = self._feed if self._feed and self._feed.can_serve(self.position) else None
        candidates = [
            feed
            for feed in self._feeds.get(self._group, [])
            if not feed.failure  # whoever comes after an outage deserves a fresh try
            and (feed.has_recently_passed if own else feed.can_serve)(self.position)
        ]
        best = max([own, *candidates] if own else candidates, key=lambda f: f.head, default=None)
        if best is None or best is not self._feed:
            self.leave()
            if best is None:
                best = Feed(self._plan, self.position, self._resources)
                self._feeds.setdefault(self._group, []).append(best)
            self._feed = best
            self._waited_before -= best.pool.waiting_on_storage
            best.followers.add(self)
        return best
