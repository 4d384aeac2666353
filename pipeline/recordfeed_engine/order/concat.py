"""Packs records end to end, and cuts a row after every `length` tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.order import group_kernels
from recordfeed_engine.order.events import Event, Reader, Run, misplaced
from recordfeed_engine.order.group_kernels import (
    GIVEN,
    PIECES,
    RECORD,
    ROW_END,
    ROW_GIVEN,
    ROW_RECORD,
)
from recordfeed_engine.order.group_notes import NoteTaker, notes_on
from recordfeed_engine.order.groups import Group, Grouped
from recordfeed_engine.order.reference_kernels import LENGTH
from recordfeed_engine.order.references import new_references
from recordfeed_engine.order.replay import Removals

_MOST_PIECES_PER_RUN = 8192


@dataclass(frozen=True)
class Concat(Group):
    length: int

    def epoch(self, start: Grouped, reader: Reader) -> Iterator[Event]:
        cutter, resuming = _RowCutter(self.length, start), start.given > 0
        taker = NoteTaker(resuming, start.notes, reader.replay)
        for event in self.inner.epoch(start.inner, reader):
            if not isinstance(event, Run) or not len(event):
                yield taker.passed_on(event)
            else:
                removals = taker.settle(event.references[:1])
                if resuming and start.given >= event.references[0, LENGTH]:
                    raise misplaced()
                resuming = False
                yield from cutter.rows(event, removals)
        taker.finish()
        yield from cutter.padded_row(self.first(start.epoch + 1))


class _RowCutter:
    def __init__(self, length: int, start: Grouped) -> None:
        self._length = length
        self._last = start
        self._progress = np.zeros(group_kernels.PROGRESS, np.int64)
        self._progress[GIVEN] = start.given
        self._unfinished = new_references(0)  # the pieces of the row that is being filled
        self._holds: list[object] = []

    def rows(self, records: Run, removals: Removals) -> Iterator[Run]:
        """Yield the rows that these records complete.

        `removals` are the faulty records that were left out just before `records`.
        """
        progress = self._progress
        progress[RECORD] = 0
        # An unfinished row still points into earlier runs.
        self._holds = [*self._holds, records.holds] if len(self._unfinished) else [records.holds]
        cuts = int(records.references[:, LENGTH].sum()) // self._length + 1
        while progress[RECORD] < len(records):
            carried = progress[PIECES] = len(self._unfinished)
            room = min(len(records) + cuts, _MOST_PIECES_PER_RUN)
            pieces = new_references(carried + room)
            pieces[:carried] = self._unfinished
            rows = np.empty((room, group_kernels.ROW_COLUMNS), np.int64)
            count = group_kernels.cut_rows(records.references, self._length, progress, pieces, rows)
            splits = np.concatenate([[0], rows[:count, ROW_END]])
            self._unfinished = pieces[splits[-1] : progress[PIECES]]
            if count:
                states = partial(_state_within, self._last, records, removals, rows)
                self._last = states(count)
                yield Run(pieces[: splits[-1]], splits, states, self._holds, records.epoch)
                self._holds = [records.holds]

    def padded_row(self, after: Grouped) -> Iterator[Run]:
        """Yield the epoch's unfinished last row, if there is one."""
        if pieces := len(self._unfinished):
            states = (self._last, after).__getitem__
            yield Run(self._unfinished, np.array([0, pieces]), states, self._holds, after.epoch - 1)


def _state_within(
    before: Grouped, records: Run, removals: Removals, rows: Table, given: int
) -> Grouped:
    """Return the state after the first `given` of these rows."""
    if not given:
        return before
    record, tokens = rows.item(given - 1, ROW_RECORD), rows.item(given - 1, ROW_GIVEN)
    if not tokens:
        return Grouped(records.state_after(record))
    notes = notes_on(records.references[record : record + 1], () if record else removals)
    return Grouped(records.state_after(record), tokens, notes)
