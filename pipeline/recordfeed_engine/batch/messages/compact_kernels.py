"""Makes tensors smaller for the wire. `compact.py` describes the result."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    load32,
    load64,
    store8,
    store16,
    store32,
    wrapping_add,
)
from recordfeed_engine.core.native.jit import (
    Bytes,
    MutableBytes,
    brief_kernel,
    inline,
    kernel,
)

# The types that integers may travel in, narrowest first, each with what is added to a value on
# arrival. The one with an offset holds token ids beside the label -100 or the padding -1.
NARROW_TYPES = (
    (np.uint8, 0),
    (np.int8, 0),
    (np.uint16, 0),
    (np.int16, 0),
    (np.uint16, -128),
    (np.uint32, 0),
    (np.int32, 0),
)
_SIZES, _OFFSETS, _LOWEST, _HIGHEST = np.array(
    [
        (np.dtype(kind).itemsize, offset, np.iinfo(kind).min + offset, np.iinfo(kind).max + offset)
        for kind, offset in NARROW_TYPES
    ]
).T.copy()
_SAMPLED_VALUES = 128


@inline
def _value(data: Bytes, index: int, item: int) -> int:
    if item == 8:
        return load64(data, 8 * index)
    return (load32(data, 4 * index) ^ 1 << 31) - (1 << 31)


@inline
def _narrowest_type(data: Bytes, item: int, stride: int) -> int:
    low = high = 0
    for index in range(0, len(data) // item, stride):
        value = _value(data, index, item)
        low, high = min(low, value), max(high, value)
    for choice in range(len(_SIZES)):
        if _SIZES[choice] < item and _LOWEST[choice] <= low and high <= _HIGHEST[choice]:
            return choice
    return -1


@inline
def _store_as(choice: int, data: Bytes, item: int, out: MutableBytes) -> bool:
    """Whether all values fit. Inlined with a constant `item`, each loop runs on vectors."""
    count, size, offset = len(data) // item, _SIZES[choice], _OFFSETS[choice]
    shift, bits_used = -_LOWEST[choice], 0  # shifted, the type's values begin at 0
    if size == 1:
        for index in range(count):
            value = _value(data, index, item)
            bits_used |= wrapping_add(value, shift)
            store8(out, index, value)
    elif size == 2:
        for index in range(count):
            value = _value(data, index, item)
            bits_used |= wrapping_add(value, shift)
            store16(out, 2 * index, wrapping_add(value, -offset))
    else:
        for index in range(count):
            value = _value(data, index, item)
            bits_used |= wrapping_add(value, shift)
            store32(out, 4 * index, value)
    return bool(bits_used >> 8 * size == 0)


@kernel
def narrow(data: Bytes, item: int, out: MutableBytes) -> int:
    """Write signed integers of `item` bytes, 4 or 8, in the narrowest type that holds them all.

    Returns that type's place in NARROW_TYPES, or -1 if none is narrower. `out` is half of `data`.
    The type is first guessed from a sample, so the values are nearly always read only once.
    """
    for stride in (len(data) // item // _SAMPLED_VALUES | 1, 1):
        choice = _narrowest_type(data, item, stride)
        if choice < 0:
            break
        if _store_as(choice, data, 8, out) if item == 8 else _store_as(choice, data, 4, out):
            return choice
    return -1


@brief_kernel
def narrow_briefly(data: Bytes, item: int, out: MutableBytes) -> int:
    """The same, for a tensor that is too small to be worth giving up the GIL."""
    return narrow(data, item, out)
