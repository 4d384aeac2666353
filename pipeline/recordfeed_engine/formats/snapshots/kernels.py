"""Finds the tensors in stored elements, in the one form in which TensorFlow writes them."""

from __future__ import annotations

from recordfeed_engine.batch.parsing.protobuf_kernels import BAD, FIELD_1, FIELD_2, field
from recordfeed_engine.core.native.intrinsics import load8, load64
from recordfeed_engine.core.native.jit import Bytes, Ints, Table, inline, kernel
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER

LENGTH = 8  # a version 1 record is its length and its payload
# What each component must be. ITEM_SIZE is 0 for strings and variants, and RANK -1 for any.
# COLUMN is where its rank goes in `dims`, followed by its sizes.
DTYPE, ITEM_SIZE, RANK, COLUMN = range(4)
SOUND, MALFORMED, WRONG_DTYPE, WRONG_SHAPE, FAULTS = range(5)
MOST_AXES = 32

_NUMBER_1, _FIELD_4 = 0x08, 0x22
_MOST_ITEMS = 1 << 31


@kernel
def scan_lengths(data: Bytes, at: int, longest: int, bounds: Ints) -> int:
    """Write where each whole version 1 record starts, then where the last ends; count them."""
    count = 0
    bounds[0] = at
    while count + 1 < len(bounds) and at + LENGTH <= len(data):
        length = load64(data, at)
        if length <= 0 or length > min(longest, len(data) - at - LENGTH):
            break
        at += LENGTH + length
        count += 1
        bounds[count] = at
    return count


@inline
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """A value of up to five bytes, or BAD, and where it ends."""
    value = 0
    for size in range(min(5, end - at)):
        byte = load8(data, at + size)
        value |= (byte & 0x7F) << 7 * size
        if byte < 0x80:
            return value, at + size + 1
    return BAD, end


@inline
def _read_shape(data: Bytes, at: int, end: int, room: int, sizes: Ints, first: int) -> int:
    """Returns the rank, or BAD. Only `room` sizes are written."""
    rank = 0
    while at < end:
        start, at = field(data, at, end, FIELD_2)
        if at == BAD:
            return BAD
        size = 0
        if start < at:
            size, stop = _varint(data, start + 1, at)
            if load8(data, start) != _NUMBER_1 or size == BAD or stop != at:
                return BAD
        if rank < room:
            sizes[first + rank] = size
        rank += 1
    return rank


@inline
def _skip_lengths(data: Bytes, at: int, end: int, count: int) -> int:
    """Where the bytes of `count` strings start, or BAD unless they end at `end`."""
    total = 0
    for _ in range(count):
        size, at = _varint(data, at, end)
        total += size
        if size == BAD or total > end - at:
            return BAD
    return at if total == end - at else BAD


@kernel
def locate(
    data: Bytes,
    bounds: Ints,
    framed: bool,
    wanted: Table,
    pattern: Ints,
    dims: Ints,
    heads: Table,
    starts: Table,
    sizes: Table,
    counts: Table,
    faults: Ints,
) -> int:
    """For each component and element: where its content and its values start, their bytes and
    their number. `dims` gets one row like `pattern` for each element.

    A fault is `component * FAULTS + reason`. Returns how many rows the empty tensors declare.
    """
    hollow = 0
    for element in range(len(bounds) - 1):
        following, last = bounds[element] + (0 if framed else LENGTH), bounds[element + 1]
        for component in range(len(wanted)):
            faults[element] = component * FAULTS + MALFORMED
            if framed:  # the reader has checked these lengths
                at = following + HEADER
                end = at + load64(data, following)
                following = end + FOOTER
            else:
                at, end = field(data, following, last, FIELD_1)
                following = end
            if end - at < 4 or load8(data, at) != _NUMBER_1:
                break
            if load8(data, at + 1) != wanted[component, DTYPE]:
                faults[element] = component * FAULTS + WRONG_DTYPE
                break
            at, stop = field(data, at + 2, end, FIELD_2)
            column, rank = wanted[component, COLUMN], wanted[component, RANK]
            row, room = element * len(pattern), MOST_AXES if rank < 0 else rank
            found = _read_shape(data, at, stop, room, dims, row + column + 1)
            if stop == BAD or found == BAD:
                break
            dims[row + column] = found
            fits, count, declared = rank <= found <= room, 1, 1
            for axis in range(column + 1, column + 1 + min(found, room)):
                size = min(dims[row + axis], _MOST_ITEMS)
                fits = fits and (pattern[axis] < 0 or pattern[axis] == size)
                count = min(count * size, _MOST_ITEMS)
                declared = min(declared * max(size, 1), _MOST_ITEMS)
            if not fits:
                faults[element] = component * FAULTS + WRONG_SHAPE
                break
            head = start = stop
            if stop < end:
                head, stop = field(data, stop, end, _FIELD_4)
            if stop != end:
                break
            if wanted[component, ITEM_SIZE]:
                start = head if end - head == count * wanted[component, ITEM_SIZE] else BAD
            else:
                start = _skip_lengths(data, head, end, count)
            if start == BAD or (component + 1 == len(wanted) and following != last):
                break
            hollow += 0 if count else declared
            heads[component, element], counts[component, element] = head, count
            starts[component, element], sizes[component, element] = start, end - start
            faults[element] = SOUND
    return hollow


@kernel
def read_lengths(data: Bytes, heads: Ints, counts: Ints, out: Ints) -> None:
    """The sizes of the strings of tensors that `locate` has accepted."""
    to = 0
    for tensor in range(len(heads)):
        at = heads[tensor]
        for _ in range(counts[tensor]):
            out[to], at = _varint(data, at, len(data))
            to += 1
