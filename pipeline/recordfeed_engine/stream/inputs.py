"""Gives an order the references that it asks for, from a reader pool."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.choice import Part
from recordfeed_engine.catalog.indexer import SourceIndex
from recordfeed_engine.core.errors import Error, Unavailable
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance, Hold, Meter
from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.items import Chunk, Damage, Item, Place
from recordfeed_engine.files.reading.pool import ReaderPool
from recordfeed_engine.files.reading.queues import FileQueue
from recordfeed_engine.files.reading.skim_kernels import LARGE_RECORD
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.order import reference_kernels
from recordfeed_engine.order.events import Entries, Wait, Wanted
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    COLUMNS,
    EPOCH,
    FILE,
    LENGTH,
    NUMBER,
    OFFSET,
    SIZE,
    SOURCE,
)
from recordfeed_engine.order.references import Fault, Found, new_references, relocated

_SPARE_BYTES, _SPARES_IN_FREE_MEMORY = 8 * MIB, 128


@dataclass(frozen=True)
class SourcePlan:
    """One source of a stream: which of its records are read, and how."""

    name: str | None
    source: Source
    parts: Sequence[Part] | None = None  # None: every file, whole
    selector: Selector | None = None
    index: SourceIndex | None = None
    parallelism: int = 0  # 0 where no reader pool is needed
    lanes: int = 0


class SourceReader:
    """Its generators run on the order's thread, and all else on the event loop."""

    def __init__(
        self, number: int, plan: SourcePlan, share: float, memory: Allowance, resources: Resources
    ) -> None:
        self.memory = memory
        affordable = resources.budget.free // _SPARES_IN_FREE_MEMORY
        self.spare_bytes = int(min(_SPARE_BYTES, affordable) * share)
        self._number = number
        self._plan = plan
        self._share = share
        self._resources = resources
        self._pool: ReaderPool[Found | Fault] | None = None
        self._traits = _Traits()

    @property
    def has_begun(self) -> bool:
        return self._pool is not None

    @property
    def on_storage(self) -> bool:
        return self._pool is not None and self._pool.on_storage

    @property
    def is_plain(self) -> bool:
        """Whether all the records so far could be fetched again by their offsets."""
        return self._traits.all_plain

    def begin(self, plan: Iterator[Wanted], skim: bool) -> Wait:
        async def begin() -> None:
            own = self._plan
            queues = map(partial(_queue_for, self._number, own, self.memory, self._traits), plan)
            self._pool = ReaderPool(
                own.source,
                queues,
                own.parallelism,
                own.lanes,
                self._resources,
                self._share,
                skim,
                needs_bytes=own.selector is not None,
                entries_are_charged=True,
            )

        return Wait(begin)

    def stop_skimming(self) -> Wait:
        async def stop() -> None:
            if self._pool and self._pool.stop_skimming():
                self.close()

        return Wait(stop)

    def take(self) -> Generator[Wait, None, Entries]:
        if (pool := self._pool) is None:
            raise Unavailable("the stream has been closed")
        while (queue := pool.take()) is None:
            yield Wait(partial(pool.wait_for, None))
        self._traits.has_taken = True
        return _entries(pool, queue, self._traits)

    def resume(self) -> None:
        if self._pool and self._traits.has_taken:
            self._traits.has_taken = False
            self._pool.resume_readers()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None


@dataclass
class _Traits:
    """What the threads note for a reader, apart from it so that they make no cycle with it."""

    has_taken: bool = False
    all_plain: bool = True


def _entries(
    pool: ReaderPool[Found | Fault], queue: FileQueue[Found | Fault], traits: _Traits
) -> Entries:
    while True:
        while not queue.entries:
            yield Wait(partial(pool.wait_for, queue))
        traits.has_taken = True
        if (entry := queue.entries.popleft()) is None:
            return
        if isinstance(entry, Error):
            raise entry.copy()
        if isinstance(entry, Fault) and entry.is_fatal:
            raise entry.error.copy()
        yield entry


