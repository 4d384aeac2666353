"""Random choices, as docs/order.md defines them. Saved cursors depend on every detail here."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    cast_int,
    shift_right,
    signed,
    wrapping_add,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Ints, inline, kernel

_GOLDEN = signed(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = signed(0xBF58476D1CE4E5B9), signed(0x94D049BB133111EB)


@inline
def split_mix(key: int, counter: int) -> int:
    """SplitMix64's output number `counter` from the state `key`."""
    word = wrapping_add(key, wrapping_multiply(counter + 1, _GOLDEN))
    word = wrapping_multiply(word ^ shift_right(word, 30), _MIX_1)
    word = wrapping_multiply(word ^ shift_right(word, 27), _MIX_2)
    return word ^ shift_right(word, 31)


@inline
def draw(key: int, counter: int, below: int) -> int:
    return cast_int(np.uint64(split_mix(key, counter)) % np.uint64(below))


@kernel
def permute(items: Ints, key: int) -> None:
    for first in range(len(items) - 1):
        other = first + draw(key, first, len(items) - first)
        items[first], items[other] = items[other], items[first]
