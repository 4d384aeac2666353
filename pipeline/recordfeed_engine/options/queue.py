"""The options of a named stream."""

import hashlib
import json
import re
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import DType
from recordfeed_engine.core.tensors.types import Array, raw_bytes
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Attr
from recordfeed_engine.options.stream import StreamOptions

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_MOST_SPELLED = 1 << 16  # values; more would take long, and a short form can declare millions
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
        meant = {name: value for name, value in self if name not in _NO_PART_OF_IT}
        return json.dumps(meant, default=_spelled_out, sort_keys=True).encode()


def _digest(array: Array) -> str:
    return f"{array.dtype} {array.shape} {hashlib.sha256(raw_bytes(array).data).hexdigest()}"


def _spelled_out(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if value.size <= _MOST_SPELLED else _digest(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, DType):
        return value.name
    return value.canonical if hasattr(value, "canonical") else vars(value)
