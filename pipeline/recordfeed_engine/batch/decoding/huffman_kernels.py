"""A faster Huffman decoder for baseline JPEGs, which libjpeg calls in place of its own.

Huffman decoding is most of libjpeg's time on a photograph, and libjpeg does it even for blocks
outside the crop, since only that shows where the next block starts. This decoder passes over such
blocks several codes at a time. For the others it gives the same coefficients as libjpeg, and so the
same pixels, except that a draft leaves out the finest detail. It reads only sound data: on anything
else it gives up, and the caller starts again with libjpeg's own decoder.

Its state lies in the same buffer as libjpeg's decompressor, whose address is all that it is given.
"""

from __future__ import annotations

import ctypes

import numpy as np

from recordfeed_engine.core.native.callbacks import address_as_callback, ints_at
from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import (
    bytes_at,
    copy,
    count_ones,
    load8,
    load32,
    load64,
    shift_right,
    store8,
    store32,
    store64,
    trailing_zeros,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, outline
from recordfeed_engine.core.native.jpeglib import Component, Decompressor, offsets
from recordfeed_engine.core.native.words import load64_big_endian, returns_view, store16, zero_bytes

# The reader's place. It copies the stored bytes, one restart interval at a time, to a buffer of
# plain bits in which 0xFF is no longer escaped. BIT and END_BIT count bits in that buffer.
_STORED, _STORED_SIZE, _STORED_AT, _PLAIN, _BIT, _END_BIT, _TROUBLE = range(7)
_BAD_CODE, _BAD_LENGTH = 1, 2  # the bits of TROUBLE, either of which makes the reader give up
# The next MCU's column, the columns that are wanted, and the last coefficient wanted of a block.
_COLUMN, _FIRST_COLUMN, _STOP_COLUMN, _LAST_WANTED = range(7, 11)
# The MCUs before the next restart marker, its number, and four colours' last DC coefficients.
_UNTIL_RESTART, _RESTARTS, _LAST_DC = range(11, 14)
_READER_FIELDS = _LAST_DC + 4
OVERRUN_BYTES = 4096  # more than one MCU can read past the plain bits before that is noticed

# A table's entry describes a code and the value that follows it. Its lowest byte is their length in
# bits, the next byte is how many coefficients they advance by, and the rest is the value's mask.
# SHORT is indexed by the next 11 bits and has 0 for longer codes, which LONG holds by 16 bits.
# An entry of SKIPS adds up all the codes that lie within 11 bits. In place of a mask it has the
# advance before its last code.
_SHORT_BITS, _END_OF_BLOCK = 11, 64
_SHORT_ENTRIES, _LONG_ENTRIES = 1 << _SHORT_BITS, 256 << (15 - _SHORT_BITS)
# A table starts with these numbers, and a copy of the stored table that it was made from.
_STORED_TABLE_BYTES = 17 + 256
_FIRST_LONG_CODE, _STOP_CODE, _MADE_FROM, _SHORT = 0, 4, 8, 320
_SKIPS = _SHORT + 4 * _SHORT_ENTRIES
_LONG = _SKIPS + 4 * _SHORT_ENTRIES
_TABLE_BYTES = _LONG + 4 * _LONG_ENTRIES
_FIRST_AC_TABLE, _TABLES = 4, 8  # as in the decompressor, four DC tables and then four AC tables

_READER_AT = ctypes.sizeof(Decompressor)
_TABLES_AT = _READER_AT + 8 * _READER_FIELDS
HUFFMAN_STATE_END = _TABLES_AT + _TABLES * _TABLE_BYTES

_SOURCE, _COMPONENTS, _STORED_TABLES, _PROGRESSIVE, _ARITHMETIC, _RESTART_INTERVAL = offsets(
    Decompressor, "src num_components dc_huff_tbl_ptrs progressive_mode arith_code restart_interval"
)
_SAMPLING, _BLOCK_SIDE, _SCAN_COMPONENTS, _SCAN_COMPONENT_INFO = offsets(
    Decompressor, "max_h_samp_factor min_DCT_scaled_size comps_in_scan cur_comp_info"
)
_MCUS_PER_ROW, _BLOCKS_PER_MCU, _BLOCK_COMPONENTS, _ENTROPY = offsets(
    Decompressor, "MCUs_per_row blocks_in_MCU MCU_membership entropy"
)
_DC_TABLE, _AC_TABLE = offsets(Component, "dc_tbl_no ac_tbl_no")
_COMPONENT_BYTES = ctypes.sizeof(Component)
_FIRST_RESTART_MARKER = 0xD0


def _zigzag_rank(place: int) -> tuple[int, int]:
    row, column = divmod(place, 8)
    return row + column, row if (row + column) % 2 else column


# Where each coefficient lies in a block, in bytes. As in libjpeg, a run that overshoots the block
# ends on the last coefficient, which is also where an end-of-block code harmlessly writes its 0.
_PLACES = 2 * np.array(sorted(range(64), key=_zigzag_rank) + [63] * _END_OF_BLOCK, np.uint8)


@returns_view
def _reader(state: Bytes) -> Ints:
    return ints_at(address_of(state) + _READER_AT, _READER_FIELDS)


@returns_view
def _table(state: Bytes, number: int) -> Bytes:
    return bytes_at(address_of(state) + _TABLES_AT + number * _TABLE_BYTES, _TABLE_BYTES)


@inline
def _table_numbers(state: Bytes, component: int) -> tuple[int, int]:
    """Return which DC and AC tables code this colour. libjpeg has checked that they exist."""
    info = bytes_at(load64(state, _SCAN_COMPONENT_INFO + 8 * component), _COMPONENT_BYTES)
    return load32(info, _DC_TABLE), _FIRST_AC_TABLE + load32(info, _AC_TABLE)


@outline
def _fill_codes(table: MutableBytes, stored: Bytes, is_ac: bool) -> None:
    """`stored` is a JHUFF_TBL: how many codes have each length, and then their symbols.

    libjpeg has checked that there are at most 256 codes and that they fit their lengths.
    """
    for index in range(_SHORT_ENTRIES):
        store32(table, _SHORT + 4 * index, 0)
    code, symbol_at, first_long_code = 0, 17, 0  # codes are padded to 16 bits on the right
    for length in range(1, 17):
        for _ in range(load8(stored, length)):
            zeros, value_bits = divmod(load8(stored, symbol_at), 16)
            advance = _END_OF_BLOCK if is_ac and not value_bits and zeros < 15 else zeros + 1
            entry = (length + value_bits) | advance << 8 | ((1 << value_bits) - 1) << 16
            if length <= _SHORT_BITS:
                at, count = _SHORT + 4 * (code >> (16 - _SHORT_BITS)), _SHORT_ENTRIES >> length
                first_long_code = code + (1 << (16 - length))
            else:
                at, count = _LONG + 4 * (code - first_long_code), 1 << (16 - length)
            for index in range(count):
                store32(table, at + 4 * index, entry)
            code, symbol_at = code + (1 << (16 - length)), symbol_at + 1
    store32(table, _FIRST_LONG_CODE, first_long_code)
    store32(table, _STOP_CODE, code)


@outline
def _fill_skips(table: MutableBytes) -> None:
    for index in range(_SHORT_ENTRIES):
        bits, advance, before_last = 0, 0, _END_OF_BLOCK
        while bits < _SHORT_BITS and advance < _END_OF_BLOCK:
            entry = load32(table, _SHORT + 4 * (index << bits & (_SHORT_ENTRIES - 1)))
            if not entry or bits + (entry & 0xFF) - count_ones(entry >> 16) > _SHORT_BITS:
                break
            bits, advance, before_last = (
                bits + (entry & 0xFF),
                advance + (entry >> 8 & 0xFF),
                advance,
            )
        store32(table, _SKIPS + 4 * index, bits | advance << 8 | before_last << 16)


@inline
def _update_table(table: MutableBytes, stored: Bytes, is_ac: bool) -> None:
    """Most JPEGs have the same tables, and making them takes as long as a small image does.

    A state starts as zeros, and its STOP_CODE stays 0 until the table has a code.
    """
    differences = int(load32(table, _STOP_CODE) == 0)
    for at in range(len(stored)):
        differences |= load8(table, _MADE_FROM + at) ^ load8(stored, at)
    if differences:
        copy(table, _MADE_FROM, stored, 0, len(stored))
        _fill_codes(table, stored, is_ac)
        if is_ac:
            _fill_skips(table)


@outline
def _start_interval(reader: Ints, mcus: int) -> None:
    """Copy the stored bytes up to the next marker, without the 0 that follows each 0xFF."""
    end, at, to = reader[_STORED_SIZE], reader[_STORED_AT], 0
    stored, plain = bytes_at(reader[_STORED], end), bytes_at(reader[_PLAIN], end)
    while at + 2 <= end:
        if at + 9 <= end:
            word = load64(stored, at)
            store64(plain, to, word)
            if not zero_bytes(~word):
                at, to = at + 8, to + 8
                continue
            ordinary = trailing_zeros(zero_bytes(~word)) >> 3
            at, to = at + ordinary, to + ordinary
        byte = load8(stored, at)
        if byte == 0xFF and load8(stored, at + 1):
            break
        store8(plain, to, byte)
        at, to = at + 1 + (byte == 0xFF), to + 1
    reader[_STORED_AT], reader[_BIT], reader[_END_BIT] = at, 0, 8 * to
    reader[_UNTIL_RESTART] = mcus if mcus else -1
    for component in range(4):
        reader[_LAST_DC + component] = 0


@inline
def _pass_restart_marker(reader: Ints) -> bool:
    """Return whether the interval has been used up, and the right marker follows it."""
    stored, at = bytes_at(reader[_STORED], reader[_STORED_SIZE]), reader[_STORED_AT]
    marker = _FIRST_RESTART_MARKER + (reader[_RESTARTS] & 7)
    reader[_STORED_AT], reader[_RESTARTS] = at + 2, reader[_RESTARTS] + 1
    is_used_up: bool = reader[_END_BIT] - reader[_BIT] < 8
    return is_used_up and at + 2 <= len(stored) and load8(stored, at + 1) == marker


@inline
def _bits_from(plain: Bytes, bit: int) -> int:
    """Return at least 57 bits, with the first at the top of the word."""
    return load64_big_endian(plain, bit >> 3) << (bit & 7)


@inline
def _entry(table: Bytes, bits: int, reader: Ints) -> int:
    """Look up the code at the top of `bits`."""
    entry = load32(table, _SHORT + 4 * shift_right(bits, 64 - _SHORT_BITS))
    if entry:
        return entry
    code = shift_right(bits, 64 - 16)
    if code < load32(table, _STOP_CODE):
        return load32(table, _LONG + 4 * (code - load32(table, _FIRST_LONG_CODE)))
    reader[_TROUBLE] |= _BAD_CODE
    return 1 | _END_OF_BLOCK << 8


@inline
def _value(bits: int, entry: int) -> int:
    """Return the value after the code at the top of `bits`. It is negative if it starts with 0."""
    mask = entry >> 16
    value = shift_right(bits, -entry & 63) & mask
    return value - (mask & ((2 * value - mask) >> 63))


@inline
def _read_block(
    block: MutableBytes, plain: Bytes, bit: int, table: Bytes, reader: Ints
) -> tuple[int, int]:
    """Read the wanted AC coefficients. Return the bit after them, and the last one's number.

    Each code is looked up in what is left of the previous load, so no lookup waits for a load.
    """
    last, last_wanted, upcoming = 0, reader[_LAST_WANTED], _bits_from(plain, bit)
    while last < last_wanted:
        entry, bits = _entry(table, upcoming, reader), _bits_from(plain, bit)
        upcoming, bit, last = bits << (entry & 63), bit + (entry & 0xFF), last + (entry >> 8 & 0xFF)
        store16(block, _PLACES[last], _value(bits, entry))
    return bit, last


@inline
def _skip_block(plain: Bytes, bit: int, last: int, table: Bytes, reader: Ints) -> int:
    """Pass over a block's coefficients after number `last`, and return the bit after them."""
    upcoming = _bits_from(plain, bit)
    while last < 63:
        entry = load32(table, _SKIPS + 4 * shift_right(upcoming, 64 - _SHORT_BITS))
        if last + (entry >> 16) >= 63:  # some of these codes would belong to the next block
            entry = _entry(table, upcoming, reader)
        upcoming = _bits_from(plain, bit) << (entry & 63)
        bit, last = bit + (entry & 0xFF), last + (entry >> 8 & 0xFF)
    return bit


@outline
def _decode_mcu(decompressor: int, blocks: int) -> int:
    """libjpeg's `decode_mcu`. `blocks` points to the zeroed blocks, or is null in skipped rows."""
    state = bytes_at(decompressor, HUFFMAN_STATE_END)
    reader = _reader(state)
    if not reader[_UNTIL_RESTART]:
        reader[_TROUBLE] |= 0 if _pass_restart_marker(reader) else _BAD_LENGTH
        _start_interval(reader, load32(state, _RESTART_INTERVAL))
    if reader[_TROUBLE]:
        return 1
    plain = bytes_at(reader[_PLAIN], reader[_STORED_SIZE] + OVERRUN_BYTES)
    bit, column = reader[_BIT], reader[_COLUMN]
    is_wanted = blocks != 0 and reader[_FIRST_COLUMN] <= column < reader[_STOP_COLUMN]
    count = load32(state, _BLOCKS_PER_MCU)
    for number in range(count):
        component = load32(state, _BLOCK_COMPONENTS + 4 * number)
        dc_table, ac_table = _table_numbers(state, component)
        bits = _bits_from(plain, bit)
        entry = _entry(_table(state, dc_table), bits, reader)
        reader[_LAST_DC + component] += _value(bits, entry)
        bit, last = bit + (entry & 0xFF), 0
        if is_wanted:
            block = bytes_at(ints_at(blocks, count)[number], 128)
            store16(block, 0, reader[_LAST_DC + component])
            bit, last = _read_block(block, plain, bit, _table(state, ac_table), reader)
        bit = _skip_block(plain, bit, last, _table(state, ac_table), reader)
    reader[_TROUBLE] |= _BAD_LENGTH if bit > reader[_END_BIT] else 0
    reader[_BIT], reader[_UNTIL_RESTART] = bit, reader[_UNTIL_RESTART] - 1
    reader[_COLUMN] = column + 1 if column + 1 < load32(state, _MCUS_PER_ROW) else 0
    return 1


_decode_mcu_address = address_as_callback(_decode_mcu)


@outline
def replace_huffman_decoder(
    state: MutableBytes, stored: Bytes, left: int, width: int, plain: MutableBytes
) -> None:
    """Take over a decompressor that has been started and cropped to these columns of pixels.

    Images that are progressive, or have a scan for each colour, are left to libjpeg. `plain` has
    room for the stored bytes and OVERRUN_BYTES.
    """
    components = load32(state, _SCAN_COMPONENTS)
    if load32(state, _PROGRESSIVE) or load32(state, _ARITHMETIC):
        return
    if components != load32(state, _COMPONENTS) or len(plain) < len(stored) + OVERRUN_BYTES:
        return
    used_tables = 0
    for component in range(components):
        dc_table, ac_table = _table_numbers(state, component)
        used_tables |= 1 << dc_table | 1 << ac_table
    for number in range(_TABLES):
        if used_tables >> number & 1:
            stored_table = bytes_at(load64(state, _STORED_TABLES + 8 * number), _STORED_TABLE_BYTES)
            _update_table(_table(state, number), stored_table, number >= _FIRST_AC_TABLE)

    reader = _reader(state)
    reader[_STORED], reader[_STORED_SIZE] = address_of(stored), len(stored)
    # A jpeg_source_mgr starts with the address of the next byte, which is the scan's first.
    reader[_STORED_AT] = ints_at(load64(state, _SOURCE), 1)[0] - address_of(stored)
    reader[_PLAIN], reader[_COLUMN], reader[_RESTARTS] = address_of(plain), 0, 0
    mcu_width = load32(state, _BLOCK_SIDE) * (load32(state, _SAMPLING) if components > 1 else 1)
    reader[_FIRST_COLUMN], reader[_STOP_COLUMN] = left // mcu_width, -(-(left + width) // mcu_width)
    # A draft is halved at least once more, which would remove the finer detail anyway. So of each
    # block it needs only the first diagonals, one more than the block's side in the draft.
    side = load32(state, _BLOCK_SIDE)
    reader[_LAST_WANTED] = 63 if side == 8 else (side + 1) * (side + 2) // 2 - 1
    _start_interval(reader, load32(state, _RESTART_INTERVAL))
    # A jpeg_entropy_decoder starts with the addresses of `start_pass` and `decode_mcu`.
    ints_at(load64(state, _ENTROPY), 2)[1] = _decode_mcu_address()


@inline
def has_given_up(state: Bytes) -> bool:
    return bool(_reader(state)[_TROUBLE])


@inline
def has_met_bad_code(state: Bytes) -> bool:
    """libjpeg reads such a code as 0, and mostly without a warning."""
    return bool(_reader(state)[_TROUBLE] & _BAD_CODE)


@inline
def reset_huffman_decoder(state: MutableBytes) -> None:
    _reader(state)[_TROUBLE] = 0
