"""Gives an order the references that it asks for, from a reader pool."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.choice import Part
from recordfeed_engine.catalog.indexer import SourceIndex
from recordfeed_engine.core.errors import Error, Unavailable
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.memory import Allowance, Hold, Meter
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.items import Chunk, Damage, Item, Place
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.files.reading.pool import ReaderPool
from recordfeed_engine.files.reading.queues import FileQueue
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.order import reference_kernels
from recordfeed_engine.order.events import Entries, Wait, Wanted
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    COLUMNS,
    DAMAGED,
    EPOCH,
    FILE,
    LENGTH,
    NUMBER,
    OFFSET,
    SIZE,
    SOURCE,
)
from recordfeed_engine.order.references import Fault, Found, new_references, relocated
from recordfeed_engine.order.replay import Replay

_SPARE_BYTES = 8 * MIB
_COSTLY_CHUNK_BYTES = 128 * KIB
# In place of a fault's record number: one that ends the stream, and one of the file as a whole.
_NEVER_SKIPPED, _AFTER_ALL_RECORDS = -1, 1 << 48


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
        self,
        number: int,
        plan: SourcePlan,
        share: float,
        skips: bool,
        local: LocalFiles,
        memory: Allowance,
        resources: Resources,
    ) -> None:
        """`share` is its part of the stream's read-ahead, and `skips` whether `skip` is on."""
        self.memory = memory
        self.replay = Replay()
        self.spare_bytes = int(resources.budget.look_ahead(_SPARE_BYTES) * share)
        self._number = number
        self._plan = plan
        self._share = share
        self._skips = skips
        self._local = local
        self._resources = resources
        self._pool: ReaderPool[Found | Fault] | None = None
        self._seen = _Seen()

    @property
    def has_begun(self) -> bool:
        return self._pool is not None

    @property
    def on_storage(self) -> bool:
        return self._pool is not None and self._pool.on_storage

    @property
    def is_plain(self) -> bool:
        """Whether all the records so far could be fetched again by their offsets."""
        return not self._seen.compressed_file

    def begin(self, plan: Iterator[Wanted], check_payloads: bool) -> Wait:
        async def begin() -> None:
            own, selector = self._plan, self._plan.selector
            window = int(self._resources.budget.look_ahead(own.source.storage.window) * self._share)
            if selector and selector.is_costly:  # or the first batch would wait for all of it
                window = min(window, own.lanes * _COSTLY_CHUNK_BYTES)
            self._pool = ReaderPool(
                own.source,
                map(partial(_queue_for, self._number, own, self.memory), plan),
                own.parallelism,
                own.lanes,
                self._resources,
                window,
                self._local,
                first_row=self._local.first_rows.item(self._number),
                # Damage changes the order only under `skip`, or where contents decide it.
                checks_payloads=check_payloads or self._skips or selector is not None,
            )
            self._pool.reading.headers_only = self.replay.is_active

        return Wait(begin)

    def stop(self) -> Wait:
        async def stop() -> None:
            self.close()

        return Wait(stop)

    def take(self) -> Generator[Wait, None, Entries]:
        if (pool := self._pool) is None:
            raise Unavailable("the stream has been closed")
        while (queue := pool.take()) is None:
            yield Wait(partial(pool.wait_for, None))
        self._seen.taken_entry = True
        return _entries(pool, queue, self._seen)

    def resume(self) -> None:
        """Call this after each of the order's turns, so that readers may fill what it took."""
        if self._pool:
            # Most of the records that a replay passes have been delivered already.
            self._pool.reading.headers_only = self.replay.is_active
            if self._seen.taken_entry:
                self._seen.taken_entry = False
                self._pool.resume_readers()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None


@dataclass
class _Seen:
    """What the order's thread notes for a reader. It is apart so that the two make no cycle."""

    taken_entry: bool = False
    compressed_file: bool = False


def _entries(
    pool: ReaderPool[Found | Fault], queue: FileQueue[Found | Fault], seen: _Seen
) -> Entries:
    try:
        while True:
            while not queue.entries:
                yield Wait(partial(pool.wait_for, queue))
            seen.taken_entry = True
            seen.compressed_file |= bool(queue.compression)
            if (entry := queue.entries.popleft()) is None:
                return
            if isinstance(entry, Error):
                raise entry.copy()
            if isinstance(entry, Fault) and entry.number == _NEVER_SKIPPED:
                raise entry.error.copy()
            yield entry
    finally:
        queue.is_abandoned = True


