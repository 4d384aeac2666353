"""FarmHash's Fingerprint64, which TensorFlow's fast hash buckets use, for use inside kernels.

A fingerprint is returned as the int64 with the same bits. Within this file words are uint64, so
that sums and products wrap.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from recordfeed_engine.core.native.intrinsics import cast_int, load8, load32, load64, store8
from recordfeed_engine.core.native.jit import Bytes, MutableBytes, inline, outline

DECIMAL_BYTES = 20  # the longest decimal text of an int64, with its sign

_unsigned = cast(Callable[[Any], int], numba.uint64)
_K0, _K1, _K2 = (
    cast(int, np.uint64(prime))
    for prime in (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F)
)


@inline
def _word(data: Bytes, at: int) -> int:
    return _unsigned(load64(data, at))


@inline
def _rotate(word: int, bits: int) -> int:
    return word >> _unsigned(bits) | word << _unsigned(64 - bits)


@inline
def _fold(word: int) -> int:
    return word ^ word >> _unsigned(47)


@inline
def _join(first: int, second: int, factor: int) -> int:
    return _fold((second ^ _fold((first ^ second) * factor)) * factor) * factor


@inline
def _up_to_16(data: Bytes, at: int, size: int) -> int:
    factor, end = _K2 + _unsigned(2 * size), at + size
    if size >= 8:
        head, tail = _word(data, at) + _K2, _word(data, end - 8)
        return _join(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    if size >= 4:
        head, tail = _unsigned(size + (load32(data, at) << 3)), _unsigned(load32(data, end - 4))
        return _join(head, tail, factor)
    if size:
        head = _unsigned(load8(data, at) + (load8(data, at + (size >> 1)) << 8))
        tail = _unsigned(size + (load8(data, end - 1) << 2))
        return _fold(head * _K2 ^ tail * _K0) * _K2
    return _K2


@inline
def _stir(a: int, b: int, c: int, d: int, salt: int) -> tuple[int, int]:
    """Four words down to the two that `_join` takes."""
    return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + salt, 18) + c


@inline
def _up_to_64(data: Bytes, at: int, size: int) -> int:
    factor, end = _K2 + _unsigned(2 * size), at + size
    head = _word(data, at) * (_K1 if size <= 32 else _K2)
    last, before_last = _word(data, end - 8) * factor, _word(data, end - 16) * _K2
    first, second = _stir(head, _word(data, at + 8), last, before_last, _K2)
    outer = _join(first, second, factor)
    if size <= 32:
        return outer
    first, second = _stir(
        _word(data, at + 16) * factor,
        _word(data, at + 24),
        (first + _word(data, end - 32)) * factor,
        (outer + _word(data, end - 24)) * factor,
        head,
    )
    return _join(first, second, factor)


@inline
def _absorb_32(data: Bytes, at: int, a: int, b: int) -> tuple[int, int]:
    opened, last = a + _word(data, at), _word(data, at + 24)
    total = opened + _word(data, at + 8) + _word(data, at + 16)
    return total + last, _rotate(b + opened + last, 21) + _rotate(total, 44) + opened


@inline
def _over_64(data: Bytes, at: int, size: int) -> int:
    """Blocks of 64 bytes. The last ends where the text does, and has its own factor and weight."""
    seed, salt, blocks = _unsigned(81), _unsigned(113), (size + 63) >> 6
    x, y = seed * _K2 + _word(data, at), seed * _K1 + salt
    z = _fold(y * _K2 + salt) * _K2
    v0 = v1 = w0 = w1 = _unsigned(0)
    factor, weight = _K1, _unsigned(1)
    for block in range(blocks):
        start = min(at + 64 * block, at + size - 64)
        if block == blocks - 1:
            factor, weight = _K1 + (z & _unsigned(0xFF)) * _unsigned(2), _unsigned(9)
            w0 += _unsigned((size - 1) & 63)
            v0 += w0
            w0 += v0
        x = _rotate(x + y + v0 + _word(data, start + 8), 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + _word(data, start + 48), 42) * factor
        y += v0 * weight + _word(data, start + 40)
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _absorb_32(data, start, v1 * factor, x + w0)
        w0, w1 = _absorb_32(data, start + 32, z + w1, y + _word(data, start + 16))
        x, z = z, x
    return _join(_join(v0, w0, factor) + _fold(y) * _K0 + z, _join(v1, w1, factor) + x, factor)


@outline
def fingerprint(data: Bytes, at: int, size: int) -> int:
    """Of `size` bytes from `at`. It reads nothing outside them."""
    if size <= 16:
        return cast_int(_up_to_16(data, at, size))
    return cast_int(_up_to_64(data, at, size) if size <= 64 else _over_64(data, at, size))


@outline
def fingerprint_decimal(value: int, scratch: MutableBytes) -> int:
    """Of an int64's decimal text, which is spelled out in the DECIMAL_BYTES of `scratch`."""
    rest = _unsigned(~value) + _unsigned(1) if value < 0 else _unsigned(value)
    at, ten = DECIMAL_BYTES, _unsigned(10)
    while rest or at == DECIMAL_BYTES:
        at -= 1
        store8(scratch, at, ord("0") + cast_int(rest % ten))
        rest //= ten
    if value < 0:
        at -= 1
        store8(scratch, at, ord("-"))
    return fingerprint(scratch, at, DECIMAL_BYTES - at)


@inline
def bucket_of(hashed: int, buckets: int) -> int:
    """A fingerprint, read as unsigned, modulo a positive number."""
    return cast_int(_unsigned(hashed) % _unsigned(buckets))
