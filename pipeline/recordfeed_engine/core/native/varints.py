"""Decodes protobuf's varints 64 bytes at a time, on CPUs that have AVX2."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from recordfeed_engine.core.native.intrinsics import _check, _operation, cast_int, count_ones
from recordfeed_engine.core.native.jit import TARGET, Bytes, MutableBytes, inline
from recordfeed_engine.core.native.vectors import _all, _load, _pick, _store, _vector

HAS_AVX2 = "+avx2" in TARGET[2].split(",")
BLOCK = 64  # bytes
SPARE = 8  # bytes that are read beyond a block, and also values that are written beyond its last
UNFINISHED = 1 << 31  # marks a varint of more than four bytes

_BYTES, _SHORTS, _LANES = _vector(32, 8), _vector(16, 16), _vector(8, 32)


def _shuffle_for(starts: int) -> list[int]:
    """Puts four bytes from each of these starts in a lane, and zeros in the remaining lanes."""
    places = [start + byte for start in range(8) if starts >> start & 1 for byte in range(4)]
    return places + [0x80] * (32 - len(places))


_SHUFFLES = np.array([_shuffle_for(starts) for starts in range(256)], np.uint8).ravel()


def _avx2(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}")
    return builder.call(function, arguments)


def _decoder(item: int) -> Any:
    def emit(
        builder: Any, out: Any, to: Any, data: Any, at: Any, starts: Any, shuffles: Any
    ) -> Any:
        word = at.type
        union, place = (cgutils.alloca_once_value(builder, each) for each in (_all(_LANES, 0), to))
        with cgutils.for_range(builder, word(BLOCK // 8)) as loop:
            skipped, to = builder.mul(loop.index, word(8)), builder.load(place)
            own = builder.and_(builder.lshr(starts, skipped), word(0xFF))
            shuffle = _load(builder, shuffles, builder.mul(own, word(32)), _BYTES)
            stored = _load(builder, data, builder.add(at, skipped), _vector(16, 8))
            stored = _pick(builder, stored, stored, [*range(16)] * 2)
            lanes = builder.bitcast(_avx2(builder, "pshuf.b", _BYTES, stored, shuffle), _LANES)
            # Clear the bytes that follow each lane's varint.
            stops = builder.and_(builder.not_(lanes), _all(_LANES, 0x80808080))
            lanes = builder.and_(lanes, builder.xor(stops, builder.sub(stops, _all(_LANES, 1))))
            builder.store(builder.or_(builder.load(union), lanes), union)
            # Join the groups of seven bits, first in pairs and then all four.
            groups = builder.and_(builder.bitcast(lanes, _BYTES), _all(_BYTES, 0x7F))
            weights = ir.Constant(_BYTES, [1, 1 << 7] * 16)
            pairs = _avx2(builder, "pmadd.ub.sw", _SHORTS, weights, groups)
            weights = ir.Constant(_SHORTS, [1, 1 << 14] * 8)
            values = _avx2(builder, "pmadd.wd", _LANES, pairs, weights)
            resize = builder.zext if item > 4 else builder.trunc
            _store(builder, out, to, resize(values, _vector(8, 8 * item)))
            builder.store(builder.add(to, builder.mul(builder.ctpop(own), word(item))), place)
        seen = builder.load(union)
        for span in (4, 2, 1):
            seen = builder.or_(seen, _pick(builder, seen, seen, [n ^ span for n in range(8)]))
        return builder.zext(builder.extract_element(seen, word(0)), word)

    return _operation(types.int64, emit, 6)


_to_16_bits, _to_32_bits, _to_64_bits = map(_decoder, (2, 4, 8))


@inline
def decode_block(out: MutableBytes, to: int, item: int, data: Bytes, at: int, starts: int) -> int:
    """Write the varints that start at the bytes which `starts` marks, in `item` bytes each.

    Returns the union of the bits of their stored forms. If that has UNFINISHED, some were too
    long, and their values are wrong. Compiling this for a CPU without AVX2 aborts the process.
    """
    _check(data, at, BLOCK + SPARE)
    _check(out, to, item * (count_ones(starts) + SPARE))
    operands = out, to, data, at, starts, _SHUFFLES
    if item == 2:
        return cast_int(_to_16_bits(operands))
    return cast_int(_to_32_bits(operands) if item == 4 else _to_64_bits(operands))
