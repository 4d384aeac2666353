"""Lets a C library call back into a kernel, and lets that kernel find its state again."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recordfeed_engine.core.native.jit import Ints

_WORD = ir.IntType(64)


def address_as_callback(function: Callable[[int, int], int]) -> Callable[[], int]:
    """Return an operation that gives the address of `function` as a C function.

    `function` is an `outline` that takes two words and returns one. Unlike a `numba.cfunc`, its C
    wrapper is compiled into the kernel that asks for the address, and so is cached with it.
    """

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        signature = types.int64(types.int64, types.int64)
        compiled = cast(Any, function).get_compile_result(signature)
        context.add_linking_libs([compiled.library])
        name = builder.module.get_unique_name("callback")
        wrapper = ir.Function(builder.module, ir.FunctionType(_WORD, [_WORD, _WORD]), name)
        wrapper.linkage = "internal"
        body = ir.IRBuilder(wrapper.append_basic_block())
        status, result = context.call_internal_no_propagate(
            body, compiled.fndesc, signature, wrapper.args
        )
        # Only a failed bounds check raises, in tests. C cannot pass that on, so it is a crash.
        with cgutils.if_unlikely(body, status.is_error):
            trap = ir.FunctionType(ir.VoidType(), [])
            body.call(cgutils.get_or_insert_function(builder.module, trap, "llvm.trap"), [])
        body.ret(result)
        return builder.ptrtoint(wrapper, _WORD)

    return cast(Callable[[], int], intrinsic(lambda _: (types.int64(), generate)))


def _ints_at(_: Any, address: Any, count: Any) -> Any:
    kind = types.Array(types.int64, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(arguments[0], _WORD.as_pointer())
        layout = {"shape": [arguments[1]], "strides": [_WORD(8)], "itemsize": _WORD(8)}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()

    return kind(types.int64, types.int64), generate


ints_at: Callable[[int, int], Ints] = intrinsic(_ints_at)
"""Views `count` words at an address, which a Python object keeps alive while the kernel runs."""
