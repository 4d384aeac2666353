"""Small operations that only the image kernels need."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba import types

from recordfeed_engine.core.native.intrinsics import (
    _operation,
    _storer,
    cast_int,
    load64,
    signed,
    wrapping_add,
)
from recordfeed_engine.core.native.jit import Bytes, Function, Ints, inline

_LOW_BITS, _TOP_BITS = 0x7F7F7F7F7F7F7F7F, signed(0x8080808080808080)
_swap_bytes = _operation(types.int64, lambda builder, word: builder.bswap(word), 1)
_increment = _operation(
    types.int64, lambda builder, base, step: builder.atomic_rmw("add", base, step, "monotonic"), 2
)

store16 = _storer(2)


@inline
def load64_big_endian(data: Bytes, at: int) -> int:
    return cast_int(_swap_bytes((load64(data, at),)))


@inline
def zero_bytes(word: int) -> int:
    """Return a word that has the top bit set in each byte where this one holds 0."""
    return ~(wrapping_add(word & _LOW_BITS, _LOW_BITS) | word) & _TOP_BITS


@inline
def take_number(counter: Ints) -> int:
    """Return `counter[0]` and add 1 to it, atomically: no two threads get the same number."""
    return cast_int(_increment((counter, 1)))


def in_python(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return an `inline` function uncompiled, so that Python can share a kernel's arithmetic."""
    return cast(Callable[..., Any], cast(Any, function).py_func)


def returns_view(function: Function) -> Function:
    """Like `inline`, for a function that returns an array, which a compiled one cannot."""
    return cast(Function, numba.njit(inline="always")(function))
