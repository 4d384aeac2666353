"""Protobuf's wire format, as far as a Feature message uses it.

Every array of records ends in PADDING spare bytes, so a 16-byte load inside a record is safe.
A cell is the span of one message, packed as `start << 32 | end`.
"""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import (
    copy,
    count_ones,
    extract_bits_instruction,
    high_bits_of_16,
    high_bits_of_64,
    load8,
    load32,
    load64,
    shift_right,
    signed,
    store16,
    store32,
    store64,
    trailing_zeros,
    wrapping_add,
)
from recordfeed_engine.core.native.jit import TARGET, Bytes, MutableBytes, inline, outline
from recordfeed_engine.core.native.varints import BLOCK, HAS_AVX2, SPARE, UNFINISHED, decode_block

# The tags of length-delimited fields. In a Feature they select the kind.
FIELD_1, FIELD_2, FIELD_3 = 0x0A, 0x12, 0x1A
BYTES_LIST, FLOAT_LIST, INT64_LIST = FIELD_1, FIELD_2, FIELD_3
_UNPACKED_INT, _UNPACKED_FLOAT = 0x08, 0x0D
# In place of a cell or a count. BAD is whatever the kernel will not vouch for.
MISSING, BAD = -1, -2

CONTINUES = signed(0x8080808080808080)  # in each byte of a varint but its last


@inline
def cell_of(start: int, end: int) -> int:
    return start << 32 | end


@inline
def span_of(cell: int) -> tuple[int, int]:
    return cell >> 32, cell & 0xFFFFFFFF


@inline
def item_size(kind: int) -> int:
    """A string is output as its span: `start << 32 | size`."""
    return 4 if kind == FLOAT_LIST else 8


@inline
def first_bytes(word: int, count: int) -> int:
    """Keeps 1 to 8 bytes."""
    return word & shift_right(-1, 64 - 8 * count)


@inline
def squeeze(word: int) -> int:
    """Joins the low seven bits of each byte."""
    word = word & 0x007F007F007F007F | (word & 0x7F007F007F007F00) >> 1
    word = word & 0x00003FFF00003FFF | (word & 0x3FFF00003FFF0000) >> 2
    return word & 0x000000000FFFFFFF | (word & 0x0FFFFFFF00000000) >> 4


@inline
def _squeeze_by_instruction(word: int) -> int:
    return extract_bits_instruction(word, ~CONTINUES)


# The instruction does not vectorise, and the first two Zens take hundreds of cycles over it.
_HAS_FAST_BMI2 = "+bmi2" in TARGET[2].split(",") and TARGET[1] not in ("znver1", "znver2")
squeeze_one = _squeeze_by_instruction if _HAS_FAST_BMI2 else squeeze


@inline
def _varint_size(word: int) -> int:
    """9 if it does not end within the word."""
    return (trailing_zeros(~word & CONTINUES) >> 3) + 1


@inline
def _first_varint(word: int) -> int:
    stops = ~word & CONTINUES
    return squeeze(word & (stops ^ wrapping_add(stops, -1)))


@inline
def field(data: Bytes, at: int, end: int, tag: int) -> tuple[int, int]:
    """The span of the payload at `at`. Its end is BAD if the tag differs or it passes `end`."""
    word = load64(data, at)
    if word & 0x80FF == tag:
        start, size = at + 2, (word >> 8) & 0x7F
    else:
        width = _varint_size(word >> 8)
        if word & 0xFF != tag or width > 5:
            return at, BAD
        start, size = at + 1 + width, squeeze_one(first_bytes(word >> 8, width))
    return start, start + size if start + size <= end else BAD


@inline
def _varint_ends(data: Bytes, at: int, end: int) -> int:
    """One bit for each of the next 64 bytes that ends a varint."""
    if at + 64 <= end:
        return ~high_bits_of_64(data, at)
    ends = 0
    for skipped in range(0, end - at, 16):
        ends |= high_bits_of_16(data, at + skipped) << skipped
    return ~ends & shift_right(-1, 64 - (end - at))


