"""Fills tensors: with many strings at once, with narrower integers, or with repeated values."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import (
    clear,
    copy,
    load8,
    load32,
    load64,
    shift_right,
    store8,
    store16,
    store32,
    wrapping_add,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel


@kernel
def gather(data: Bytes, spare: Bytes, starts: Ints, sizes: Ints, out: MutableBytes) -> None:
    """Lay the given pieces end to end. A negative start means `spare[~start]`."""
    to = 0
    for piece in range(len(starts)):
        start, size = starts[piece], sizes[piece]
        if start >= 0:
            copy(out, to, data, start, size)
        else:
            copy(out, to, spare, ~start, size)
        to += size


@inline
def signed_at(data: Bytes, index: int, item: int) -> int:
    """`item` is 4 or 8 bytes."""
    if item == 8:
        return load64(data, 8 * index)
    return (load32(data, 4 * index) ^ 1 << 31) - (1 << 31)


@inline
def store_narrow(
    data: Bytes, item: int, size: int, lowest: int, offset: int, out: MutableBytes
) -> bool:
    """Take `offset` from each signed integer of `item` bytes, and keep `size` bytes: 1, 2 or 4.

    Returns whether all of them lie in the range of that size which begins at `lowest`. Inlined with
    a constant `item`, each loop runs on vectors.
    """
    count, bits_used = len(data) // item, 0
    if size == 1:
        for index in range(count):
            value = signed_at(data, index, item)
            bits_used |= wrapping_add(value, -lowest)
            store8(out, index, wrapping_add(value, -offset))
    elif size == 2:
        for index in range(count):
            value = signed_at(data, index, item)
            bits_used |= wrapping_add(value, -lowest)
            store16(out, 2 * index, wrapping_add(value, -offset))
    else:
        for index in range(count):
            value = signed_at(data, index, item)
            bits_used |= wrapping_add(value, -lowest)
            store32(out, 4 * index, wrapping_add(value, -offset))
    return shift_right(bits_used, 8 * size) == 0


@inline
def _is_zero(filler: Bytes) -> bool:
    bits = 0
    for at in range(len(filler)):
        bits |= load8(filler, at)
    return bits == 0


@inline
def fill(out: MutableBytes, to: int, end: int, filler: Bytes) -> None:
    """Repeat `filler` from `to` to `end`, doubling what is already there."""
    if to < end and len(filler) <= 64 and _is_zero(filler):
        clear(out, to, end - to)
    elif to < end:
        copy(out, to, filler, 0, len(filler))
        done = len(filler)
        while to + done < end:
            size = min(done, end - to - done)
            copy(out, to + done, out, to, size)
            done += size


@kernel
def repeat_values(values: Bytes, item: int, lengths: Ints, out: MutableBytes) -> None:
    """Repeat each value, of `item` bytes, as many times as its segment is long."""
    to = 0
    for segment in range(len(lengths)):
        end = to + lengths[segment] * item
        fill(out, to, end, values[segment * item : segment * item + item])
        to = end


@kernel
def count_positions(is_counted: Bytes, lengths: Ints, out: MutableBytes) -> None:
    """Write 0, 1, 2 and so on as int32 for each segment that is counted, and zeros for the rest."""
    to = 0
    for segment in range(len(lengths)):
        step = load8(is_counted, segment)
        for position in range(lengths[segment]):
            store32(out, 4 * (to + position), position * step)
        to += lengths[segment]
