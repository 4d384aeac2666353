"""Lays an order's epochs end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.order.events import End, Event, Order, Reader, Run, State


@dataclass(frozen=True)
class Epochs:
    order: Order
    end_epoch: int | None
    if_empty: Error | None = None  # where an empty epoch is an error even in a finite stream

    def events(self, start: State, readers: Sequence[Reader]) -> Iterator[Event | End]:
        [reader], state = readers, start
        while self.end_epoch is None or state.epoch < self.end_epoch:
            is_empty = state == self.order.first(state.epoch)
            for event in self._epoch(state, reader):
                is_empty = is_empty and not (isinstance(event, Run) and len(event))
                yield event
            if is_empty:
                yield self._end_of_nothing()
                return
            state = self.order.first(state.epoch + 1)
        yield End(state)

    def _epoch(self, start: State, reader: Reader) -> Iterator[Event]:
        """A replay that fails has given no unit yet, so it can begin again with another guess."""
        while True:
            try:
                yield from self.order.epoch(start, reader)
                return
            except Error:
                if not reader.replay.try_again():
                    raise
            yield reader.stop()

    def _end_of_nothing(self) -> End:
        if self.if_empty:
            raise self.if_empty.copy()
        if self.end_epoch is None:
            raise InvalidArgument("an endless stream needs records, and these files hold none")
        return End(self.order.first(self.end_epoch), was_empty=True)
