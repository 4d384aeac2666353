"""Writes protobuf's fields and TFRecord's frames, for many values in one call.

Piece i of `data` is `data[bounds[i] : bounds[i + 1]]`. The caller makes `out` large enough.
"""

from __future__ import annotations

from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.intrinsics import (
    bit_length,
    copy,
    shift_right,
    store8,
    store32,
    store64,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel

# Every message in an Example keeps its contents in the length-delimited fields 1 and 2.
FIRST, SECOND = 0x0A, 0x12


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


@inline
def _field_size(size: int) -> int:
    """With its one byte of tag, and its length."""
    return 1 + (bit_length(size | 1) + 6) // 7 + size


@inline
def _start_field(out: MutableBytes, at: int, tag: int, size: int) -> int:
    store8(out, at, tag)
    return _put_varint(out, at + 1, size)


@inline
def _nested_sizes(size: int, key_size: int, kind: int) -> tuple[int, int, int]:
    """Return the sizes of the list, the Feature and the map entry around `size` bytes of values.

    Numbers are packed into one field of the list. Strings are each a field already.
    """
    values = _field_size(size) if size and kind != FIRST else size
    feature = _field_size(values) if kind else 0
    return values, feature, _field_size(key_size) + _field_size(feature)


@kernel
def add_entry_sizes(bounds: Ints, present: Bytes, key: Bytes, kind: int, sizes: Ints) -> None:
    """Add to each row's size what `write_entries` will write for it."""
    for row in range(len(present)):
        if present[row]:
            _, _, entry = _nested_sizes(bounds[row + 1] - bounds[row], len(key), kind)
            sizes[row] += _field_size(entry)


@kernel
def write_entries(
    data: Bytes,
    bounds: Ints,
    present: Bytes,
    key: Bytes,
    kind: int,
    out: MutableBytes,
    places: Ints,
) -> None:
    """Write each row's entry in the map of features at its place, and move that place past it.

    Piece i is row i's values. `kind` is the tag of their list in a Feature, or 0 if it has none.
    """
    for row in range(len(present)):
        if present[row]:
            size = bounds[row + 1] - bounds[row]
            values, feature, entry = _nested_sizes(size, len(key), kind)
            at = _start_field(out, places[row], FIRST, entry)
            at = _start_field(out, at, FIRST, len(key))
            copy(out, at, key, 0, len(key))
            at = _start_field(out, at + len(key), SECOND, feature)
            if kind:
                at = _start_field(out, at, kind, values)
            if values > size:
                at = _start_field(out, at, FIRST, size)
            copy(out, at, data, bounds[row], size)
            places[row] = at + size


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
