"""The options of a named stream."""

import re
from typing import Annotated, Any

from pydantic import Field

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Attr
from recordfeed_engine.options.identity import fingerprint
from recordfeed_engine.options.stream import StreamOptions

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_NO_PART_OF_IT = ("name", "bindings", "format", "edition")
_REFUSED = ("rank", "world_size", "step_offset", "step_stride")


def _read_name(value: Any, _: Context) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise InvalidArgument(
            f"{quoted(value)} is no name: use up to 128 letters, digits, `_`, `.` and `-`, "
            "starting with a letter or digit"
        )
    return value


Name = Annotated[
    str, Attr("s", then=_read_name, schema={"type": "string", "pattern": f"^{_NAME.pattern}$"})
]


class QueueOptions(StreamOptions):
    name: Name | None = Field(None, description="Made up if it is left out.")
    lease_seconds: Annotated[float, Field(gt=0, le=1e9), Attr("f", "i")] = Field(
        300.0, description="How long a leased batch may stay unacknowledged."
    )

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        options = super().prepare(given, context)
        for name in _REFUSED:
            if name in options:
                message = f"a named stream takes no {name}: each batch goes to whoever asks next"
                raise InvalidArgument(message, option=name)
        return options

    def fingerprint(self) -> bytes:
        """Equal for options that mean the same, however they were spelled."""
        return fingerprint(self, _NO_PART_OF_IT)