def _decode_blocks(
    data: Bytes, at: int, end: int, item: int, out: MutableBytes, to: int, room: int
) -> tuple[int, int, int]:
    """Decode the front of a long run of varints, for as long as none takes over four bytes.

    Returns where the next varint starts, how many were written, and the union of their bits.
    """
    count, seen, is_start = 0, 0, 1
    while at + BLOCK + SPARE <= end:
        ends = ~high_bits_of_64(data, at)
        starts = ends << 1 | is_start
        if count + count_ones(starts) + SPARE > room:
            break
        bits = decode_block(out, to + item * count, item, data, at, starts)
        if bits & UNFINISHED:
            break
        count, seen, is_start = count + count_ones(starts), seen | bits, shift_right(ends, 63)
        at += BLOCK
    return at if is_start else at + _varint_size(load64(data, at)), count, squeeze_one(seen)


def _decode_nothing(
    data: Bytes, at: int, end: int, item: int, out: MutableBytes, to: int, room: int
) -> tuple[int, int, int]:
    return at, 0, 0


_decode_front = inline(_decode_blocks if HAS_AVX2 else _decode_nothing)


@inline
def _read_long_varints(data: Bytes, at: int, out: MutableBytes, to: int, stop: int) -> bool:
    """One by one, for runs with a value that takes nine or ten bytes, as negative ones do."""
    for place in range(to, stop, 8):
        word = load64(data, at)
        size = _varint_size(word)
        value = squeeze(first_bytes(word, min(size, 8)))
        if size > 8:
            rest = load64(data, at + 8)
            size = 8 + _varint_size(rest)
            if size > 10:
                return False
            value |= squeeze(first_bytes(rest, size - 8)) << 56
        store64(out, place, value)
        at += size
    return True


@inline
def _read_varints(data: Bytes, at: int, end: int, out: MutableBytes, to: int, room: int) -> int:
    """Write the first `room` varints as int64, and return how many there are."""
    if at < end and load8(data, end - 1) & 0x80:
        return BAD
    at, count, _ = _decode_front(data, at, end, 8, out, to, room)
    # The rest are spread out to a word each, and then decoded in a loop that vectorises.
    start, place = at, (to := to + 8 * count)
    for block in range(at, end, 64):
        ends = _varint_ends(data, block, end)
        wanted = min(count_ones(ends), room - count)
        count += count_ones(ends)
        for _ in range(wanted):
            store64(out, place, load64(data, start))
            place += 8
            start = block + trailing_zeros(ends) + 1
            ends &= wrapping_add(ends, -1)
    unfinished = 0
    for index in range((place - to) >> 3):
        word = load64(out, to + 8 * index)
        unfinished += word & CONTINUES == CONTINUES
        store64(out, to + 8 * index, _first_varint(word))
    return BAD if unfinished and not _read_long_varints(data, at, out, to, place) else count


@inline
def read_short_integers(
    data: Bytes, cell: int, item: int, out: MutableBytes, to: int, count: int
) -> bool:
    """Write the first `count` of a Feature's integers, which has so many, in 2 or 4 bytes each.

    Returns False if one of them needs more, or if they are not all in one packed run.
    """
    at, end = span_of(cell)
    at, stop = field(data, field(data, at, end, INT64_LIST)[0], end, FIELD_1)
    if stop != end:
        return False
    at, done, seen = _decode_front(data, at, end, item, out, to, count)
    start = at
    while done < count:
        ends = _varint_ends(data, at, end)
        for _ in range(min(count_ones(ends), count - done)):
            after = at + trailing_zeros(ends) + 1
            size = after - start
            value = squeeze_one(first_bytes(load64(data, start), size)) if size <= 8 else -1
            if item == 2:
                store16(out, to + 2 * done, value)
            else:
                store32(out, to + 4 * done, value)
            start, done, seen, ends = after, done + 1, seen | value, ends & wrapping_add(ends, -1)
        at += 64
    return shift_right(seen, 8 * item) == 0


