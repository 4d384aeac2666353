"""TFRecord's masked CRC-32C, for use inside kernels."""

import numpy as np

from recordfeed_engine.core.native.intrinsics import cast_int, crc32c_instruction, load8, load64
from recordfeed_engine.core.native.jit import TARGET, Bytes, Table, inline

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
def _add_stretches(crc: int, data: Bytes, at: int, stretch: int, past_stretch: Table) -> int:
    second = third = 0
    for word in range(at, at + stretch, 8):
        crc = _add_word(crc, load64(data, word))
        second = _add_word(second, load64(data, word + stretch))
        third = _add_word(third, load64(data, word + 2 * stretch))
    return _moved(_moved(crc, past_stretch) ^ second, past_stretch) ^ third


@inline
def masked_crc(data: Bytes, at: int, end: int) -> int:
    crc = _LOW_HALF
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
