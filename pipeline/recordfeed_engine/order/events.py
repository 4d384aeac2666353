"""What every order gives, and what it may ask for.

An order is a generator of events. A stage that is made from other orders passes on those that are
not its business, so a wait or a fault keeps its place through any nesting.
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
    """A place between two units: small, hashable, and all that is needed to go on from there."""

    @property
    def epoch(self) -> int: ...

    def numbers(self) -> list[int]:
        """For a cursor. The order's `restore` reads them."""


@dataclass(slots=True)
class Run:
    """Some consecutive units. Where runs begin and end is up to timing, and changes nothing."""

    references: Table
    splits: Ints | None  # where each unit's references begin, unless a unit is one record
    state_after: Callable[[int], Any]  # so many of these units, from none to all
    holds: object  # keeps the records' bytes at their addresses
    epoch: int | None  # None where the units are of several

    def __len__(self) -> int:
        return len(self.references) if self.splits is None else len(self.splits) - 1


class Wait(NamedTuple):
    """Whoever drives the order awaits this on the event loop, and then goes on."""

    until: Callable[[], Awaitable[None]]


class Skip(NamedTuple):
    """A record is left out of the order, unless faults are to fail the stream."""

    error: Error
    source: int
    epoch: int
    removal: Removal
    is_new: bool = True  # not if it was passed before the position that was resumed from


class TooLong(NamedTuple):
    records: int  # cut or skipped for their length
    tokens: int  # lost that way


class End(NamedTuple):
    state: State
    reason: str = "exhausted"
    source: str | None = None
    was_empty: bool = False


Event: TypeAlias = Run | Wait | Skip | TooLong
Entries: TypeAlias = Generator[Found | Fault | Wait, None, None]


class Wanted(NamedTuple):
    part: int
    epoch: int
    place: Place = Place()  # the default stands for the part's start


class Reader(Protocol):
    """Reads one source for one run of its order."""

    memory: Allowance
    replay: Replay
    spare_bytes: int  # that the shuffle buffer may hold beyond its records, to copy fewer

    @property
    def has_begun(self) -> bool: ...

    def begin(self, plan: Iterator[Wanted], check_payloads: bool) -> Wait:
        """Read these parts ahead. Unless it is asked to, it may leave damage for jobs to find."""

    def stop(self) -> Wait:
        """Give up the plan. It has then not begun."""

    def take(self) -> Generator[Wait, None, Entries]:
        """The plan's next part. Closing the generator ends the reading of it."""


class Order(Protocol):
    """The units of one source. It is only a description, so many streams can run it at once."""

    def first(self, epoch: int) -> State: ...

    def restore(self, numbers: Sequence[int]) -> State:
        """Raises ValueError if they are no state of this order."""

    def epoch(self, start: Any, reader: Reader) -> Iterator[Event]:
        """The rest of the epoch that `start` is in."""


class Course(Protocol):
    """All of a stream's units, to its end if it has one."""

    def events(self, start: Any, readers: Sequence[Reader]) -> Iterator[Event | End]: ...


def misplaced() -> InvalidArgument:
    return InvalidArgument("the cursor is no position in these files", option="cursor")
