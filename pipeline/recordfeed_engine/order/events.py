"""The events that an order yields, and the interfaces of orders and their readers.

An order is a generator of events. An order that wraps another passes on the events that it does not
handle, so a wait or a fault keeps its place through any nesting.
"""

from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.order.references import Fault, Found
from recordfeed_engine.order.replay import Removal, Replay


class State(Protocol):
    """A position between two units. It is small, hashable, and enough to resume from."""

    @property
    def epoch(self) -> int: ...

    def numbers(self) -> list[int]:
        """Return the state as integers for a cursor. The order's `restore` reads them back."""


@dataclass(slots=True)
class Run:
    """Some consecutive units. Timing decides where runs end, but never the units' order."""

    references: Table
    splits: Ints | None  # where each unit's references begin, unless a unit is one record
    state_after: Callable[[int], Any]  # gives the state after n units, for n from 0 to all
    holds: object  # keeps the records' bytes at their addresses
    epoch: int | None  # None in a mix, whose units may come from several epochs

    def __len__(self) -> int:
        return len(self.references) if self.splits is None else len(self.splits) - 1


class Wait(NamedTuple):
    """Asks the feed to await `until()` on the event loop before it takes the next event."""

    until: Callable[[], Awaitable[None]]


class Skip(NamedTuple):
    """A faulty record was left out. Unless `on_error` is `skip`, this ends the stream."""

    error: Error
    source: int
    epoch: int
    removal: Removal
    is_new: bool = True  # False in a replay, since the first run has reported it already


class TooLong(NamedTuple):
    """Counts records that were longer than a row or a batch allows."""

    records: int  # cut or skipped for their length
    tokens: int  # lost that way


class End(NamedTuple):
    """The stream's last event."""

    state: State
    reason: str = "exhausted"
    source: str | None = None
    was_empty: bool = False


Event: TypeAlias = Run | Wait | Skip | TooLong
Entries: TypeAlias = Generator[Found | Fault | Wait, None, None]


class Wanted(NamedTuple):
    """A part that the order will need, and where in its file to start reading."""

    part: int
    epoch: int
    place: Place = Place()  # the default stands for the part's start


class Reader(Protocol):
    """Gives an order the references of one source. `stream/inputs.py` implements it."""

    memory: Allowance
    replay: Replay
    spare_bytes: int  # extra memory that the shuffle buffer may use, so that it copies less often

    @property
    def has_begun(self) -> bool: ...

    def begin(self, plan: Iterator[Wanted], check_payloads: bool) -> Wait:
        """Start reading these parts ahead, in this order.

        Unless `check_payloads` is set, the reader may leave damaged payloads for jobs to find.
        """

    def stop(self) -> Wait:
        """Stop reading and drop the plan, so that `begin` can be called again."""

    def take(self) -> Generator[Wait, None, Entries]:
        """Wait for the plan's next part, and return its entries. Close them to stop early."""


class Order(Protocol):
    """The units of one source. It is only a description, so many streams can run it at once."""

    def first(self, epoch: int) -> State: ...

    def restore(self, numbers: Sequence[int]) -> State:
        """Rebuild a state from its `numbers`. Raise ValueError if they do not fit this order."""

    def epoch(self, start: Any, reader: Reader) -> Iterator[Event]:
        """Yield the events from `start` to the end of its epoch."""


class Course(Protocol):
    """A stream's outermost order, `Epochs` or `Mix`, which runs through all the epochs."""

    def events(self, start: Any, readers: Sequence[Reader]) -> Iterator[Event | End]: ...


def misplaced() -> InvalidArgument:
    return InvalidArgument("the cursor is no position in these files", option="cursor")
