"""Makes a resume exact even if records were damaged or repaired after the cursor was saved.

A resume replays part of an epoch, to rebuild a shuffle buffer or a window. `skip` removes a faulty
record from the order, so a replay must remove the very records that the first run did, and no
others. States therefore list those removals, and carry a checksum of what the replay must find.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from recordfeed_engine.core.errors import Conflict
from recordfeed_engine.order.reference_kernels import NUMBER
from recordfeed_engine.order.references import Fault, Found

Other = TypeVar("Other")

MOST_LISTED = 1000  # removals in one state, which keeps a cursor to a few kilobytes
_MOST_GUESSES = 32


class Removal(NamedTuple):
    """A faulty record that was left out of an order."""

    at: int  # how far the order had come: records entered, or places passed
    part: int  # its part's place in the epoch's list
    number: int  # in its file
    loses_rest: bool


Removals: TypeAlias = tuple[Removal, ...] | None
"""None where they are not known: in a cursor of 0.1.0, or past MOST_LISTED. A replay then removes
whatever is faulty now."""


def listed(removals: Iterable[Removal]) -> Removals:
    ordered = tuple(sorted(removals))
    return ordered if len(ordered) <= MOST_LISTED else None


def removal_numbers(removals: Removals) -> list[int]:
    """For a cursor: their count plus one, or 0 if they are not known, and then each."""
    if removals is None:
        return [0]
    return [len(removals) + 1, *(int(number) for each in removals for number in each)]


def read_removals(numbers: Sequence[int]) -> tuple[Removals, Sequence[int]]:
    """Undoes `removal_numbers`, and also returns the numbers that follow. Raises ValueError."""
    count, *rest = numbers
    if not count:
        return None, rest
    if len(rest) < (size := 4 * (count - 1)):
        raise ValueError("cut short")
    fours = (rest[at : at + 4] for at in range(0, size, 4))
    return tuple(Removal(a, b, c, bool(d)) for a, b, c, d in fours), rest[size:]


def other_records() -> Conflict:
    return Conflict(
        "the files do not hold the records that they held when the cursor was saved, or too many "
        "of those have been damaged since; restore the files, or start at the next epoch",
        option="cursor",
    )


class Replay:
    """What the nested orders of one source share while any of them is replaying."""

    def __init__(self) -> None:
        self._lists_are_known: list[bool] = []  # for each replaying order, outermost first
        self._removed: defaultdict[int, set[Removal]] = defaultdict(set)  # by part
        self._guess = self._doubts = self._most_doubts = 0

    @property
    def is_active(self) -> bool:
        return bool(self._lists_are_known)

    @property
    def knows_removals(self) -> bool:
        """If so, a fault that is not listed has appeared since the cursor was saved."""
        return self.is_active and self._lists_are_known[-1]

    def begin(self, removals: Removals) -> None:
        self._lists_are_known.append(removals is not None)
        for removal in removals or ():
            self._removed[removal.part].add(removal)

    def end(self) -> None:
        self._lists_are_known.pop()
        if not self.is_active:
            self._removed.clear()

    def guess_chosen(self) -> bool:
        """Whether `where` had chosen a record that can no longer be read.

        The guess's bits give the answers. If one is wrong, the replay fails its checksum.
        """
        self._doubts += 1
        self._most_doubts = max(self._most_doubts, self._doubts)
        return not self._guess >> (self._doubts - 1) & 1

    def try_again(self) -> bool:
        """After a replay has failed: whether another guess is left, for a replay from the start."""
        self._guess += 1
        if not self.is_active or self._guess >= min(1 << self._most_doubts, _MOST_GUESSES):
            return False
        self._lists_are_known.clear()
        self._doubts = 0
        return True

    def removed_numbers(self, part: int) -> list[int]:
        return [removal.number for removal in self._removed.get(part, ())]

    def as_before(
        self, part: int, entries: Iterator[Found | Fault | Other]
    ) -> Iterator[Found | Fault | Removal | Other]:
        """A part's entries, with a Removal for each listed record, whether it is faulty or not."""
        if part not in self._removed:
            return entries
        return _with_removals(entries, sorted(self._removed[part], key=lambda each: each.number))


def _with_removals(
    entries: Iterator[Found | Fault | Other], removals: Sequence[Removal]
) -> Iterator[Found | Fault | Removal | Other]:
    pending, numbers = deque(removals), {removal.number for removal in removals}
    for entry in entries:
        if isinstance(entry, Found):
            rows = entry.references
            while pending and len(rows) and pending[0].number <= rows[-1, NUMBER]:
                removal = pending.popleft()
                at = int(np.searchsorted(rows[:, NUMBER], removal.number))
                if at:
                    yield replace(entry, references=rows[:at])
                yield removal
                if removal.loses_rest:
                    return
                rows = rows[at + (rows.item(at, NUMBER) == removal.number) :]
            if len(rows):
                yield replace(entry, references=rows)
        elif isinstance(entry, Fault):
            while pending and pending[0].number <= entry.number:
                yield (removal := pending.popleft())
                if removal.loses_rest:
                    return
            if entry.number not in numbers or entry.loses_rest:
                yield entry
        else:
            yield entry
