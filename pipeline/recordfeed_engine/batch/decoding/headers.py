"""An image's format and size, told by its bytes before any library may allocate for it."""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from recordfeed_engine.batch.decoding.jpeg_kernels import (
    COMPONENTS,
    ENDED,
    FRAME,
    HEIGHT,
    SCANS,
    WIDTH,
)
from recordfeed_engine.batch.decoding.values import BadValue
from recordfeed_engine.core.errors import quoted
from recordfeed_engine.files.reading.inflate import MOST_DEFLATE_RATIO

Format = Literal["JPEG", "PNG", "WebP", "GIF", "BMP"]
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MOST_SCANS = 100  # each is a pass over the whole image, and encoders write about ten
MOST_RUN_LENGTH_PIXELS = 1 << 22  # Pillow expands such a BMP in Python
_PROGRESSIVE_FRAMES, _FIRST_ARITHMETIC_FRAME = (0xC2, 0xCA), 0xC9
PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type


class Header(NamedTuple):
    format: Format
    height: int
    width: int
    held: int = 0  # bytes a pixel that its decoder keeps, beside the pixels
    is_cmyk: bool = False


def read_header(encoded: memoryview, jpeg_facts: Sequence[int]) -> Header:
    start = bytes(encoded[:12])
    try:
        if start.startswith(b"\xff\xd8\xff"):
            header = _jpeg(len(encoded), jpeg_facts)
        elif start.startswith(PNG_SIGNATURE):
            header = _png(encoded)
        elif start.startswith(b"RIFF") and start.endswith(b"WEBP"):
            header = _webp(encoded)
        elif start.startswith((b"GIF87a", b"GIF89a")):
            header = _gif(encoded)
        elif start.startswith(b"BM"):
            header = _bmp(encoded)
        elif start:
            raise BadValue(f"is no JPEG, PNG, WebP, GIF or BMP: it starts with {quoted(start)}")
        else:
            raise BadValue("is empty, and so no image")
    except (struct.error, IndexError):
        raise BadValue("is an image that is cut short") from None
    if header.height < 1 or header.width < 1:
        raise broken(header.format, "it has no pixels")
    return header


def broken(format: Format, why: object) -> BadValue:
    return BadValue(f"is a broken {format}: {why}")


def _jpeg(size: int, facts: Sequence[int]) -> Header:
    height, width = facts[HEIGHT], facts[WIDTH]
    if not facts[ENDED]:
        raise broken("JPEG", "it is cut short")
    if facts[SCANS] > MOST_SCANS:
        raise BadValue(f"is a JPEG of {facts[SCANS]:,} scans, past the limit of {MOST_SCANS}")
    # Huffman coding spends at least a bit on each block of 8 by 8.
    if facts[FRAME] < _FIRST_ARITHMETIC_FRAME and height * width > 8 * 64 * size:
        raise _too_few("JPEG", size, height, width)
    keeps_coefficients = facts[SCANS] > 1 or facts[FRAME] in _PROGRESSIVE_FRAMES
    is_cmyk = facts[COMPONENTS] == 4
    held = 2 * facts[COMPONENTS] * keeps_coefficients + 4 * is_cmyk
    return Header("JPEG", height, width, held, is_cmyk)


def _png(encoded: memoryview) -> Header:
    name, width, height, depth, colour = struct.unpack_from(">4sIIBB", encoded, 12)
    if name != b"IHDR" or depth not in (1, 2, 4, 8, 16):
        raise broken("PNG", "its header is malformed")
    bits = height * width * depth * PNG_CHANNELS.get(colour, 1)
    if bits > 8 * MOST_DEFLATE_RATIO * len(encoded):
        raise _too_few("PNG", len(encoded), height, width)
    return Header("PNG", height, width, held=4)


def _too_few(format: Format, size: int, height: int, width: int) -> BadValue:
    return broken(format, f"its {size:,} bytes are too few for {height:,} by {width:,} pixels")


def _webp(encoded: memoryview) -> Header:
    name, head = struct.unpack_from("<4s4x10s", encoded, 12)
    if name == b"VP8X":
        width, height = (int.from_bytes(side, "little") + 1 for side in (head[4:7], head[7:]))
    elif name == b"VP8L":
        sides = int.from_bytes(head[1:5], "little")
        width, height = (sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1
    else:
        width, height = (side & 0x3FFF for side in struct.unpack("<6xHH", head))
    return Header("WebP", height, width, held=16)  # two canvases, a frame and its copy


def _gif(encoded: memoryview) -> Header:
    """Only the first frame is decoded. As in Pillow, the canvas grows to hold it."""
    width, height, flags = struct.unpack_from("<HHB", encoded, 6)
    at, frames = 13 + _palette_bytes(flags), 0
    while encoded[at] != ord(";"):
        if encoded[at] == ord(","):
            left, top, columns, rows, flags = struct.unpack_from("<4HB", encoded, at + 1)
            if not frames:
                width, height = max(width, left + columns), max(height, top + rows)
            at, frames = at + 11 + _palette_bytes(flags), frames + 1
        elif encoded[at] == ord("!") and (encoded[at + 2] or encoded[at + 1] == 0xFE):
            at += 2
        elif not encoded[at]:
            at += 1  # some encoders end a block twice
            continue
        else:
            raise broken("GIF", f"it has an unknown block at byte {at:,}")
        while encoded[at]:
            at += 1 + encoded[at]
        at += 1
    return Header("GIF", height, width, held=4)


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _bmp(encoded: memoryview) -> Header:
    start, version = struct.unpack_from("<II", encoded, 10)
    if version == 12:
        (width, height, depth), coding = struct.unpack_from("<HH2xH", encoded, 18), 0
    else:
        width, height, depth, coding = struct.unpack_from("<Ii2xHI", encoded, 18)
    height = abs(height)  # negative if the top row comes first
    if coding in (1, 2):
        if height * width > MOST_RUN_LENGTH_PIXELS:
            raise BadValue(f"is a run-length BMP of over {MOST_RUN_LENGTH_PIXELS:,} pixels")
    elif start + height * ((width * depth + 31) // 32 * 4) > len(encoded):
        raise _too_few("BMP", len(encoded), height, width)
    return Header("BMP", height, width)
