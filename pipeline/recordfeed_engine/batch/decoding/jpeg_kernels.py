"""Walks a JPEG's markers, to learn its size and that it is whole before anything is decoded."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import load8, load64, trailing_zeros
from recordfeed_engine.core.native.jit import Bytes, Ints, Table, inline, kernel
from recordfeed_engine.core.native.words import zero_bytes

# The facts that are learnt of a JPEG. FRAME is the marker that says how it is coded, or 0 if it has
# none. HELD is the bytes a pixel that its decoder keeps, beside the pixels.
FRAME, HEIGHT, WIDTH, COMPONENTS, SCANS, HELD, VERDICT, FACTS = range(8)
# The verdicts. An ORDINARY JPEG is whole, gray or in three colours, lossy and Huffman coded.
CUT_SHORT, TOO_MANY_SCANS, TOO_FEW_BYTES, LOSSLESS, UNUSUAL, ORDINARY = range(6)
MOST_SCANS = 100  # each is a pass over the whole image, and encoders write about ten

_FIRST_FRAME, _FIRST_ARITHMETIC_FRAME, _LAST_FRAME, _END, _SCAN = 0xC0, 0xC9, 0xCF, 0xD9, 0xDA
_PROGRESSIVE_FRAMES, _LOSSLESS_FRAME, _NOT_FRAMES = (0xC2, 0xCA), 0xC3, (0xC4, 0xC8, 0xCC)
_FIRST_RESTART, _START = 0xD0, 0xD8


@inline
def _next_marker(data: Bytes, at: int, end: int) -> int:
    """Return the place of the next 0xFF that no 0 follows, or `end`."""
    while at + 9 <= end:
        found = zero_bytes(~load64(data, at)) & ~zero_bytes(load64(data, at + 1))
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
def _walk(data: Bytes, at: int, end: int, facts: Ints) -> bool:
    """Return whether the end marker is reached."""
    while at < end:
        at = _next_marker(data, at, end)
        if at == end:
            return False
        marker = load8(data, at + 1)
        if marker == _END:
            return True
        if not _FIRST_FRAME <= marker < 0xFF or _FIRST_RESTART <= marker <= _START:
            at += 1  # a fill byte, or a marker with no segment
            continue
        if at + 4 > end:
            return False
        is_frame = marker <= _LAST_FRAME and marker not in _NOT_FRAMES
        if is_frame and not facts[FRAME] and at + 10 <= end:
            facts[FRAME], facts[COMPONENTS] = marker, load8(data, at + 9)
            facts[HEIGHT], facts[WIDTH] = _big16(data, at + 5), _big16(data, at + 7)
        facts[SCANS] += marker == _SCAN
        at += 2 + _big16(data, at + 2)  # which passes over a thumbnail's own end, too
    return False


@inline
def _verdict(facts: Ints, size: int) -> int:
    frame, pixels = facts[FRAME], facts[HEIGHT] * facts[WIDTH]
    if facts[SCANS] > MOST_SCANS:
        return TOO_MANY_SCANS
    # Huffman coding spends at least a bit on each block of 8 by 8.
    if frame < _FIRST_ARITHMETIC_FRAME and pixels > 8 * 64 * size:
        return TOO_FEW_BYTES
    if frame == _LOSSLESS_FRAME:
        return LOSSLESS
    is_ordinary = frame < _LOSSLESS_FRAME and pixels > 0 and facts[COMPONENTS] in (1, 3)
    return ORDINARY if is_ordinary else UNUSUAL


@kernel
def survey_jpegs(data: Bytes, starts: Ints, sizes: Ints, facts: Table) -> None:
    """Fill the rows of `facts`, which start as zeros, for the strings that start as a JPEG does."""
    for index in range(len(starts)):
        at, size, own = starts[index], sizes[index], facts[index]
        if size < 3 or _big16(data, at) != 0xFF00 | _START or load8(data, at + 2) != 0xFF:
            continue
        own[VERDICT] = _verdict(own, size) if _walk(data, at + 2, at + size, own) else CUT_SHORT
        keeps_coefficients = own[SCANS] > 1 or own[FRAME] in _PROGRESSIVE_FRAMES
        own[HELD] = 2 * own[COMPONENTS] * keeps_coefficients + 4 * (own[COMPONENTS] == 4)
