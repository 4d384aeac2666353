"""The permutation of TensorFlow's RandomShuffle."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import shift_right, wrapping_multiply
from recordfeed_engine.core.native.jit import Ints, inline, kernel

_LOW = 0xFFFFFFFF


@inline
def _philox(block: int, seed: int, seed2: int) -> tuple[int, int, int, int]:
    """Philox4x32-10, with the seeds placed as TensorFlow places them."""
    key0, key1 = seed & _LOW, shift_right(seed, 32)
    c0, c1, c2, c3 = block & _LOW, shift_right(block, 32), seed2 & _LOW, shift_right(seed2, 32)
    for _ in range(10):
        p, q = wrapping_multiply(0xD2511F53, c0), wrapping_multiply(0xCD9E8D57, c2)
        c0, c1, c2, c3 = (
            shift_right(q, 32) ^ c1 ^ key0,
            q & _LOW,
            shift_right(p, 32) ^ c3 ^ key1,
            p & _LOW,
        )
        key0, key1 = (key0 + 0x9E3779B9) & _LOW, (key1 + 0xBB67AE85) & _LOW
    return c0, c1, c2, c3


@kernel
def shuffle_like_tensorflow(order: Ints, seed: int, seed2: int) -> None:
    draws = (0, 0, 0, 0)
    for first in range(len(order) - 1):
        if first % 4 == 0:
            draws = _philox(first // 4, seed, seed2)
        other = first + draws[first % 4] % (len(order) - first)
        order[first], order[other] = order[other], order[first]
