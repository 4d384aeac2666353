"""Units made by arranging a window of records at a time: best-fit rows, and batches by length."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.order import group_kernels
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Event, Reader, Run, TooLong, misplaced
from recordfeed_engine.order.group_notes import Notes, NoteTaker, notes_on
from recordfeed_engine.order.groups import Group, Grouped
from recordfeed_engine.order.lengths import combine_lengths, separate_lengths
from recordfeed_engine.order.reference_kernels import FIRST, LENGTH, ROW_BYTES

_COPIES_WHILE_ARRANGING = 4  # of a window's pieces
# Features with different row lengths are compared by scaling each one's full row to this.
_FULL_ROW = 1 << 40


class Arranged(NamedTuple):
    pieces: Table
    units: Ints  # the row or batch that each piece goes into
    total: int  # the number of rows or batches


class Arrangement(Protocol):
    @property
    def longest(self) -> tuple[int, ...]:
        """The most tokens that a record may have, in each of its lengths."""

    def arrange(self, pieces: Table) -> Arranged: ...


class BestFit(NamedTuple):
    """Packs the longest piece first, each into the fullest row that has room for it."""

    longest: tuple[int, ...]  # a row's length, or its length for each feature
    max_segments: int

    def arrange(self, pieces: Table) -> Arranged:
        pieces = pieces[pieces[:, LENGTH] > 0]
        if len(self.longest) > 1:
            return self._arrange_pairs(pieces)
        pieces = _longest_first(pieces)
        open_rows, segments, rows = np.empty((3, len(pieces)), np.int64)
        count = group_kernels.best_fit(
            pieces[:, LENGTH].copy(), self.longest[0], self.max_segments, open_rows, segments, rows
        )
        return Arranged(pieces, rows, count)

    def _arrange_pairs(self, pieces: Table) -> Arranged:
        row_lengths = np.array(self.longest)
        weights = _FULL_ROW // row_lengths
        lengths = separate_lengths(pieces[:, LENGTH], len(row_lengths))
        heaviest_first = np.argsort(-(lengths @ weights), kind="stable")
        open_rows = np.empty((len(pieces), group_kernels.ROOMS + len(row_lengths)), np.int64)
        rows = np.empty(len(pieces), np.int64)
        count = group_kernels.best_fit_pairs(
            lengths[heaviest_first], row_lengths, weights, self.max_segments, open_rows, rows
        )
        return Arranged(pieces[heaviest_first], rows, count)


class ByLength(NamedTuple):
    """Sorts the pieces by length, and cuts them into batches of at most `max_tokens`."""

    max_tokens: int
    multiple: int

    @property
    def longest(self) -> tuple[int, ...]:
        return (self.max_tokens // self.multiple * self.multiple,)

    def arrange(self, pieces: Table) -> Arranged:
        pieces = _longest_first(pieces)
        widths = -(-np.maximum(pieces[:, LENGTH], 1) // self.multiple) * self.multiple
        batches = np.empty(len(pieces), np.int64)
        count = group_kernels.cut_under_budget(widths, self.max_tokens, batches)
        return Arranged(pieces, batches, count)


def _longest_first(pieces: Table) -> Table:
    return pieces[np.argsort(-pieces[:, LENGTH], kind="stable")]


@dataclass(frozen=True)
class Windowed(Group, ABC):
    """Takes `window` records at a time from the inner order, and makes units of them."""

    window: int

    @abstractmethod
    def units(
        self,
        records: Table,
        holds: list[object],
        before: Grouped,
        after: Grouped,
        notes: Notes,
        memory: Allowance,
    ) -> Iterator[Event]:
        """Yield one window's units, leaving out the first `before.given` of them."""

    def epoch(self, start: Grouped, reader: Reader) -> Iterator[Event]:
        def units(after: Grouped) -> Iterator[Event]:
            records = np.concatenate(tables)
            notes = notes_on(records, taker.settle(records))
            return self.units(records, holds, before, after, notes, reader.memory)

        tables: list[Table]
        holds: list[object]
        before, tables, holds, count = start, [], [], 0
        taker = NoteTaker(start.given > 0, start.notes, reader.replay)
        for event in self.inner.epoch(start.inner, reader):
            if not isinstance(event, Run) or not len(event):
                yield taker.passed_on(event)
                continue
            at = 0
            while taken := min(len(event) - at, self.window - count):
                tables.append(event.references[at : at + taken])
                holds.append(event.holds)
                at, count = at + taken, count + taken
                if count == self.window:
                    after = Grouped(event.state_after(at))
                    yield from units(after)
                    before, tables, holds, count = after, [], [], 0
        if count:
            yield from units(self.first(start.epoch + 1))
        taker.finish()


@dataclass(frozen=True)
class Windows(Windowed):
    arrangement: Arrangement
    too_long: str
    draws: Draws
    refusal: Callable[[Ints], Error]  # makes the error for a reference that is too long

    def units(
        self,
        records: Table,
        holds: list[object],
        before: Grouped,
        after: Grouped,
        notes: Notes,
        memory: Allowance,
    ) -> Iterator[Event]:
        pieces, too_long = self._fitting(records, memory)
        if too_long.records and not before.given:
            yield too_long
        pieces, units, count = self.arrangement.arrange(pieces)
        if before.given and before.given >= count:
            raise misplaced()
        # Shuffle the units, and drop those that were given before the cursor.
        shuffled = self.draws.permutation(f"window {before.inner.emitted}", before.epoch, count)
        place_of_unit = np.argsort(shuffled)
        place_of_piece = place_of_unit[units]
        splits = splits_of(np.bincount(place_of_piece, minlength=count))[before.given :]
        pieces = pieces[np.argsort(place_of_piece, kind="stable")[splits[0] :]]
        holds.append(memory.hold(pieces.nbytes))
        states = partial(state_within, before, after, notes, count)
        yield Run(pieces, splits - splits[0], states, holds, before.epoch)

    def _fitting(self, records: Table, memory: Allowance) -> tuple[Table, TooLong]:
        """Skip, truncate, split or refuse the records that are too long, as `too_long` says."""
        limits = self.arrangement.longest
        lengths = separate_lengths(records[:, LENGTH], len(limits))
        over = np.flatnonzero((lengths > limits).any(axis=1))
        if not len(over):
            return records, TooLong(0, 0)
        if self.too_long == "error":
            raise self.refusal(records[over[0]])
        if self.too_long == "skip":
            return np.delete(records, over, axis=0), TooLong(len(over), int(lengths[over].sum()))
        if self.too_long == "truncate":
            kept = np.minimum(lengths[over], limits)
            records[over, LENGTH] = combine_lengths(kept)
            return records, TooLong(len(over), int((lengths[over] - kept).sum()))
        [longest] = limits  # only records of one length can be split
        counts = -(-records[:, LENGTH] // longest)
        # This hold is dropped at once. It is made only to raise if the pieces would not fit.
        memory.hold(_COPIES_WHILE_ARRANGING * ROW_BYTES * int(counts.sum()))
        pieces = np.repeat(records, counts, axis=0)
        nth = np.arange(len(pieces)) - np.repeat(splits_of(counts)[:-1], counts)
        pieces[:, FIRST] = nth * longest
        pieces[:, LENGTH] = np.minimum(pieces[:, LENGTH] - pieces[:, FIRST], longest)
        return pieces, TooLong(len(over), 0)


def state_within(before: Grouped, after: Grouped, notes: Notes, count: int, given: int) -> Grouped:
    """Return the state after `given` more units of a window that has `count` in all."""
    done = before.given + given
    if done == count:
        return after
    return Grouped(before.inner, done, notes) if given else before
