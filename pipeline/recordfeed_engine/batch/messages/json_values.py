"""A tensor's values as nested JSON lists, written a run of rows at a time.

So the GIL is never held for long, and only the text itself is large.
"""

import math
from functools import cache
from itertools import accumulate
from operator import mul

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages import kernels, number_kernels
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import (
    NO_BYTES,
    Array,
    Strings,
    Tensor,
    dtype_of,
    raw_bytes,
)

_VALUES_AT_A_TIME = 1 << 15
_FEW_VALUES = 256  # Python writes so few integers in less time than calling the kernel takes
_BYTES_AT_A_TIME = 1 << 20


class Text:
    """Grows only by what was admitted."""

    def __init__(self, admit: Admit) -> None:
        self.admit = admit
        self.data = bytearray()
        self._admitted = 0

    def expect(self, size: int) -> None:
        """Called ahead with the least that is to come, it refuses before the work is done."""
        if (more := len(self.data) + size - self._admitted) > 0:
            more += 1024  # so that the small writes between tensors seldom ask
            self.admit(more)
            self._admitted += more

    def write(self, data: bytes | memoryview) -> None:
        if len(self.data) + len(data) > self._admitted:
            self.expect(len(data))
        self.data += data


def write_values(tensor: Tensor, text: Text) -> None:
    if not tensor.size:
        _write_empty(tensor.shape[: tensor.shape.index(0)], text)
    elif isinstance(tensor, Strings):
        _write_strings(tensor, text)
    elif not tensor.ndim:
        text.write(_numbers(tensor.reshape(1))[1:-1])
    else:
        _write_numbers(tensor, text)


def _write_empty(sizes: tuple[int, ...], text: Text) -> None:
    text.expect(3 * math.prod(sizes))
    _write_numbers(np.empty((*sizes, 0), np.int8), text)


def _write_numbers(array: Array, text: Text) -> None:
    count = array.size or math.prod(array.shape[:-1])  # an empty list is work too
    if count <= _VALUES_AT_A_TIME:
        return text.write(_numbers(array))
    text.expect(count * (4 if dtype_of(array).is_float else 2))  # `0.0,` or `0,`
    rows = _VALUES_AT_A_TIME * len(array) // count
    for start in range(0, len(array), rows or 1):
        text.write(b"," if start else b"[")
        if rows:
            text.write(memoryview(_numbers(array[start : start + rows]))[1:-1])
        else:
            _write_numbers(array[start], text)
    text.write(b"]")


def _numbers(array: Array) -> bytes:
    if not array.size:
        text = b"[]"
        for size in reversed(array.shape[:-1]):
            text = b"[%b]" % b",".join([text] * size)
        return text
    if array.dtype == np.float16:
        array = _shortest_float16()[array.view(np.uint16)]
    is_float = dtype_of(array).is_float
    is_rare = array.dtype in (np.float64, np.uint64, np.bool_)  # no Example stores these
    if is_rare or (array.size < _FEW_VALUES and not is_float):
        return to_json(array.tolist(), inf_nan_mode="strings")
    data = raw_bytes(array.astype(np.float32 if is_float else np.int64, copy=False))
    list_sizes = np.array([*accumulate(reversed(array.shape), mul)])
    longest = array.size * (number_kernels.LONGEST_NUMBER + 1 + 2 * array.ndim)
    out = np.empty(longest + number_kernels.SPARE_BYTES, np.uint8)
    return out[: number_kernels.numbers_to_json(data, is_float, list_sizes, out)].tobytes()


@cache
def _shortest_float16() -> Array:
    """By its bits, each one's shortest decimal that reads back as the same float16."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(str).astype(np.float64)


def _write_strings(strings: Strings, text: Text) -> None:
    list_sizes = np.cumprod(strings.shape[::-1], dtype=np.int64)
    text.expect(strings.nbytes + 3 * strings.size)
    if len(strings.pieces) > 1:
        text.admit(strings.nbytes)  # they are joined, and stay so
    data, sizes = strings.data, strings.sizes.ravel()
    size, out = 3 * len(data) // 2 + 16 * len(sizes), NO_BYTES  # a guess, which may be too small
    while size > len(out):
        text.admit(size - len(out))
        out = np.empty(size, np.uint8)
        size = kernels.strings_to_json(data, sizes, list_sizes, out)
    for start in range(0, size, _BYTES_AT_A_TIME):
        text.write(out.data[start : min(start + _BYTES_AT_A_TIME, size)])
    text.admit(-len(out))
