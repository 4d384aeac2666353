"""Runs an order for one epoch after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.order.events import End, Event, Order, Reader, Run, State


@dataclass(frozen=True)
class Epochs:
    order: Order
    end_epoch: int | None
    if_empty: Error | None = None  # if given, an empty epoch raises this even in a finite stream

    def events(self, start: State, readers: Sequence[Reader]) -> Iterator[Event | End]:
        [reader], state = readers, start
        while self.end_epoch is None or state.epoch < self.end_epoch:
            is_empty = state == self.order.first(state.epoch)
            for event in self._epoch(state, reader):
                is_empty = is_empty and not (isinstance(event, Run) and len(event))
                yield event
            if is_empty:
                yield self._end_after_empty_epoch()
                return
            state = self.order.first(state.epoch + 1)
        yield End(state)

    def _epoch(self, start: State, reader: Reader) -> Iterator[Event]:
        """Run one epoch. If a resume's replay fails, try it again with `Replay`'s next guess.

        That is safe, because no unit is yielded until the replay has succeeded.
        """
        while True:
            try:
                yield from self.order.epoch(start, reader)
                return
            except Error:
                if not reader.replay.try_again():
                    raise
            yield reader.stop()

    def _end_after_empty_epoch(self) -> End:
        if self.if_empty:
            raise self.if_empty.copy()
        if self.end_epoch is None:
            raise InvalidArgument("an endless stream needs records, and these files hold none")
        return End(self.order.first(self.end_epoch), was_empty=True)