def _queue_for(
    number: int, plan: SourcePlan, memory: Allowance, traits: _Traits, wanted: Wanted
) -> FileQueue[Found | Fault]:
    part, place = Part(wanted.part) if plan.parts is None else plan.parts[wanted.part], wanted.place
    if place == Place() and part.first and plan.index:
        place = plan.index.files[part.file].place(part.first)
    return FileQueue(part.file, place, _Refiner(number, wanted.epoch, part, plan, memory, traits))


@dataclass(frozen=True)
class _Refiner:
    """Turns one part's chunks into references to the chosen records, on the reader's thread."""

    source: int
    epoch: int
    part: Part
    plan: SourcePlan
    memory: Allowance
    traits: _Traits

    def __call__(self, items: list[Item], is_plain: bool) -> tuple[list[Found | Fault], bool]:
        _, first, stop = self.part
        entries: list[Found | Fault] = []
        self.traits.all_plain &= is_plain
        for item in items:
            number = item.first.number if isinstance(item, Chunk) else item.number
            if stop is not None and number >= stop:
                return entries, False
            if isinstance(item, Chunk):
                until = None if stop is None else stop - number
                if wanted := range(len(item))[max(first - number, 0) : until]:
                    whole = len(wanted) == len(item)
                    chunk = item if whole else item.between(wanted.start, wanted.stop)
                    entries += self._refer(chunk, is_plain)
            elif not item.skippable:
                entries.append(Fault(item.error, is_fatal=True))
            elif number >= first or item.loses_rest:
                entries.append(Fault(item.error, hidden_from_skimming=_is_large(item)))
        return entries, True

    def _refer(self, chunk: Chunk, is_plain: bool) -> Iterator[Found | Fault]:
        """Large local records are checked now, which decides the order, and fetched when due."""
        offset, number = chunk.place(len(chunk))
        is_large_on_average, was_skimmed = offset >= number * LARGE_RECORD, not len(chunk.data)
        can_be_fetched = is_plain and self.plan.source.storage.is_local
        held = not (can_be_fetched and (is_large_on_average or was_skimmed))
        address = chunk.data.ctypes.data + chunk.bounds.item(0) + chunk.head if held else 0
        references, first = new_references(len(chunk)), np.zeros(COLUMNS, np.int64)
        first[ADDRESS], first[SOURCE], first[EPOCH] = address, self.source, self.epoch
        first[FILE], (first[OFFSET], first[NUMBER]) = self.part.file, chunk.first
        reference_kernels.refer(chunk.bounds, chunk.head, chunk.tail, first, references)
        framing = chunk.head + chunk.tail
        if self.plan.selector is None:
            yield Found(references, self._hold(references, chunk, held), framing, chunk.nbytes)
            return

        meter = Meter(self.plan.source.limits, self.memory)
        chosen, references[:, LENGTH], faults = self.plan.selector.select(chunk.records(), meter)
        meter.release()
        start, path = 0, self.plan.source.files[self.part.file].path
        for stop in (*faults, len(chunk)):
            if len(kept := references[start:stop][chosen[start:stop]]):
                size = int(kept[:, SIZE].sum())
                if held and 2 * size < chunk.nbytes:  # or a few records would keep a whole chunk
                    hold = relocated(kept, self.memory, kept.nbytes)
                else:
                    hold = self._hold(kept, chunk, held)
                yield Found(kept, hold, framing, size + kept.nbytes)
            if stop in faults:
                offset, number = chunk.place(stop)
                yield Fault(faults[stop].at(path, number, offset))
            start = stop

    def _hold(self, references: Table, chunk: Chunk, with_bytes: bool) -> Hold:
        if with_bytes:
            return self.memory.hold(references.nbytes + chunk.nbytes, chunk.data)
        return self.memory.hold(references.nbytes)


def _is_large(damage: Damage) -> bool:
    return damage.size >= LARGE_RECORD
