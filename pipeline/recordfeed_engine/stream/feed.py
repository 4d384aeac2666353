"""A feed runs one order and cuts it into steps. Ranks with equal options share it.

The order is a pure function, so sharing is only a cache: a follower that no feed can serve starts
another at its own position, and gets the same bytes.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from anyio.lowlevel import checkpoint_if_cancelled

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Signal
from recordfeed_engine.files.reading.local_files import LARGE_RECORD, LocalFiles
from recordfeed_engine.order.events import Course, State
from recordfeed_engine.order.reference_kernels import ROW_BYTES
from recordfeed_engine.order.steps import BLOCK_BYTES, Block, Cutter, Schedule
from recordfeed_engine.stream.inputs import SourcePlan, SourceReader

# The window: a feed keeps a block for a slow member while the block is within either of these
# distances of the newest. The second is in steps, because clients prefetch a number of steps, so a
# fast member leads by that many whatever their size.
_WINDOW_PER_MEMBER, _WINDOW_STEPS = 32 * MIB, 48
# The tail: blocks that every member has taken, kept for a member that reconnects a little behind.
_TAIL_BYTES = 2 * BLOCK_BYTES
# The window, the tail and the block that is made ahead each get at most this part of the budget.
_BUDGET_DIVISOR = 8
_FEWEST_BLOCKS = 2


@dataclass(frozen=True)
class FeedPlan:
    sources: Sequence[SourcePlan]
    course: Course
    schedule: Schedule
    members: int  # ranks times loader workers
    sharing_key: Hashable | None  # None for a lone trainer, who has nobody to share with


@dataclass(eq=False)
class _KeptBlock:
    """A block that a feed still has, with the feed's totals before it."""

    block: Block
    steps_before: int
    bytes_before: int
    seen_by: set[Hashable] = field(default_factory=set)


