"""What a state within a window or a cut record notes, so that a resume finds the same records.

A record's length decides where the others are packed, and a damaged record's cannot be read. So
the notes hold a few weighted sums of the lengths, from which as many lost ones can be solved.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.order import note_kernels
from recordfeed_engine.order.events import Event, Skip
from recordfeed_engine.order.note_kernels import PRIME
from recordfeed_engine.order.reference_kernels import ADDRESS, DAMAGED, LENGTH
from recordfeed_engine.order.replay import (
    Removal,
    Removals,
    Replay,
    listed,
    other_records,
    read_removals,
    removal_numbers,
)

_MOST_LOST_LENGTHS = 3


class Notes(NamedTuple):
    checksum: int  # of the records' identities and lengths
    sums: tuple[int, ...]  # the k-th is of each length times the k-th power of its record's place
    damaged: tuple[tuple[int, int], ...]  # the place and length of each that was damaged already
    removals: Removals

    def numbers(self) -> list[int]:
        damaged = [number for pair in self.damaged for number in pair]
        counted = [len(self.sums), *self.sums, len(self.damaged), *damaged]
        return [self.checksum, *counted, *removal_numbers(self.removals)]

    @classmethod
    def read(cls, numbers: Sequence[int]) -> tuple[Self, Sequence[int]]:
        """Also returns the numbers that follow. Raises ValueError."""
        checksum, count, *rest = numbers
        sums, (count, *rest) = rest[:count], rest[count:]
        damaged = tuple(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2], strict=True))
        removals, after = read_removals(rest[2 * count :])
        return cls(checksum, tuple(sums), damaged, removals), after


class NoteTaker:
    """Follows the records that a group draws on, through one epoch.

    If `is_resumed`, the first that it is shown must be those that `notes` describe. A cursor of
    0.1.0 has no notes.
    """

    def __init__(self, is_resumed: bool, notes: Notes | None, replay: Replay) -> None:
        self._is_replaying = is_resumed
        self._expected = notes
        self._replay = replay
        self._removals: list[Removal] = list(notes.removals or ()) if notes else []
        if is_resumed:
            replay.begin(notes.removals if notes else None)

    def passed_on(self, event: Event) -> Event:
        """Takes each of the inner order's events that holds no records."""
        if isinstance(event, Skip):
            self._removals.append(event.removal)
        return event

    def settle(self, records: Table) -> Removals:
        """Takes the next records, and returns the removals that came before or among them.

        After a resume it first gives the damaged ones the lengths that they had.
        """
        if self._is_replaying:
            if self._expected:
                restore_lengths(records, self._expected)
            self._is_replaying = False
            self._replay.end()
        removals, self._removals = self._removals, []
        return listed(removals)

    def finish(self) -> None:
        """At the epoch's end."""
        if self._is_replaying:
            raise other_records()


def notes_on(records: Table, removals: Removals) -> Notes:
    sums = np.zeros(min(len(records), _MOST_LOST_LENGTHS), np.int64)
    checksum, has_damaged = note_kernels.sum_up(records, sums)
    places = np.flatnonzero(records[:, ADDRESS] == DAMAGED).tolist() if has_damaged else ()
    damaged = tuple((place, records.item(place, LENGTH)) for place in places)
    return Notes(checksum, tuple(sums.tolist()), damaged, removals)


def restore_lengths(records: Table, notes: Notes) -> None:
    """Give the damaged records the lengths that they had, or raise if these are other records."""
    known = {place: length for place, length in notes.damaged if place < len(records)}
    for place, length in known.items():  # it stays left out, even if it has been repaired
        records[place, [ADDRESS, LENGTH]] = DAMAGED, length
    damaged = np.flatnonzero(records[:, ADDRESS] == DAMAGED).tolist()
    lost = [place for place in damaged if place not in known]
    if len(lost) <= min(len(notes.sums), _MOST_LOST_LENGTHS):
        records[lost, LENGTH] = 0
        now = notes_on(records, None).sums
        missing = [was - found for was, found in zip(notes.sums, now, strict=False)]
        records[lost, LENGTH] = [_solve(place, lost, missing) for place in lost]
    if notes_on(records, None).checksum != notes.checksum:
        raise other_records()


def _solve(place: int, lost: Sequence[int], missing: Sequence[int]) -> int:
    """The length at `place`, given what the lost lengths add to each sum.

    Combining the sums by the coefficients of a polynomial that is zero at every other lost place
    leaves only this length, times the polynomial's value here.
    """
    others = [other for other in lost if other != place]
    coefficients = [1]  # of the powers from 0 up
    for other in others:
        pairs = zip([0, *coefficients], [*coefficients, 0], strict=True)
        coefficients = [shifted - other * own for shifted, own in pairs]
    combined = sum(each * total for each, total in zip(coefficients, missing, strict=False))
    return combined * pow(math.prod(place - other for other in others), -1, PRIME) % PRIME
