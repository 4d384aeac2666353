"""Walks a JPEG's markers, to learn its size and that it is whole before anything is decoded."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import (
    load8,
    load64,
    signed,
    trailing_zeros,
    wrapping_add,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, Table, inline, kernel

# What is learnt of a JPEG. FRAME is the marker that says how it is coded, or 0 if it has none.
FRAME, HEIGHT, WIDTH, COMPONENTS, SCANS, ENDED, FACTS = range(7)
_FIRST_FRAME, _LAST_FRAME, _END, _SCAN = 0xC0, 0xCF, 0xD9, 0xDA
_FIRST_RESTART, _START = 0xD0, 0xD8
_NOT_FRAMES = (0xC4, 0xC8, 0xCC)
_LOW_BITS, _TOP_BITS = 0x7F7F7F7F7F7F7F7F, signed(0x8080808080808080)


@inline
def _nonzero(word: int) -> int:
    """The top bit of each byte that is not 0."""
    return (wrapping_add(word & _LOW_BITS, _LOW_BITS) | word) & _TOP_BITS


@inline
def _next_marker(data: Bytes, at: int, end: int) -> int:
    """The place of the next 0xFF that no 0 follows, or `end`."""
    while at + 9 <= end:
        found = ~_nonzero(~load64(data, at)) & _nonzero(load64(data, at + 1))
        if found:
            return at + (trailing_zeros(found) >> 3)
        at += 8
    while at + 2 <= end:
        if load8(data, at) == 0xFF and load8(data, at + 1):
            return at
        at += 1
    return end


@inline
def _big16(data: Bytes, at: int) -> int:
    return load8(data, at) << 8 | load8(data, at + 1)


@inline
def _walk(data: Bytes, at: int, end: int, facts: Ints) -> None:
    while at < end:
        at = _next_marker(data, at, end)
        if at == end:
            return
        marker = load8(data, at + 1)
        if marker == _END:
            facts[ENDED] = 1
            return
        if not _FIRST_FRAME <= marker < 0xFF or _FIRST_RESTART <= marker <= _START:
            at += 1  # a fill byte, or a marker with no segment
            continue
        if at + 4 > end:
            return
        is_frame = marker <= _LAST_FRAME and marker not in _NOT_FRAMES
        if is_frame and not facts[FRAME] and at + 10 <= end:
            facts[FRAME], facts[COMPONENTS] = marker, load8(data, at + 9)
            facts[HEIGHT], facts[WIDTH] = _big16(data, at + 5), _big16(data, at + 7)
        facts[SCANS] += marker == _SCAN
        at += 2 + _big16(data, at + 2)  # which passes over a thumbnail's own end, too


@kernel
def survey_jpegs(data: Bytes, starts: Ints, sizes: Ints, facts: Table) -> None:
    """Fills the rows, zero until now, of the strings that start as a JPEG does."""
    for index in range(len(starts)):
        at = starts[index]
        if sizes[index] > 2 and _big16(data, at) == 0xFF00 | _START:
            _walk(data, at + 2, at + sizes[index], facts[index])
