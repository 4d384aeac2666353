"""Machine operations that Numba has no spelling for. Words are little-endian int64.

Memory access goes through `load*`, `store*` and `copy`, which check their bounds when
NUMBA_BOUNDSCHECK=1. Numba's own check cannot see inside an intrinsic.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recordfeed_engine.core.native.jit import BOUNDS_CHECKED, Bytes, MutableBytes, inline

_WORD, _HALF, _BYTES = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


def _operation(result: Any, emit: Callable[..., Any], arity: int) -> Any:
    """An intrinsic from `emit(builder, *arguments)`. An array arrives as its data pointer."""

    def typed(_: Any, operands: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in zip(
                    operands, cgutils.unpack_tuple(builder, packed[0], arity), strict=True
                )
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return result(operands), generate

    return intrinsic(typed)


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer(builder: Any, base: Any, at: Any, size: int) -> Any:
    return builder.bitcast(builder.gep(base, [at]), ir.IntType(8 * size).as_pointer())


@inline
def _check(data: Bytes, at: int, size: int) -> None:
    if BOUNDS_CHECKED and (at < 0 or size < 0 or at + size > len(data)):
        raise IndexError("a kernel reached outside its array")


def _loader(size: int) -> Callable[[Bytes, int], int]:
    def emit(builder: Any, base: Any, at: Any) -> Any:
        return builder.zext(builder.load(_pointer(builder, base, at, size), align=1), _WORD)

    operation = _operation(types.int64, emit, 2)

    def load(data: Bytes, at: int) -> int:
        _check(data, at, size)
        return cast_int(operation((data, at)))

    return inline(load)


def _storer(size: int) -> Callable[[MutableBytes, int, int], None]:
    def emit(builder: Any, base: Any, at: Any, value: Any) -> None:
        narrow = builder.trunc(value, ir.IntType(8 * size))
        builder.store(narrow, _pointer(builder, base, at, size), align=1)

    operation = _operation(types.void, emit, 3)

    def store(data: MutableBytes, at: int, value: int) -> None:
        _check(data, at, size)
        operation((data, at, value))

    return inline(store)


# Says "this is an int" to Numba and to the type checker alike.
cast_int = cast(Callable[[Any], int], numba.int64)

load8, load16, load32, load64 = _loader(1), _loader(2), _loader(4), _loader(8)
store8, store16, store32, store64 = _storer(1), _storer(2), _storer(4), _storer(8)

_copy = _operation(
    types.void,
    lambda builder, target, to, source, start, size: cgutils.raw_memcpy(
        builder, builder.gep(target, [to]), builder.gep(source, [start]), size, 1
    ),
    5,
)


_clear = _operation(
    types.void,
    lambda builder, target, to, size: cgutils.memset(builder, builder.gep(target, [to]), size, 0),
    3,
)


def _high_bits_reader(size: int) -> Callable[[Bytes, int], int]:
    def emit(builder: Any, base: Any, at: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), size)
        lanes = builder.load(builder.bitcast(builder.gep(base, [at]), vector.as_pointer()), align=1)
        signs = builder.icmp_signed("<", lanes, ir.Constant(vector, None))
        return builder.zext(builder.bitcast(signs, ir.IntType(size)), _WORD)

    operation = _operation(types.int64, emit, 2)

    def high_bits(data: Bytes, at: int) -> int:
        _check(data, at, size)
        return cast_int(operation((data, at)))

    return inline(high_bits)


# The top bit of each of so many bytes.
high_bits_of_16, high_bits_of_64 = _high_bits_reader(16), _high_bits_reader(64)


def _prefetcher(locality: int) -> Callable[[Any, int, int], None]:
    def emit(builder: Any, base: Any, at: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, *[_HALF] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.gep(builder.bitcast(base, _BYTES), [at])
        builder.call(function, [address, _HALF(0), _HALF(locality), _HALF(1)])

    operation = _operation(types.void, emit, 2)

    def prefetch(array: Any, at: int, size: int) -> None:
        for line in range(at, at + size, 64):
            operation((array, line))

    return inline(prefetch)


# These ask the CPU to load some bytes soon, into its first cache or its second. It can wait for
# more of the latter at once. Being only hints, they are safe at any address.
prefetch, prefetch_far = _prefetcher(3), _prefetcher(2)

_shift_right = _operation(types.int64, lambda builder, word, bits: builder.lshr(word, bits), 2)
_add = _operation(types.int64, lambda builder, left, right: builder.add(left, right), 2)
_multiply = _operation(types.int64, lambda builder, left, right: builder.mul(left, right), 2)
_count_ones = _operation(types.int64, lambda builder, word: builder.ctpop(word), 1)
_trailing_zeros = _operation(
    types.int64, lambda builder, word: builder.cttz(word, cgutils.false_bit), 1
)
_leading_zeros = _operation(
    types.int64, lambda builder, word: builder.ctlz(word, cgutils.false_bit), 1
)
_crc32c_word = _operation(
    types.int64,
    lambda builder, crc, word: _call(builder, "llvm.x86.sse42.crc32.64.64", crc, word),
    2,
)
_extract_bits = _operation(
    types.int64, lambda builder, word, mask: _call(builder, "llvm.x86.bmi.pext.64", word, mask), 2
)


@inline
def copy(target: MutableBytes, to: int, source: Bytes, start: int, size: int) -> None:
    _check(target, to, size)
    _check(source, start, size)
    _copy((target, to, source, start, size))


@inline
def clear(target: MutableBytes, to: int, size: int) -> None:
    _check(target, to, size)
    _clear((target, to, size))


def _byte_array(context: Any, builder: Any, kind: Any, data: Any, size: Any) -> Any:
    array = context.make_array(kind)(context, builder)
    layout = {"shape": [size], "strides": [_WORD(1)], "itemsize": _WORD(1)}
    context.populate_array(array, data=data, meminfo=None, **layout)
    return array._getvalue()


def _bytes_at(_: Any, address: Any, size: Any) -> Any:
    kind = types.Array(types.uint8, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.inttoptr(arguments[0], _BYTES)
        return _byte_array(context, builder, kind, data, arguments[1])

    return kind(types.int64, types.int64), generate


def _scratch_bytes(_: Any) -> Any:
    kind = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.bitcast(cgutils.alloca_once(builder, _WORD, SCRATCH_BYTES // 8), _BYTES)
        return _byte_array(context, builder, kind, data, _WORD(SCRATCH_BYTES))

    return kind(), generate


bytes_at: Callable[[int, int], Bytes] = intrinsic(_bytes_at)
"""Views memory, by address and size, that a Python object keeps alive while the kernel runs."""

SCRATCH_BYTES = 256
scratch_bytes: Callable[[], MutableBytes] = intrinsic(_scratch_bytes)
"""Room on the stack, which lasts until the calling function returns."""


@inline
def shift_right(word: int, bits: int) -> int:
    """Shift zeros in, where `>>` would copy the sign."""
    return cast_int(_shift_right((word, bits)))


@inline
def wrapping_add(left: int, right: int) -> int:
    return cast_int(_add((left, right)))


@inline
def wrapping_multiply(left: int, right: int) -> int:
    return cast_int(_multiply((left, right)))


@inline
def count_ones(word: int) -> int:
    return cast_int(_count_ones((word,)))


@inline
def trailing_zeros(word: int) -> int:
    return cast_int(_trailing_zeros((word,)))


@inline
def bit_length(word: int) -> int:
    return 64 - cast_int(_leading_zeros((word,)))


@inline
def crc32c_instruction(crc: int, word: int) -> int:
    """Needs SSE 4.2: compiling this for any other CPU aborts the process."""
    return cast_int(_crc32c_word((crc, word)))


@inline
def extract_bits_instruction(word: int, mask: int) -> int:
    """Joins the bits that the mask chooses. Needs BMI 2, or compiling aborts the process."""
    return cast_int(_extract_bits((word, mask)))


def signed(word: int) -> int:
    """A 64-bit constant as the int64 with the same bits."""
    return word - (1 << 64) if word >> 63 else word
