"""What the orders that group another order's records have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recordfeed_engine.order.events import Event, Order, Skip


class Grouped(NamedTuple):
    # The state of the records' order, before those that the next unit draws on. Its `emitted`,
    # which counts through the epoch, keys a window's shuffle.
    inner: Any
    given: int = 0  # of those, what is in earlier units: a record's tokens, or a window's units

    @property
    def epoch(self) -> int:
        return int(self.inner.epoch)

    def numbers(self) -> list[int]:
        return [self.given, *self.inner.numbers()]


@dataclass(frozen=True)
class Group:
    inner: Order

    def first(self, epoch: int) -> Grouped:
        return Grouped(self.inner.first(epoch))

    def restore(self, numbers: Sequence[int]) -> Grouped:
        given, *inner = numbers
        return Grouped(self.inner.restore(inner), given)


def passed_on(event: Event, replaying: bool) -> Event:
    """An inner order's event that holds no records."""
    return event._replace(is_new=False) if replaying and isinstance(event, Skip) else event
