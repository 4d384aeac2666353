"""Writes a string tensor as JSON."""

from __future__ import annotations

import string

import numpy as np

from recordfeed_engine.core.native.intrinsics import load8, store8
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel


def _ascii(text: str) -> Bytes:
    return np.frombuffer(text.encode(), np.uint8)


_BASE64 = _ascii(string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/")
_HEX, _BEFORE_HEX, _BEFORE_BASE64 = _ascii("0123456789abcdef"), _ascii("\\u"), _ascii('{"b64":"')
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _END_OBJECT, _EQUALS = b'"\\,[]}='
_SHORT_ESCAPES = np.zeros(128, np.uint8)
_SHORT_ESCAPES[list(b'"\\\n\r\t')] = list(b'"\\nrt')


@inline
def _is_utf8(data: Bytes, at: int, end: int) -> bool:
    while at < end:
        lead = load8(data, at)
        at += 1
        if lead < 0x80:
            continue
        more = 1 + (lead >= 0xE0) + (lead >= 0xF0)
        if not 0xC2 <= lead <= 0xF4 or at + more > end:
            return False
        point = lead & 0x3F >> more
        for _ in range(more):
            if load8(data, at) >> 6 != 2:
                return False
            point = point << 6 | load8(data, at) & 0x3F
            at += 1
        if point < (0x80, 0x800, 0x10000)[more - 1] or point > 0x10FFFF or point >> 11 == 0x1B:
            return False  # overlong, past Unicode's end, or a surrogate
    return True


@inline
def _put(out: MutableBytes, to: int, byte: int) -> int:
    if to < len(out):
        store8(out, to, byte)
    return to + 1


@inline
def _put_escape(out: MutableBytes, to: int, point: int) -> int:
    for letter in _BEFORE_HEX:
        to = _put(out, to, letter)
    for shift in (12, 8, 4, 0):
        to = _put(out, to, _HEX[point >> shift & 15])
    return to


@inline
def _put_text(data: Bytes, at: int, end: int, out: MutableBytes, to: int) -> int:
    """JSON allows U+0085, U+2028 and U+2029 as they are, but some readers end a line there."""
    to = _put(out, to, _QUOTE)
    while at < end:
        byte = load8(data, at)
        at += 1
        if byte < 0x80 and _SHORT_ESCAPES[byte]:
            to = _put(out, _put(out, to, _BACKSLASH), _SHORT_ESCAPES[byte])
        elif byte < 0x20:
            to = _put_escape(out, to, byte)
        elif byte == 0xC2 and load8(data, at) == 0x85:
            to, at = _put_escape(out, to, 0x85), at + 1
        elif byte == 0xE2 and load8(data, at) == 0x80 and load8(data, at + 1) | 1 == 0xA9:
            to, at = _put_escape(out, to, 0x2028 | load8(data, at + 1) & 1), at + 2
        else:
            to = _put(out, to, byte)
    return _put(out, to, _QUOTE)


@inline
def _put_base64(data: Bytes, at: int, end: int, out: MutableBytes, to: int) -> int:
    for letter in _BEFORE_BASE64:
        to = _put(out, to, letter)
    for group in range(at, end, 3):
        bits = 0
        for position in range(group, group + 3):
            bits = bits << 8 | (load8(data, position) if position < end else 0)
        for digit in range(4):
            to = _put(
                out, to, _BASE64[bits >> 18 - 6 * digit & 63] if digit <= end - group else _EQUALS
            )
    return _put(out, _put(out, to, _QUOTE), _END_OBJECT)


@kernel
def strings_to_json(data: Bytes, sizes: Ints, list_sizes: Ints, out: MutableBytes) -> int:
    """Returns the size of the text, and writes as much as fits.

    `list_sizes` holds how many strings one list has, for each level of nesting.
    """
    at = to = 0
    for index in range(len(sizes)):
        if index:
            to = _put(out, to, _COMMA)
        for size in list_sizes:
            if index % size == 0:
                to = _put(out, to, _OPEN)
        if _is_utf8(data, at, at + sizes[index]):
            to = _put_text(data, at, at + sizes[index], out, to)
        else:
            to = _put_base64(data, at, at + sizes[index], out, to)
        at += sizes[index]
        for size in list_sizes:
            if (index + 1) % size == 0:
                to = _put(out, to, _CLOSE)
    return to
