"""Sums up the values of every key in many records, in ways that their order cannot change."""

from __future__ import annotations

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BYTES_LIST,
    FIELD_1,
    FLOAT_LIST,
    cell_of,
    field,
    read_values,
    span_of,
)
from recordfeed_engine.core.native.farmhash import fingerprint
from recordfeed_engine.core.native.intrinsics import (
    copy,
    load32,
    load64,
    shift_right,
    signed,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import (
    Bytes,
    Ints,
    MutableBytes,
    Table,
    inline,
    kernel,
    outline,
)

# A key's row. What is asked: KIND (0 to pass it over), IS_LIST, the first of its 2 * SLOTS slots
# for strings, and the CHANCE in 2**32 that a string is drawn into the second half of those.
KIND, IS_LIST, FIRST_SLOT, SLOTS, CHANCE = range(5)
# Its values. Floats are ranged by `_ranked`. The DISTINCT strings are those in the first half.
FINITE, NOT_FINITE, LEAST, MOST, DISTINCT, DRAWN = range(5, 11)
# Neighbours in a file: how many PAIRS there are, how many rise and fall, how many values stand
# ALONE between two others, and the range of the marks by which values are told apart.
PAIRS, RISES, FALLS, ALONE, LEAST_MARK, MOST_MARK = range(11, 17)
# Then the exact sum, in digits that have room for carries.
DIGITS, ROW = 17, 17 + 64
INTEGER_DIGIT_BITS, FLOAT_DIGIT_BITS, FLOAT_POINT = 22, 4, 150

# A slot. The start of its string lies at LONGEST_STRING times its number.
FINGERPRINT, COUNT, SIZE, SLOT = range(4)
LONGEST_STRING = 128
# Where a file has got to, for a key: its last mark, and 0 before the first record.
MARK, RUN, TRAIL = range(3)

_SPREAD = signed(0x9E3779B97F4A7C15)
_DIGIT = (1 << INTEGER_DIGIT_BITS) - 1


@inline
def _ranked(bits: int) -> int:
    """A float32's bits, as an integer that sorts as it does."""
    return -(bits & 0x7FFFFFFF) if bits >> 31 else bits


@inline
def _add_floats(row: Ints, values: Bytes, count: int) -> None:
    for index in range(count):
        bits = load32(values, 4 * index)
        exponent = bits >> 23 & 0xFF
        if exponent == 0xFF:
            row[NOT_FINITE] += 1
            continue
        shift = max(exponent, 1)
        digit = (bits & 0x7FFFFF | min(exponent, 1) << 23) << shift % FLOAT_DIGIT_BITS
        row[DIGITS + shift // FLOAT_DIGIT_BITS] += -digit if bits >> 31 else digit
        row[LEAST], row[MOST] = min(row[LEAST], _ranked(bits)), max(row[MOST], _ranked(bits))
        row[FINITE] += 1


@inline
def _add_integers(row: Ints, values: Bytes, count: int) -> None:
    least, most, low, middle, high = row[LEAST], row[MOST], 0, 0, 0
    for index in range(count):
        value = load64(values, 8 * index)
        least, most = min(least, value), max(most, value)
        low += value & _DIGIT
        middle += value >> INTEGER_DIGIT_BITS & _DIGIT
        high += value >> 2 * INTEGER_DIGIT_BITS
    row[LEAST], row[MOST] = least, most
    row[DIGITS] += low
    row[DIGITS + 1] += middle
    row[DIGITS + 2] += high
    row[FINITE] += count


@outline
def _count_string(
    data: Bytes, span: int, slots: Table, texts: MutableBytes, first: int, size: int
) -> int:
    """Count it among the `size` slots from `first`, of which one is free. 1 if it is new."""
    at, length = span_of(span)
    hashed = fingerprint(data, at, length)
    slot = first + (hashed & (size - 1))
    while slots[slot, COUNT] and slots[slot, FINGERPRINT] != hashed:
        slot = first + ((slot + 1 - first) & (size - 1))
    slots[slot, COUNT] += 1
    if slots[slot, COUNT] > 1:
        return 0
    slots[slot, FINGERPRINT], slots[slot, SIZE] = hashed, length
    copy(texts, slot * LONGEST_STRING, data, at, min(length, LONGEST_STRING))
    return 1


@inline
def _stirred(word: int) -> int:
    word = wrapping_multiply(word ^ shift_right(word, 32), _SPREAD)
    return wrapping_multiply(word ^ shift_right(word, 32), _SPREAD)


@inline
def _add_strings(
    row: Ints, data: Bytes, spans: Bytes, count: int, place: int, slots: Table, texts: MutableBytes
) -> None:
    """Each half stops once it is over half full."""
    first, size = row[FIRST_SLOT], row[SLOTS]
    for index in range(count):
        span = load64(spans, 8 * index)
        if 2 * row[DISTINCT] <= size:
            row[DISTINCT] += _count_string(data, span, slots, texts, first, size)
        if shift_right(_stirred(place ^ index), 32) < row[CHANCE] and 2 * row[DRAWN] <= size:
            row[DRAWN] += _count_string(data, span, slots, texts, first + size, size)


@outline
def _add_feature(
    row: Ints,
    data: Bytes,
    cell: int,
    place: int,
    slots: Table,
    texts: MutableBytes,
    values: MutableBytes,
) -> int:
    """Returns how many values it has, and leaves them in `values`."""
    count = min(read_values(data, cell, row[KIND], values, 0, 1), len(values) >> 3)
    if count > 1:
        count = min(read_values(data, cell, row[KIND], values, 0, count), count)
    if count > 0 and row[KIND] == BYTES_LIST:
        _add_strings(row, data, values, count, place, slots, texts)
    elif count > 0 and row[KIND] == FLOAT_LIST:
        _add_floats(row, values, count)
    elif count > 0:
        _add_integers(row, values, count)
    return count


@inline
def _follow(row: Ints, trail: Ints, mark: int) -> None:
    row[LEAST_MARK], row[MOST_MARK] = min(row[LEAST_MARK], mark), max(row[MOST_MARK], mark)
    if trail[RUN]:
        row[PAIRS] += 1
        row[RISES] += mark > trail[MARK]
        row[FALLS] += mark < trail[MARK]
        if mark != trail[MARK]:
            row[ALONE] += trail[RUN] == 1
            trail[RUN] = 0
    trail[MARK] = mark
    trail[RUN] += 1


@kernel
def profile_records(
    data: Bytes,
    cells: Table,
    places: Ints,
    rows: Table,
    trails: Table,
    slots: Table,
    texts: MutableBytes,
    values: MutableBytes,
) -> None:
    """The records follow one another in a file. `values` has room for any one Feature's."""
    for record in range(len(cells)):
        for key in range(len(rows)):
            row, cell = rows[key], cells[record, key]
            if cell < 0 or not row[KIND]:
                continue
            (at, end), place = span_of(cell), _stirred(places[record])
            if row[IS_LIST]:
                while 0 <= at < end:
                    start, at = field(data, at, end, FIELD_1)
                    place = _stirred(place ^ _SPREAD)
                    _add_feature(row, data, cell_of(start, at), place, slots, texts, values)
                continue
            count = _add_feature(row, data, cell, place, slots, texts, values)
            if count == 1 and row[KIND] != BYTES_LIST:
                mark = _ranked(load32(values, 0)) if row[KIND] == FLOAT_LIST else load64(values, 0)
                _follow(row, trails[key], mark)
            elif count > 0:
                _follow(row, trails[key], fingerprint(data, at, end - at))
