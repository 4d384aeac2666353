"""Makes tensors smaller for the wire. `compact.py` describes the result."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.core.native.jit import Bytes, MutableBytes, brief_kernel, inline, kernel
from recordfeed_engine.core.tensors.kernels import signed_at, store_narrow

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
def _narrowest_type(data: Bytes, item: int, stride: int) -> int:
    low = high = 0
    for index in range(0, len(data) // item, stride):
        value = signed_at(data, index, item)
        low, high = min(low, value), max(high, value)
    for choice in range(len(_SIZES)):
        if _SIZES[choice] < item and _LOWEST[choice] <= low and high <= _HIGHEST[choice]:
            return choice
    return -1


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
        size, lowest, offset = _SIZES[choice], _LOWEST[choice], _OFFSETS[choice]
        if item == 8:  # with `item` as a constant, each call compiles to loops of its own
            fits = store_narrow(data, 8, size, lowest, offset, out)
        else:
            fits = store_narrow(data, 4, size, lowest, offset, out)
        if fits:
            return choice
    return -1


@brief_kernel
def narrow_briefly(data: Bytes, item: int, out: MutableBytes) -> int:
    """The same, for a tensor that is too small to be worth giving up the GIL."""
    return narrow(data, item, out)
