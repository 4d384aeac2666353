"""The base class and the state of orders that group records into rows, batches or clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recordfeed_engine.order.events import Order
from recordfeed_engine.order.group_notes import Notes

# A state's numbers begin with this marker if it has notes. Otherwise, and in cursors of 0.1.0,
# they begin with `given`, which is always smaller.
_HAS_NOTES = 1 << 40


class Grouped(NamedTuple):
    """A group's state. A resume goes back to `inner`, regroups, and drops what was `given`."""

    # The inner order's state before the current record or window. Its `emitted`, which counts
    # through the epoch, seeds the window's shuffle.
    inner: Any
    given: int = 0  # the record's tokens, or the window's units, that have been yielded already
    notes: Notes | None = None  # describes that record or window; None while `given` is 0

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