@outline
def _read_list(
    data: Bytes, at: int, end: int, kind: int, out: MutableBytes, to: int, room: int
) -> int:
    at, stop = field(data, at, end, kind)
    if stop != end:
        return BAD
    count = 0
    while at < end:
        start, stop = field(data, at, end, FIELD_1)
        if stop == BAD:  # perhaps one unpacked number
            start = stop = at + 1
            if kind == FLOAT_LIST and load8(data, at) == _UNPACKED_FLOAT:
                stop += 4
            elif kind == INT64_LIST and load8(data, at) == _UNPACKED_INT:
                while stop < end and load8(data, stop) & 0x80:
                    stop += 1
                stop += 1
            if stop == start or stop > end:
                return BAD
        if kind == BYTES_LIST:
            found = 1
            if count < room:
                store64(out, to + 8 * count, start << 32 | stop - start)
        elif kind == FLOAT_LIST:
            found = BAD if (stop - start) & 3 else (stop - start) >> 2
            if count < room and found > 0:
                copy(out, to + 4 * count, data, start, 4 * min(found, room - count))
        else:
            found = _read_varints(data, start, stop, out, to + 8 * count, room - count)
        if found == BAD:
            return BAD
        count += found
        at = stop
    return count


@inline
def header_of_run(kind: int, size: int) -> int:
    """Most features are one short packed run, whose four header bytes follow from its size."""
    return kind + (2 << 8) + (FIELD_1 << 16) + (size << 8) + (size << 24)


@inline
def lone_integer(header: int, word: int, size: int) -> tuple[int, int]:
    """Takes a Feature's first four bytes, the eight after those, and its size without the four.

    Returns its varint, and 0 if it holds just that one, in the usual form. It takes no branch, so
    a loop over it vectorises, and features that are missing at random cost no misprediction.
    """
    own_bytes = shift_right(-1, -8 * size & 63)
    word &= own_bytes
    bad_size = (size - 1) >> 3
    bad_header = header ^ header_of_run(INT64_LIST, size)
    bad_ending = (word ^ shift_right(own_bytes, 8)) & CONTINUES
    return word, bad_size | bad_header | bad_ending


@inline
def lone_number(data: Bytes, cell: int, kind: int) -> tuple[int, int]:
    """The bits of a Feature's number, and 0 if it holds just that one, in the usual form."""
    at, end = span_of(cell & ~(cell >> 63))
    word, size = load64(data, at + 4), end - at - 4
    if kind == FLOAT_LIST:
        return word, size ^ 4 | load32(data, at) ^ header_of_run(kind, 4)
    varint, oddity = lone_integer(load32(data, at), word, size)
    return squeeze_one(varint), oddity


@inline
def copy_floats(out: MutableBytes, to: int, data: Bytes, at: int, size: int) -> None:
    """For a few of them, at least one, where a call to `copy` would cost more."""
    for index in range(0, size - 4, 8):
        store64(out, to + index, load64(data, at + index))
    store32(out, to + size - 4, load32(data, at + size - 4))


@inline
def read_values(data: Bytes, cell: int, kind: int, out: MutableBytes, to: int, room: int) -> int:
    """Write a Feature's first `room` values at byte `to`, and return how many it has.

    MISSING stands for an absent feature and for one with no kind set.
    """
    at, end = span_of(cell)
    if cell < 0 or at == end:
        return min(cell, MISSING)
    size = end - at - 4
    if kind == INT64_LIST and room:
        number, oddity = lone_number(data, cell, INT64_LIST)
        if not oddity:
            store64(out, to, number)
            return 1
    fills_room = kind == FLOAT_LIST and 0 < size == 4 * room < 126
    if fills_room and load32(data, at) == header_of_run(kind, size):
        copy_floats(out, to, data, at + 4, size)
        return room
    return _read_list(data, at, end, kind, out, to, room)
