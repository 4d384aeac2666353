"""Messages and tensors as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from pipeline.messages import kernels
from pipeline.messages.base import Piece
from pipeline.tensors.records import Admit
from pipeline.tensors.types import (
    Array,
    Features,
    Padded,
    Ragged,
    Sparse,
    Strings,
    Tensor,
    dtype_of,
)

_NOT_FINITE = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
# JSON allows these in a string, but httpx's `iter_lines` and its like would end the line there.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"


def plain_json(value: Any) -> bytes:
    """For small values that may hold a file name which is not UTF-8, as orjson would refuse."""
    return json.dumps(value, separators=(",", ":")).encode()


def tensors_json(value: Any) -> bytes:
    """For anything that holds tensors or features."""
    text = orjson.dumps(value, _spell, orjson.OPT_PASSTHROUGH_DATACLASS)
    if not text.isascii():
        for line_break in _UNICODE_LINE_BREAKS:
            text = text.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return text


def _spell(value: Any) -> Any:
    if isinstance(value, Features):
        return dict(value)
    if isinstance(value, Ragged | Sparse | Padded):
        return vars(value)
    return {
        "dtype": dtype_of(value).tensorflow,
        "tensor_shape": value.shape,
        "tensor_size_bytes": value.nbytes,
        "values": orjson.Fragment(_values(value)),
    }


def _values(tensor: Tensor) -> bytes:
    if not tensor.size:
        text = b"[]"
        for size in reversed(tensor.shape[: tensor.shape.index(0)]):
            text = b"[%b]" % b",".join([text] * size)
        return text
    if isinstance(tensor, Strings):
        return _strings(tensor)
    return _numbers(tensor) if tensor.ndim else _numbers(tensor.reshape(1))[1:-1]


def _numbers(array: Array) -> bytes:
    if array.dtype == np.float16:
        array = array.astype(str).astype(np.float64)  # the shortest decimal for its own width
    elif dtype_of(array).name == "bfloat16":
        array = array.astype(np.float32)
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind == "f" and len(odd := array[~np.isfinite(array)]):
        text = text.replace(b"null", b"%b") % tuple(_NOT_FINITE[(odd > 0) + 2 * (odd < 0)])
    return text


def _strings(strings: Strings) -> bytes:
    list_sizes = np.cumprod(strings.shape[::-1], dtype=np.int64)
    size = 3 * strings.nbytes // 2 + 16 * strings.size  # a guess, corrected if it is too small
    while True:
        out = np.empty(size, np.uint8)
        size = kernels.strings_to_json(strings.data, strings.sizes.ravel(), list_sizes, out)
        if size <= len(out):
            return out[:size].tobytes()


class JsonFormat:
    is_text = True
    stream_media_type = "application/x-ndjson"
    media_type = "application/json"

    def render(self, features: Features, admit: Admit) -> bytes:
        return tensors_json(features)

    def message(self, fields: Mapping[str, Any], body: bytes | None = None) -> list[Piece]:
        head = plain_json(fields)
        return [head] if body is None else [head[:-1], b',"features":', body, b"}"]

    def framed(self, message: list[Piece]) -> list[Piece]:
        return [*message, b"\n"]
