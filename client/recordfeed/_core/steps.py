"""The requests for I/O that the client's core can make.

The core does no I/O itself. A plan is a generator that yields these steps, and a link, blocking or
async, carries out each one and sends the answer back. When a connection fails, the link throws an
OSError into the plan.
"""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from recordfeed._batch import Batch
from recordfeed._errors import Warning


class Request(NamedTuple):
    """Answered with a `Head`. After a 101, reads and writes go to the bare connection."""

    method: str
    url: str
    path: str
    headers: Mapping[str, str]
    content: bytes | None


class Head(NamedTuple):
    status: int
    reason: str
    headers: Mapping[str, str]  # by names in lower case


Read: TypeAlias = int
"""Answered with exactly so many bytes of the response, in an array of their own."""


class ReadRest:
    """Answered with what is left of the response, as bytes."""


class Write(NamedTuple):
    """It never fails: if the server has gone, what it sent before that is still worth reading."""

    data: bytes


class Pause(NamedTuple):
    """Drop the connection, and wait."""

    seconds: float


class Progress(NamedTuple):
    """What the server is busy with, and how far it has come. No activity ends the wait."""

    activity: str | None
    fraction: float | None = None


Event: TypeAlias = Batch | Warning
"""What a plan yields for the user's code, which the link passes on."""

Step: TypeAlias = Request | Read | ReadRest | Write | Pause | Progress | Event

T = TypeVar("T")
Plan: TypeAlias = Generator[Step, Any, T]
