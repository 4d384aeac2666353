"""TFRecord's masked CRC-32C, for use inside kernels."""

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    cast_int,
    copy,
    crc32c_instruction,
    load8,
    load64,
)
from recordfeed_engine.core.native.jit import TARGET, Bytes, MutableBytes, Table, inline, outline

_POLYNOMIAL = 0x82F63B78
_LOW_HALF = 0xFFFFFFFF
# The instruction takes three cycles but can start every cycle, so long inputs run three
# stretches side by side: long ones while they fit, and then short ones.
_LONG, _SHORT = 1024, 96


def _byte_table() -> Table:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * _POLYNOMIAL
    return table


_BYTE = _byte_table()


def _after_zeros(crcs: Table, count: int) -> Table:
    for _ in range(count):
        crcs = _BYTE[crcs & 0xFF] ^ (crcs >> 8)
    return crcs


_SLICES = np.stack([_after_zeros(_BYTE, 7 - position) for position in range(8)])
_EACH_BYTE = np.arange(256) << np.arange(0, 32, 8)[:, None]
_PAST_LONG, _PAST_SHORT = _after_zeros(_EACH_BYTE, _LONG), _after_zeros(_EACH_BYTE, _SHORT)


def _before_zeros(count: int) -> int:
    """The value from which so many zero bytes lead to a checksum's initial value."""
    crc = _LOW_HALF
    for _ in range(8 * count):
        crc = (crc ^ (crc >> 31) * _POLYNOMIAL) << 1 | crc >> 31
    return crc


_BEFORE_ZEROS = np.array([_before_zeros(count) for count in range(8)])


@inline
def _crc32c_table(crc: int, word: int) -> int:
    word ^= crc
    crc = 0
    for position in range(8):
        crc ^= _SLICES[position, (word >> 8 * position) & 0xFF]
    return crc


_add_word = crc32c_instruction if "+crc32" in TARGET[2].split(",") else _crc32c_table


@inline
def _moved(crc: int, past_stretch: Table) -> int:
    moved = 0
    for position in range(4):
        moved ^= past_stretch[position, (crc >> 8 * position) & 0xFF]
    return moved


@inline
def _joined(first: int, second: int, third: int, past_stretch: Table) -> int:
    return _moved(_moved(first, past_stretch) ^ second, past_stretch) ^ third


@inline
def _add_stretches(crc: int, data: Bytes, at: int, stretch: int, past_stretch: Table) -> int:
    second = third = 0
    for word in range(at, at + stretch, 8):
        crc = _add_word(crc, load64(data, word))
        second = _add_word(second, load64(data, word + stretch))
        third = _add_word(third, load64(data, word + 2 * stretch))
    return _joined(crc, second, third, past_stretch)


@inline
def _masked_after(crc: int, data: Bytes, at: int, end: int) -> int:
    """Add these last bytes to a running checksum, and mask it."""
    while at + 3 * _LONG <= end:
        crc = _add_stretches(crc, data, at, _LONG, _PAST_LONG)
        at += 3 * _LONG
    while at + 3 * _SHORT <= end:
        crc = _add_stretches(crc, data, at, _SHORT, _PAST_SHORT)
        at += 3 * _SHORT
    while at + 8 <= end:
        crc = _add_word(crc, load64(data, at))
        at += 8
    while at < end:
        crc = cast_int(_BYTE[(crc ^ load8(data, at)) & 0xFF]) ^ (crc >> 8)
        at += 1
    crc ^= _LOW_HALF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _LOW_HALF


@inline
def masked_crc(data: Bytes, at: int, end: int) -> int:
    crc = _LOW_HALF
    if at + 8 <= end:
        # The odd bytes go first, with zeros before them, since a loop over them would mispredict.
        zeros = (at - end) & 7
        crc = _add_word(_BEFORE_ZEROS[zeros], load64(data, at) << 8 * zeros)
        at += 8 - zeros
    return _masked_after(crc, data, at, end)


@outline
def copy_with_crc(out: MutableBytes, source: Bytes) -> int:
    """Copy long data, and return the copy's masked checksum.

    Each block is checked while the next is being copied, and so while the CPU waits for memory.
    """
    crc, at, copied = _LOW_HALF, 0, min(3 * _LONG, len(out))
    copy(out, 0, source, 0, copied)
    while copied + 3 * _LONG <= len(out):
        second = third = 0
        for line in range(at, at + _LONG, 64):
            for _ in range(3):
                copy(out, copied, source, copied, 64)
                copied += 64
            for word in range(8):
                crc = _add_word(crc, load64(out, line + 8 * word))
                second = _add_word(second, load64(out, line + 8 * word + _LONG))
                third = _add_word(third, load64(out, line + 8 * word + 2 * _LONG))
        crc, at = _joined(crc, second, third, _PAST_LONG), at + 3 * _LONG
    copy(out, copied, source, copied, len(out) - copied)
    return _masked_after(crc, out, at, len(out))
