"""Moves many strings at once."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import copy
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, kernel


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
