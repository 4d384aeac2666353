"""Undoes a PNG's row filters."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import copy, load8, store8
from recordfeed_engine.core.native.jit import Bytes, MutableBytes, inline, kernel

_NONE, _LEFT, _UP, _AVERAGE, _PAETH = range(5)


@inline
def _paeth(left: int, up: int, corner: int) -> int:
    from_left, from_up = abs(up - corner), abs(left - corner)
    from_corner = abs(left + up - 2 * corner)
    nearer = up if from_up <= from_corner else corner
    return left if from_left <= min(from_up, from_corner) else nearer


@kernel
def unfilter(rows: Bytes, stride: int, step: int, out: MutableBytes) -> bool:
    """Each of `rows` is its filter's number and `stride` bytes, `step` for each pixel.

    `out` starts with a row of zeros, which lies above the image.
    """
    for row in range(len(out) // stride - 1):
        at, to = row * (stride + 1) + 1, (row + 1) * stride
        kind = load8(rows, at - 1)
        if kind == _NONE:
            copy(out, to, rows, at, stride)
        elif kind == _UP:
            for byte in range(stride):
                store8(out, to + byte, load8(rows, at + byte) + load8(out, to - stride + byte))
        elif kind > _PAETH:
            return False
        else:
            for byte in range(stride):
                up = load8(out, to - stride + byte)
                guess = load8(out, to + byte - step) if byte >= step else 0
                if kind == _AVERAGE:
                    guess = (guess + up) >> 1
                elif kind == _PAETH:
                    corner = load8(out, to - stride + byte - step) if byte >= step else 0
                    guess = _paeth(guess, up, corner)
                store8(out, to + byte, load8(rows, at + byte) + guess)
    return True
