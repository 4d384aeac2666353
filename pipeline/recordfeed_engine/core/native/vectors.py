"""Operations on 32 bytes at once, for resizing images. LLVM lowers them for any CPU.

They use whole numbers alone, so every CPU gives the same pixels.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from recordfeed_engine.core.native.intrinsics import _check, _operation
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline

VECTOR = 32  # bytes
TILE = 8  # pixels of four bytes in a vector
# What the weights of a blend add up to, if none is negative and if some may be.
_SIGNED_BITS = 14
WHOLE, SIGNED_WHOLE = 65535, 1 << _SIGNED_BITS


def _vector(count: int, bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


_HALVES, _WIDE, _PIXELS = _vector(16, 16), _vector(16, 32), _vector(TILE, 32)


def _all(kind: Any, value: int) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _load(builder: Any, base: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(base, [at]), kind.as_pointer()), align=1)


def _store(builder: Any, base: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(base, [at]), value.type.as_pointer()), align=1)


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_vector(len(lanes), 32), lanes))


def _emit_blend(
    builder: Any, target: Any, to: Any, source: Any, at: Any, step: Any, weights: Any, taps: Any
) -> None:
    """Even and odd bytes are summed apart, each in the top half of a 16-bit lane."""
    # Half a level rounds to the nearest, and the rest makes up for what each product drops.
    start = builder.trunc(builder.add(taps, taps.type(129)), _HALVES.element)
    start = builder.insert_element(_all(_HALVES, 0), start, ir.IntType(32)(0))
    sums = [
        cgutils.alloca_once_value(builder, _pick(builder, start, start, [0] * 16)) for _ in "eo"
    ]
    with cgutils.for_range(builder, taps) as loop:
        pairs = _load(builder, source, builder.add(at, builder.mul(loop.index, step)), _HALVES)
        weight = _load(builder, weights, loop.index, _vector(1, 16))
        weight = builder.zext(_pick(builder, weight, weight, [0] * 16), _WIDE)
        parts = builder.shl(pairs, _all(_HALVES, 8)), builder.and_(pairs, _all(_HALVES, 0xFF00))
        for total, part in zip(sums, parts, strict=True):
            product = builder.lshr(builder.mul(builder.zext(part, _WIDE), weight), _all(_WIDE, 16))
            builder.store(builder.add(builder.load(total), builder.trunc(product, _HALVES)), total)
    even = builder.lshr(builder.load(sums[0]), _all(_HALVES, 8))
    odd = builder.and_(builder.load(sums[1]), _all(_HALVES, 0xFF00))
    _store(builder, target, to, builder.or_(even, odd))


def _emit_signed_blend(
    builder: Any, target: Any, to: Any, source: Any, at: Any, step: Any, weights: Any, taps: Any
) -> None:
    """Each byte is summed in a 32-bit lane, and the sum is clipped to a byte's range."""
    levels, sums = _vector(VECTOR, 8), _vector(VECTOR, 32)
    total = cgutils.alloca_once_value(builder, _all(sums, SIGNED_WHOLE // 2))
    with cgutils.for_range(builder, taps) as loop:
        row = _load(builder, source, builder.add(at, builder.mul(loop.index, step)), levels)
        weight = _load(builder, weights, loop.index, _vector(1, 16))
        weight = builder.sext(_pick(builder, weight, weight, [0] * VECTOR), sums)
        product = builder.mul(builder.zext(row, sums), weight)
        builder.store(builder.add(builder.load(total), product), total)
    blended = builder.ashr(builder.load(total), _all(sums, _SIGNED_BITS))
    for beyond, limit in (("<", _all(sums, 0)), (">", _all(sums, 255))):
        blended = builder.select(builder.icmp_signed(beyond, blended, limit), limit, blended)
    _store(builder, target, to, builder.trunc(blended, levels))


def _transposer(channels: int) -> Any:
    def emit(
        builder: Any, target: Any, to: Any, to_step: Any, source: Any, at: Any, step: Any
    ) -> None:
        def nth(start: Any, stride: Any, row: int) -> Any:
            return builder.add(start, builder.mul(stride, stride.type(row)))

        rows = [_load(builder, source, nth(at, step, row), _PIXELS) for row in range(TILE)]
        for span in (1, 2, 4):  # swap the off-diagonal squares of each size
            upper = [lane + TILE - span if lane & span else lane for lane in range(TILE)]
            lower = [lane + span for lane in upper]
            rows = [
                _pick(builder, rows[row & ~span], rows[row | span], lower if row & span else upper)
                for row in range(TILE)
            ]
        for row, pixels in enumerate(rows):
            levels = builder.bitcast(pixels, _vector(VECTOR, 8))
            kept = [lane for lane in range(VECTOR) if lane % 4 < channels]
            _store(builder, target, nth(to, to_step, row), _pick(builder, levels, levels, kept))

    operation = _operation(types.void, emit, 6)

    def transpose(
        target: MutableBytes, to: int, to_step: int, source: Bytes, at: int, step: int
    ) -> None:
        _check(source, at, (TILE - 1) * step + VECTOR)
        _check(target, to, (TILE - 1) * to_step + TILE * channels)
        operation((target, to, to_step, source, at, step))

    return inline(transpose)


_blend = _operation(types.void, _emit_blend, 7)
_signed_blend = _operation(types.void, _emit_signed_blend, 7)
# Each turns a tile of 8 by 8 pixels over. The second drops each pixel's fourth byte.
transpose, transpose_to_rgb = _transposer(4), _transposer(3)


@inline
def blend(
    target: MutableBytes, to: int, source: Bytes, at: int, step: int, weights: Ints, signed: bool
) -> None:
    """Write the weighted mean of at most 100 vectors that lie `step` apart."""
    taps = len(weights)
    _check(source, at, (taps - 1) * step + VECTOR)
    _check(target, to, VECTOR)
    if signed:
        _signed_blend((target, to, source, at, step, weights, taps))
    else:
        _blend((target, to, source, at, step, weights, taps))
