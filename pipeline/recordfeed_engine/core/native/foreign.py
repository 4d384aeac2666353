"""Lets a kernel call a C function whose address it is given, so that its code can be cached."""

from typing import Any

from llvmlite import ir
from numba import types

from recordfeed_engine.core.native.intrinsics import _operation, cast_int
from recordfeed_engine.core.native.jit import inline

_WORD = ir.IntType(64)


def _emit_call(builder: Any, address: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


_call = _operation(types.int64, _emit_call, 5)
_address = _operation(types.int64, lambda builder, base: builder.ptrtoint(base, _WORD), 1)


@inline
def call(function: int, first: int, second: int, third: int, fourth: int) -> int:
    """The function takes four words and returns one."""
    return cast_int(_call((function, first, second, third, fourth)))


@inline
def address_of(array: Any) -> int:
    return cast_int(_address((array,)))
