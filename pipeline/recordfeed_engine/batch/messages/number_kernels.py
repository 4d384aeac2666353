"""Writes arrays of int64 and of float32 as JSON.

A float is spelled with the fewest digits that read back as the same float32. Those are found by
Raffaello Giulietti's Schubfach method, which needs one multiplication by a power of ten for the
value and one for each end of the interval of numbers that round to it.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    bit_length,
    cast_int,
    load8,
    load32,
    load64,
    store8,
    store64,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel, outline

LONGEST_NUMBER = 20  # in bytes: the least int64
SPARE_BYTES = 8  # after the text, since digits are stored a word at a time

_ZERO, _MINUS, _PLUS, _POINT, _LETTER_E, _COMMA, _OPEN, _CLOSE = b"0-+.e,[]"
_NAN, _INFINITY, _MINUS_INFINITY = (
    np.frombuffer(word, np.uint8) for word in (b'"NaN"', b'"Infinity"', b'"-Infinity"')
)
_LIMITS_BY_DIGITS = np.array([10**digits for digits in range(20)], np.uint64)
_LEAST_POWER, _GREATEST_POWER = -31, 45


def _leading_bits(power: int) -> tuple[int, int, int]:
    """10**power as 64 bits, rounded up, in two halves; and the exponent of its leading bit."""
    exponent = math.floor(power * math.log2(10))
    bits = math.ceil(Fraction(10) ** power * Fraction(2) ** (63 - exponent))
    return bits >> 32, bits & 0xFFFFFFFF, exponent


_POWERS = np.array([_leading_bits(power) for power in range(_LEAST_POWER, _GREATEST_POWER + 1)])


@inline
def _scaled(number: int, power: int) -> int:
    """The whole part of the product with 10**power's leading bits, made odd if it is inexact."""
    row = power - _LEAST_POWER
    product = _POWERS[row, 0] * number + (_POWERS[row, 1] * number >> 32)
    return int(product >> 32 | (product & 0xFFFFFFFF > 1))


@inline
def _shortest_decimal(fraction: int, biased_exponent: int) -> tuple[int, int]:
    """The digits, perhaps with zeros at the end, and their power of ten."""
    significand = fraction | (1 << 23 if biased_exponent else 0)
    exponent = max(biased_exponent, 1) - 150
    is_lopsided = int(fraction == 0 and biased_exponent > 1)  # the float below is nearer
    # These constants are log10(2) and log10(4/3), times 2**22.
    power = exponent * 1262611 - is_lopsided * 524031 >> 22
    shift = exponent + _POWERS[-power - _LEAST_POWER, 2] + 1
    # All three are in quarters of the last digit. An odd significand loses its ties.
    value = _scaled(4 * significand << shift, -power)
    lowest = _scaled(4 * significand - 2 + is_lopsided << shift, -power) + (significand & 1)
    highest = _scaled(4 * significand + 2 << shift, -power) - (significand & 1)
    digits = value >> 2
    tens = digits // 10
    is_below_in, is_above_in = lowest <= 40 * tens, 40 * tens + 40 <= highest
    if tens and is_below_in != is_above_in:
        return tens + is_above_in, power + 1
    is_below_in, is_above_in = lowest <= 4 * digits, 4 * digits + 4 <= highest
    if is_below_in != is_above_in:
        return digits + is_above_in, power
    return digits + (value + (digits & 1) > 4 * digits + 2), power  # the nearer, or the even one


@inline
def _count_digits(number: int) -> int:
    least = bit_length(number | 1) * 1233 >> 12  # that factor is log10(2), times 2**12
    return least + cast_int(np.uint64(number | 1) >= _LIMITS_BY_DIGITS[least])