def _queue_for(
    number: int, plan: SourcePlan, memory: Allowance, wanted: Wanted
) -> FileQueue[Found | Fault]:
    part, place = Part(wanted.part) if plan.parts is None else plan.parts[wanted.part], wanted.place
    if place == Place() and part.first and plan.index:
        place = plan.index.files[part.file].place(part.first)
    referrer = _Referrer(number, wanted.epoch, part, plan, memory)
    queue = FileQueue(part.file, place, referrer, _expected_end(plan, part))
    queue.has_enough = part.stop == part.first  # the file of an empty part need not even exist
    return queue


def _expected_end(plan: SourcePlan, part: Part) -> int | None:
    """About where in its stored file a part ends, if that is before the file does."""
    index = plan.index.files[part.file] if plan.index else None
    if part.stop is None:
        return None
    if index and index.is_plain:
        return index.place(part.stop).offset
    counts = plan.source.declared_counts
    records = len(index) if index else counts[part.file] if counts else 0
    return plan.source.files[part.file].size * part.stop // records if records else None


@dataclass(frozen=True)
class _Referrer:
    """Turns one part's chunks into references to the chosen records, on the reader's thread."""

    source: int
    epoch: int
    part: Part
    plan: SourcePlan
    memory: Allowance

    def __call__(self, items: list[Item]) -> tuple[list[Found | Fault], bool]:
        """Also returns whether the part goes on beyond these items."""
        _, first, stop = self.part
        entries: list[Found | Fault] = []
        for item in items:
            number = item.first.number if isinstance(item, Chunk) else item.number
            if stop is not None and number >= stop:
                return entries, False
            if isinstance(item, Chunk):
                until = None if stop is None else stop - number
                if wanted := range(len(item))[max(first - number, 0) : until]:
                    whole = len(wanted) == len(item)
                    entries += self._refer(
                        item if whole else item.between(wanted.start, wanted.stop)
                    )
                if until is not None and until <= len(item):
                    return entries, False
            elif not item.skippable:
                entries.append(Fault(item.error, _NEVER_SKIPPED, None))
            elif number >= first or item.loses_rest:
                entries.append(self._fault(item))
        return entries, True

    def _refer(self, chunk: Chunk) -> Iterator[Found | Fault]:
        first, references = self._reference(chunk.first), new_references(len(chunk))
        if not chunk.is_mapped:
            first[ADDRESS] = chunk.data.ctypes.data + chunk.bounds.item(0) + chunk.head
        reference_kernels.refer(chunk.bounds, chunk.head, chunk.tail, first, references)
        framing = chunk.head + chunk.tail
        if self.plan.selector is None:
            yield Found(references, self._hold(references, chunk), framing, chunk.nbytes)
            return

        meter = Meter(self.plan.source.limits, self.memory)
        chosen, references[:, LENGTH], faults = self.plan.selector.select(chunk.records(), meter)
        meter.release()
        start, path = 0, self.plan.source.files[self.part.file].path
        for stop in (*faults, len(chunk)):
            if len(kept := references[start:stop][chosen[start:stop]]):
                size = int(kept[:, SIZE].sum())
                is_sparse = not chunk.is_mapped and 2 * size < chunk.nbytes
                # A few records must not keep a whole chunk in memory, so they are copied out.
                hold = (
                    relocated(kept, self.memory, kept.nbytes)
                    if is_sparse
                    else self._hold(kept, chunk)
                )
                yield Found(kept, hold, framing, size + kept.nbytes)
            if stop in faults:
                offset, number = place = chunk.place(stop)
                stand_in = self._stand_in(place, references.item(stop, SIZE) + framing)
                yield Fault(faults[stop].at(path, number, offset), number, stand_in)
            start = stop

    def _hold(self, references: Table, chunk: Chunk) -> Hold | None:
        if chunk.is_mapped:
            return None
        return self.memory.hold(references.nbytes + chunk.nbytes, chunk.data)

    def _fault(self, damage: Damage) -> Fault:
        if damage.loses_rest:
            number = _AFTER_ALL_RECORDS if damage.number < 0 else damage.number
            return Fault(damage.error, number, None, loses_rest=True)
        place = Place(cast(int, damage.error.details["offset"]), damage.number)
        stand_in = self._stand_in(place, damage.size) if damage.records_per_item == 1 else None
        return Fault(damage.error, damage.number, stand_in)

    def _stand_in(self, place: Place, stored_size: int) -> Found:
        reference = self._reference(place)
        reference[[ADDRESS, LENGTH]] = DAMAGED, 1
        return Found(reference[np.newaxis], None, stored_size, 0)

    def _reference(self, place: Place) -> Ints:
        """A row for the record at this place, with no address, size or length yet."""
        row = np.zeros(COLUMNS, np.int64)
        row[SOURCE], row[EPOCH], row[FILE] = self.source, self.epoch, self.part.file
        row[OFFSET], row[NUMBER] = place
        return row
