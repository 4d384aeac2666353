"""What the orders that group another order's records have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recordfeed_engine.order.events import Order
from recordfeed_engine.order.group_notes import Notes

# Begins a state's numbers if it has notes. 0.1.0 began with `given`, which is always less.
_HAS_NOTES = 1 << 40


class Grouped(NamedTuple):
    # The state of the records' order, before those that the next unit draws on. Its `emitted`,
    # which counts through the epoch, keys a window's shuffle.
    inner: Any
    given: int = 0  # of those, what is in earlier units: a record's tokens, or a window's units
    notes: Notes | None = None  # on those records, unless none of them has been given

    @property
    def epoch(self) -> int:
        return int(self.inner.epoch)

    def numbers(self) -> list[int]:
        notes = [_HAS_NOTES, *self.notes.numbers()] if self.notes else []
        return [*notes, self.given, *self.inner.numbers()]


@dataclass(frozen=True)
class Group:
    inner: Order

    def first(self, epoch: int) -> Grouped:
        return Grouped(self.inner.first(epoch))

    def restore(self, numbers: Sequence[int]) -> Grouped:
        notes = None
        if numbers[0] == _HAS_NOTES:
            notes, numbers = Notes.read(numbers[1:])
        given, *inner = numbers
        return Grouped(self.inner.restore(inner), given, notes)