@inline
def _put_few_digits(out: MutableBytes, to: int, number: int, count: int) -> int:
    """Up to eight. One word is split into two numbers, then four, then eight, by multiplying
    with the reciprocals of 10,000, 100 and 10. All eight bytes are stored."""
    high = number * 109951163 >> 40
    word = high | number - high * 10000 << 32
    high = word * 10486 >> 20 & 0x7F0000007F
    word = high | word - high * 100 << 16
    high = word * 103 >> 10 & 0x000F000F000F000F
    word = high | word - high * 10 << 8
    store64(out, to, (word | 0x3030303030303030) >> 8 * (8 - count))
    return to + count


@inline
def _put_digits(out: MutableBytes, to: int, number: int, count: int) -> int:
    """Write an unsigned number in so many digits, with zeros before it if need be."""
    while count > 8:
        left = 16 if count > 16 else 8
        unit = _LIMITS_BY_DIGITS[left]
        to = _put_few_digits(out, to, cast_int(np.uint64(number) // unit), count - left)
        number, count = cast_int(np.uint64(number) % unit), left
    return _put_few_digits(out, to, number, count)


@inline
def _put(out: MutableBytes, to: int, byte: int) -> int:
    store8(out, to, byte)
    return to + 1


@inline
def _put_integer(out: MutableBytes, to: int, value: int) -> int:
    if value < 0:
        to, value = _put(out, to, _MINUS), wrapping_multiply(value, -1)
    return _put_digits(out, to, value, _count_digits(value))


@outline
def _put_decimal(out: MutableBytes, to: int, digits: int, count: int, before_point: int) -> int:
    end = _put_digits(out, to + 1, digits, count)
    for at in range(to, to + before_point):
        store8(out, at, load8(out, at + 1))
    store8(out, to + before_point, _POINT)
    return end


@outline
def _put_float(out: MutableBytes, to: int, bits: int) -> int:
    is_negative, biased_exponent, fraction = bits >> 31, bits >> 23 & 0xFF, bits & 0x7FFFFF
    if biased_exponent == 0xFF:
        for letter in _NAN if fraction else _MINUS_INFINITY if is_negative else _INFINITY:
            to = _put(out, to, letter)
        return to
    if is_negative:
        to = _put(out, to, _MINUS)
    digits = power = 0
    if biased_exponent or fraction:
        digits, power = _shortest_decimal(fraction, biased_exponent)
        while digits % 10 == 0:
            digits, power = digits // 10, power + 1
    count = _count_digits(digits)
    before_point = count + power
    if not -6 < before_point <= 13:  # as 1.5e-7 or 1e+13
        to = _put_decimal(out, to, digits, count, 1) - (count == 1)
        to = _put(out, to, _LETTER_E)
        return _put_integer(out, _put(out, to, _PLUS) if power > 0 else to, before_point - 1)
    if power >= 0:  # as 1500.0
        digits *= cast_int(_LIMITS_BY_DIGITS[power + 1])
        return _put_decimal(out, to, digits, before_point + 1, before_point)
    before_point = max(before_point, 1)  # as 1.5 or 0.015
    return _put_decimal(out, to, digits, before_point - power, before_point)


@kernel
def numbers_to_json(data: Bytes, is_float: bool, list_sizes: Ints, out: MutableBytes) -> int:
    """Returns the size of the text. `out` has room for the longest that there could be.

    `list_sizes` holds how many numbers one list has, for each level of nesting, innermost first.
    """
    to = 0
    for start in range(0, list_sizes[-1], list_sizes[0]):
        end = start + list_sizes[0]
        for size in list_sizes:
            if start % size == 0:
                to = _put(out, to, _OPEN)
        for index in range(start, end):
            if is_float:
                to = _put_float(out, to, load32(data, 4 * index))
            else:
                to = _put_integer(out, to, load64(data, 8 * index))
            to = _put(out, to, _COMMA)
        to -= 1
        for size in list_sizes:
            if end % size == 0:
                to = _put(out, to, _CLOSE)
        to = _put(out, to, _COMMA)
    return to - 1
