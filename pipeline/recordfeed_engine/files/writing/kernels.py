"""Writes protobuf's fields and TFRecord's frames, for many values in one call.

Piece i of `data` is `data[bounds[i] : bounds[i + 1]]`. The caller makes `out` large enough.
"""

from __future__ import annotations

from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.intrinsics import copy, shift_right, store8, store32, store64
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel


@inline
def _put_varint(out: MutableBytes, at: int, value: int) -> int:
    while value < 0 or value > 0x7F:
        store8(out, at, value | 0x80)
        value = shift_right(value, 7)
        at += 1
    store8(out, at, value)
    return at + 1


@kernel
def write_varints(values: Ints, splits: Ints, out: MutableBytes, out_bounds: Ints) -> None:
    """Piece i of `out` gets the values from `splits[i]` up to `splits[i + 1]`."""
    at = out_bounds[0] = 0
    for piece in range(len(splits) - 1):
        for index in range(splits[piece], splits[piece + 1]):
            at = _put_varint(out, at, values[index])
        out_bounds[piece + 1] = at


@kernel
def write_fields(
    data: Bytes, bounds: Ints, tag: Bytes, omit_empty: bool, out: MutableBytes, out_bounds: Ints
) -> None:
    """Put the tag and the piece's length before each piece."""
    at = out_bounds[0] = 0
    for piece in range(len(bounds) - 1):
        size = bounds[piece + 1] - bounds[piece]
        if size or not omit_empty:
            for index in range(len(tag)):
                store8(out, at + index, tag[index])
            at = _put_varint(out, at + len(tag), size)
            copy(out, at, data, bounds[piece], size)
            at += size
        out_bounds[piece + 1] = at


@kernel
def scatter(data: Bytes, bounds: Ints, out: MutableBytes, places: Ints) -> None:
    """Copy piece i to `places[i]` in `out`, and move that place past it."""
    for piece in range(len(bounds) - 1):
        size = bounds[piece + 1] - bounds[piece]
        copy(out, places[piece], data, bounds[piece], size)
        places[piece] += size


@kernel
def write_frames(data: Bytes, bounds: Ints, out: MutableBytes) -> None:
    """Write each piece as its length, the length's checksum, the piece and its checksum."""
    at = 0
    for piece in range(len(bounds) - 1):
        start, end = bounds[piece], bounds[piece + 1]
        store64(out, at, end - start)
        store32(out, at + 8, masked_crc(out, at, at + 8))
        copy(out, at + 12, data, start, end - start)
        at += 12 + end - start
        store32(out, at, masked_crc(data, start, end))
        at += 4
