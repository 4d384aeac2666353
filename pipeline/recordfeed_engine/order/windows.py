"""Units made by arranging a window of records at a time: best-fit rows, and batches by length."""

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
from recordfeed_engine.order.groups import Group, Grouped, passed_on
from recordfeed_engine.order.reference_kernels import FIRST, LENGTH, ROW_BYTES

_COPIES_WHILE_ARRANGING = 4  # of a window's pieces


class Arranged(NamedTuple):
    pieces: Table
    units: Ints  # each piece's
    total: int  # of units


class Arrangement(Protocol):
    @property
    def longest(self) -> int:
        """The most tokens that a record may have."""

    def arrange(self, pieces: Table) -> Arranged: ...


class BestFit(NamedTuple):
    longest: int

    def arrange(self, pieces: Table) -> Arranged:
        pieces = _longest_first(pieces[pieces[:, LENGTH] > 0])
        scratch, rows = np.empty((2, len(pieces)), np.int64)
        count = group_kernels.best_fit(pieces[:, LENGTH].copy(), self.longest, scratch, rows)
        return Arranged(pieces, rows, count)


class ByLength(NamedTuple):
    max_tokens: int
    multiple: int

    @property
    def longest(self) -> int:
        return self.max_tokens // self.multiple * self.multiple

    def arrange(self, pieces: Table) -> Arranged:
        pieces = _longest_first(pieces)
        widths = -(-np.maximum(pieces[:, LENGTH], 1) // self.multiple) * self.multiple
        batches = np.empty(len(pieces), np.int64)
        count = group_kernels.cut_under_budget(widths, self.max_tokens, batches)
        return Arranged(pieces, batches, count)


def _longest_first(pieces: Table) -> Table:
    return pieces[np.argsort(-pieces[:, LENGTH], kind="stable")]


@dataclass(frozen=True)
class Windows(Group):
    arrangement: Arrangement
    window: int
    too_long: str
    draws: Draws
    refusal: Callable[[Ints], Error]  # of the record with this reference, which is too long

    def epoch(self, start: Grouped, reader: Reader) -> Iterator[Event]:
        before, tables, holds, count = start, [], [], 0
        for event in self.inner.epoch(start.inner, reader):
            if not isinstance(event, Run) or not len(event):
                yield passed_on(event, replaying=before.given > 0)
                continue
            at = 0
            while taken := min(len(event) - at, self.window - count):
                tables.append(event.references[at : at + taken])
                holds.append(event.holds)
                at, count = at + taken, count + taken
                if count == self.window:
                    after = Grouped(event.state_after(at))
                    yield from self._units(tables, holds, before, after, reader.memory)
                    before, tables, holds, count = after, [], [], 0
        if count:
            yield from self._units(
                tables, holds, before, self.first(start.epoch + 1), reader.memory
            )

    def _units(
        self,
        tables: list[Table],
        holds: list[object],
        before: Grouped,
        after: Grouped,
        memory: Allowance,
    ) -> Iterator[Event]:
        pieces, too_long = self._fitting(np.concatenate(tables), memory)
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
        states = partial(_state_within, before, after, count)
        yield Run(pieces, splits - splits[0], states, holds, before.epoch)

    def _fitting(self, records: Table, memory: Allowance) -> tuple[Table, TooLong]:
        longest, lengths = self.arrangement.longest, records[:, LENGTH]
        over = np.flatnonzero(lengths > longest)
        if not len(over):
            return records, TooLong(0, 0)
        if self.too_long == "error":
            raise self.refusal(records[over[0]])
        if self.too_long == "skip":
            return np.delete(records, over, axis=0), TooLong(len(over), int(lengths[over].sum()))
        if self.too_long == "truncate":
            lost = int((lengths[over] - longest).sum())
            records[over, LENGTH] = longest
            return records, TooLong(len(over), lost)
        counts = -(-lengths // longest)
        # The hold ends at once. It only refuses a window that would not fit.
        memory.hold(_COPIES_WHILE_ARRANGING * ROW_BYTES * int(counts.sum()))
        pieces = np.repeat(records, counts, axis=0)
        nth = np.arange(len(pieces)) - np.repeat(splits_of(counts)[:-1], counts)
        pieces[:, FIRST] = nth * longest
        pieces[:, LENGTH] = np.minimum(pieces[:, LENGTH] - pieces[:, FIRST], longest)
        return pieces, TooLong(len(over), 0)


def _state_within(before: Grouped, after: Grouped, count: int, given: int) -> Grouped:
    done = before.given + given
    return after if done == count else Grouped(before.inner, done)