class Feed:
    def __init__(self, plan: FeedPlan, start: State, resources: Resources) -> None:
        self._plan = plan
        self._resources = resources
        self._most_bytes = max(resources.budget.limit // _BUDGET_DIVISOR, 1)
        self._most_tail_bytes = min(_TAIL_BYTES, self._most_bytes) if plan.members > 1 else 0
        self._ahead: deque[_KeptBlock] = deque()  # blocks that some member has yet to take
        self._tail: deque[_KeptBlock] = deque()
        self._bytes_in_tail = self._steps_cut = self._bytes_cut = 0
        self._steps: dict[State, tuple[_KeptBlock, int]] = {}
        self._head: State | None = start  # where the next block will begin, if one will
        self._is_wanted = False
        self._wanted, self._changed = Signal(), Signal()
        self.failure: Error | None = None
        self.followers = 0

        with ExitStack() as claims:
            for index in filter(None, (source.index for source in plan.sources)):
                index.claim(resources.budget)
                claims.callback(index.release)
            self._indexes = claims.pop_all()
        self.memory = Allowance(resources.budget, "the shuffle buffer", keep_peak=True)
        share = 1 / max(sum(bool(source.parallelism) for source in plan.sources), 1)
        self.local = LocalFiles([each.source for each in plan.sources])
        for source, first_row in zip(plan.sources, self.local.first_rows.tolist(), strict=True):
            if source.index and source.source.cache and not source.parallelism:
                indexes = enumerate(source.index.files, first_row)
                self.local.compressed |= {row for row, index in indexes if not index.is_plain}
        skips = plan.schedule.max_errors is not None
        self._readers = [
            SourceReader(number, source, share, skips, self.local, self.memory, resources)
            for number, source in enumerate(plan.sources)
        ]
        self._scope = resources.tasks.start(partial(self._produce, start))

    @property
    def on_storage(self) -> bool:
        return any(reader.on_storage for reader in self._readers)

    def lead(self, state: State) -> int | None:
        """Return how many steps the feed is ahead of `state`, or None if it cannot serve it."""
        if found := self._steps.get(state):
            return self._steps_cut - found[0].steps_before - found[1]
        return 0 if state == self._head else None

    def is_near(self, state: State) -> bool:
        """Return whether a follower at `state` could join without soon falling out again."""
        found = self._steps.get(state)
        return found is None or self._lag(found[0]) <= 3 / 4

    async def take(self, state: State, member: Hashable) -> tuple[Block, int] | None:
        """Return the block with the step after `state`, and that step's index in it.

        Return None if the feed has dropped that block, or will never make it.
        """
        while (found := self._steps.get(state)) is None:
            if self.failure:
                raise self.failure.copy()
            if state != self._head:
                return None
            self._want()
            await self._changed.wait()
        kept, index = found
        block = kept.block
        kept.seen_by.add(member)
        if self._ahead and kept is self._ahead[-1] and self._can_spare(block.nbytes):
            self._want()  # one block is prepared ahead of the leader
        self._retire_blocks()
        return block, index

    def close(self) -> None:
        self._scope.cancel()
        for reader in self._readers:
            reader.close()
        self.local.close()
        self.memory.close()
        self._indexes.close()
        self._ahead.clear()
        self._tail.clear()
        self._steps.clear()

    def _want(self) -> None:
        self._is_wanted = True
        self._wanted.notify()

    def _can_spare(self, size: int) -> bool:
        """Working ahead is only for speed, so it must not be what runs a stream out of memory."""
        return size <= (self._resources.budget.free + self.memory.reserved) // _BUDGET_DIVISOR

    async def _produce(self, start: State) -> None:
        plan = self._plan
        limits, size = plan.sources[0].source.limits, self._resources.budget.look_ahead(BLOCK_BYTES)
        cutter = Cutter(plan.schedule, start, limits, self.memory, size)
        blocks = cutter.blocks(plan.course.events(start, self._readers))
        try:
            while True:
                item = await self._resources.compute.run(next, blocks)
                await checkpoint_if_cancelled()  # a closed feed must not start readers
                for reader in self._readers:
                    reader.resume()
                if isinstance(item, Block):
                    self._publish(item)
                    if item.steps[-1].is_last:
                        return
                    del item
                    while not self._is_wanted:
                        await self._wanted.wait()
                elif item:
                    await item.until()
        except Exception as failure:
            self.failure = reportable(failure)
            self._changed.notify()

    def _publish(self, block: Block) -> None:
        kept = _KeptBlock(block, self._steps_cut, self._bytes_cut)
        self._ahead.append(kept)
        self._steps |= {step.before: (kept, index) for index, step in enumerate(block.steps)}
        self._steps_cut += len(block.steps)
        self._bytes_cut += block.nbytes
        last = block.steps[-1]
        self._head, self.failure = None if last.end else last.after, last.failure
        self._is_wanted = False
        self._retire_blocks()
        self._changed.notify()

    def _retire_blocks(self) -> None:
        """Move blocks that nobody awaits to the tail, and drop the tail's oldest."""
        while self._ahead and not self._is_awaited(self._ahead[0]):
            self._tail.append(kept := self._ahead.popleft())
            if self._most_tail_bytes and self._can_be_fetched_again(kept.block):
                kept.block = kept.block.without_bytes(self.memory)
            self._bytes_in_tail += kept.block.nbytes
        while self._tail and self._bytes_in_tail >= self._most_tail_bytes:
            block = self._tail.popleft().block
            self._bytes_in_tail -= block.nbytes
            for step in block.steps:
                del self._steps[step.before]

    def _is_awaited(self, kept: _KeptBlock) -> bool:
        """Return whether some member has yet to take the block, and it is worth keeping."""
        return len(kept.seen_by) < self._plan.members and (
            self._lag(kept) <= 1 or len(self._ahead) <= _FEWEST_BLOCKS
        )

    def _lag(self, kept: _KeptBlock) -> float:
        """Return how far the block is behind the newest, where 1 is the window's edge."""
        size, steps = self._bytes_cut - kept.bytes_before, self._steps_cut - kept.steps_before
        within_either = min(size / (_WINDOW_PER_MEMBER * self._plan.members), steps / _WINDOW_STEPS)
        return max(within_either, size / self._most_bytes)

    def _can_be_fetched_again(self, block: Block) -> bool:
        """Return whether the block's records are plain, and large enough for a request each."""
        is_large = block.nbytes > len(block.references) * (LARGE_RECORD + ROW_BYTES)
        return is_large and all(reader.is_plain for reader in self._readers)


class Follower:
    """Takes one response's blocks from whichever feed can serve its position.

    `feeds` holds all of the server's feeds, by sharing key.
    """

    def __init__(
        self,
        plan: FeedPlan,
        start: State,
        member: Hashable,
        feeds: dict[Hashable, list[Feed]],
        resources: Resources,
    ) -> None:
        self._plan = plan
        self._state = start
        self._member = member
        self._feeds = feeds
        self._resources = resources
        self._group = plan.sharing_key or object()
        self._feed: Feed | None = None

    @property
    def on_storage(self) -> bool:
        return self._feed is not None and self._feed.on_storage

    async def next_block(self) -> tuple[Block, int, LocalFiles]:
        """Return the next block, the index of its first step to deliver, and its feed's files."""
        while True:
            await checkpoint_if_cancelled()  # a follower that has left must not join again
            feed = self._join(self._best_feed())
            if taken := await feed.take(self._state, self._member):
                self._state = taken[0].steps[-1].after
                return *taken, feed.local

    def leave(self) -> None:
        if feed := self._feed:
            self._feed = None
            feed.followers -= 1
            if not feed.followers:
                feed.close()
                self._feeds[self._group].remove(feed)
                if not self._feeds[self._group]:
                    del self._feeds[self._group]

    def _best_feed(self) -> Feed | None:
        """Choose the feed that is furthest ahead, or else oldest, so that split ranks rejoin."""
        own, state = self._feed, self._state
        is_served = own is not None and own.lead(state) is not None
        leads = {}
        for feed in self._feeds.get(self._group, []):
            # Never join a feed that has failed, since its storage may have recovered.
            can_join = not feed.failure and (not is_served or feed.is_near(state))
            if (feed is own or can_join) and (lead := feed.lead(state)) is not None:
                leads[feed] = lead
        return max(leads, key=leads.__getitem__, default=None)

    def _join(self, feed: Feed | None) -> Feed:
        """Follow this feed or, given None, start a new one."""
        if feed is None or feed is not self._feed:
            self.leave()
            if feed is None:
                feed = Feed(self._plan, self._state, self._resources)
                self._feeds.setdefault(self._group, []).append(feed)
            self._feed = feed
            feed.followers += 1
        return feed
