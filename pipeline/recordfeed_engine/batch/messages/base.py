"""What the two formats have in common."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Features

Piece: TypeAlias = bytes | memoryview
"""A message is a list of these, so that large tensors are not copied just to be joined."""

Render: TypeAlias = Callable[[Features, Admit], Any]
"""Gives a batch's body, on a worker thread."""


class Format(Protocol):
    is_text: bool
    is_compact: bool  # if so, `render` also takes shortened integers
    stream_media_type: str
    media_type: str

    def render(self, features: Features, admit: Admit) -> Any:
        """The costly part of a batch message, done on a worker thread."""

    def message(self, fields: Mapping[str, Any], body: Any = None) -> list[Piece]:
        """One whole message. `body` comes from `render`."""

    def framed(self, messages: list[list[Piece]]) -> list[Piece]:
        """The messages as they stand in an HTTP stream."""


def admit_beside(admit: Admit, size: int) -> None:
    """For a batch in another form, which takes memory but adds nothing to --max-batch-bytes."""
    (admit.charge if isinstance(admit, Meter) else admit)(size)
