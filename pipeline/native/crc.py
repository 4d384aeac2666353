"""TFRecord's masked CRC-32C, for use inside kernels."""

import numpy as np

from pipeline.native.intrinsics import cast_int, crc32c_instruction, load8, load64
from pipeline.native.jit import TARGET, Bytes, Table, inline

_POLYNOMIAL = 0x82F63B78
_LOW_HALF = 0xFFFFFFFF
# The instruction takes three cycles but can start every cycle, so long inputs run three
# stretches of this many bytes side by side.
_STRETCH = 1024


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
_PAST_STRETCH = _after_zeros(np.arange(256) << np.arange(0, 32, 8)[:, None], _STRETCH)


@inline
def _crc32c_table(crc: int, word: int) -> int:
    word ^= crc
    crc = 0
    for position in range(8):
        crc ^= _SLICES[position, (word >> 8 * position) & 0xFF]
    return crc


_add_word = crc32c_instruction if "+crc32" in TARGET[2].split(",") else _crc32c_table


@inline
def _past_stretch(crc: int) -> int:
    moved = 0
    for position in range(4):
        moved ^= _PAST_STRETCH[position, (crc >> 8 * position) & 0xFF]
    return moved


@inline
def masked_crc(data: Bytes, at: int, end: int) -> int:
    crc = _LOW_HALF
    while at + 3 * _STRETCH <= end:
        second = third = 0
        for word in range(at, at + _STRETCH, 8):
            crc = _add_word(crc, load64(data, word))
            second = _add_word(second, load64(data, word + _STRETCH))
            third = _add_word(third, load64(data, word + 2 * _STRETCH))
        crc = _past_stretch(_past_stretch(crc) ^ second) ^ third
        at += 3 * _STRETCH
    while at + 8 <= end:
        crc = _add_word(crc, load64(data, at))
        at += 8
    while at < end:
        crc = cast_int(_BYTE[(crc ^ load8(data, at)) & 0xFF]) ^ (crc >> 8)
        at += 1
    crc ^= _LOW_HALF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _LOW_HALF
