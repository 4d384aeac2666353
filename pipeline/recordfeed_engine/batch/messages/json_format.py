"""Messages and tensors as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages.base import Piece, admit_beside
from recordfeed_engine.batch.messages.json_values import Text, write_values
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Features, Padded, Ragged, Sparse, Strings, dtype_of

# JSON allows these in a string, but httpx's `iter_lines` and its like would end the line there.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"


def plain_json(value: Any) -> bytes:
    """For small values that may hold a file name which is not UTF-8. `to_json` refuses those."""
    return json.dumps(value, separators=(",", ":")).encode()


def tensors_json(value: Any) -> bytes:
    """For the few values of a record or two."""
    return bytes(admitted_json(value, lambda _: None))


def admitted_json(value: Any, admit: Admit) -> bytearray:
    """For a tensor or a feature, and for maps and lists of those."""
    text = Text(lambda size: admit_beside(admit, size))
    _write(value, text)
    return text.data


def _write(value: Any, text: Text) -> None:
    if isinstance(value, np.ndarray | Strings):
        text.write(
            b'{"dtype":"%b","tensor_shape":%b,"tensor_size_bytes":%d,"values":'
            % (dtype_of(value).tensorflow.encode(), to_json(value.shape), value.nbytes)
        )
        write_values(value, text)
        text.write(b"}")
    elif isinstance(value, Ragged | Sparse | Padded):
        _write(vars(value), text)
    elif isinstance(value, Mapping):
        text.write(b"{")
        for index, (name, member) in enumerate(value.items()):
            text.write(b"%b%b:" % (b"," if index else b"", _name_json(name)))
            _write(member, text)
        text.write(b"}")
    else:
        text.write(b"[")
        for index, item in enumerate(value):
            text.write(b"," if index else b"")
            _write(item, text)
        text.write(b"]")


def _name_json(name: str) -> bytes:
    text = to_json(name)
    if not text.isascii():
        for line_break in _UNICODE_LINE_BREAKS:
            text = text.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return text


class JsonFormat:
    is_text = True
    is_compact = False
    stream_media_type = "application/x-ndjson"
    media_type = "application/json"

    def render(self, features: Features, admit: Admit) -> bytearray:
        return admitted_json(features, admit)

    def message(self, fields: Mapping[str, Any], body: bytearray | None = None) -> list[Piece]:
        head = plain_json(fields)
        return [head] if body is None else [head[:-1] + b',"features":', memoryview(body), b"}"]

    def framed(self, messages: list[list[Piece]]) -> list[Piece]:
        return [piece for message in messages for piece in (*message, b"\n")]
