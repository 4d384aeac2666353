"""An image's format and size, told by its bytes before any library may allocate for it."""

import re
import struct
from typing import Literal, NamedTuple

from recordfeed_engine.batch.decoding import jpeg_kernels
from recordfeed_engine.batch.decoding.jpeg_kernels import (
    COMPONENTS,
    HEIGHT,
    HELD,
    MOST_SCANS,
    SCANS,
    VERDICT,
    WIDTH,
)
from recordfeed_engine.batch.decoding.values import BadValue
from recordfeed_engine.core.errors import quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.files.reading.inflate import MOST_DEFLATE_RATIO

Format = Literal["JPEG", "PNG", "WebP", "GIF", "BMP"]
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MOST_RUN_LENGTH_PIXELS = 1 << 22  # Pillow expands such a BMP in Python
PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type
_CONVERT = "which cannot be decoded here; store it as PNG or JPEG, or leave out decode"
# What people store by mistake where an image is expected, by how it starts.
_OTHER_CONTENTS = {
    rb"II[*+]\x00|MM\x00[*+]": f"a TIFF, {_CONVERT}",
    rb"....ftyp(avi[fs]|hei[cx]|mif1)": f"an AVIF or HEIC image, {_CONVERT}",
    rb"\x00\x00\x00\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a": f"JPEG 2000 or XL, {_CONVERT}",
    rb"\s*(/9j/|_9j_|iVBORw0KGg|R0lGOD|UklGR|Qk[0-3]....AAAAA|SUkqA|TU0AK|data:image/)": (
        "base64 text, not an image's bytes; decode the base64 before writing the records"
    ),
    rb"\x1f\x8b\x08|\x78[\x01\x9c\xda]": "compressed with gzip or zlib; set decode.inflate",
}


class Header(NamedTuple):
    format: Format
    height: int
    width: int
    held: int = 0  # bytes a pixel that its decoder keeps, beside the pixels
    is_cmyk: bool = False
    suits_libjpeg: bool = False  # which cannot crop a lossless JPEG


def read_header(encoded: memoryview, jpeg_facts: Ints) -> Header:
    start = bytes(encoded[:12])
    try:
        if start.startswith(b"\xff\xd8\xff"):
            header = _jpeg(len(encoded), jpeg_facts.tolist())
        elif start.startswith(PNG_SIGNATURE):
            header = _png(encoded)
        elif start.startswith(b"RIFF") and start.endswith(b"WEBP"):
            header = _webp(encoded)
        elif start.startswith((b"GIF87a", b"GIF89a")):
            header = _gif(encoded)
        elif start.startswith(b"BM"):
            header = _bmp(encoded)
        else:
            raise BadValue(_why_no_image(start))
    except (struct.error, IndexError):
        raise BadValue("is an image that is cut short") from None
    if header.height < 1 or header.width < 1:
        raise broken(header.format, "it has no pixels")
    return header


def broken(format: Format, why: object) -> BadValue:
    return BadValue(f"is a broken {format}: {why}")


def _why_no_image(start: bytes) -> str:
    if not start:
        return "is empty, and so no image"
    for signature, contents in _OTHER_CONTENTS.items():
        if re.match(signature, start, re.DOTALL):
            return f"is {contents}"
    return f"is no JPEG, PNG, WebP, GIF or BMP: it starts with {quoted(start)}"


def _jpeg(size: int, facts: list[int]) -> Header:
    height, width, verdict = facts[HEIGHT], facts[WIDTH], facts[VERDICT]
    if verdict == jpeg_kernels.CUT_SHORT:
        raise broken("JPEG", "it is cut short")
    if verdict == jpeg_kernels.TOO_MANY_SCANS:
        raise BadValue(f"is a JPEG of {facts[SCANS]:,} scans, past the limit of {MOST_SCANS}")
    if verdict == jpeg_kernels.TOO_FEW_BYTES:
        raise _too_few("JPEG", size, height, width)
    is_cmyk, is_lossy = facts[COMPONENTS] == 4, verdict != jpeg_kernels.LOSSLESS
    return Header("JPEG", height, width, facts[HELD], is_cmyk, suits_libjpeg=is_lossy)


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
    # Some encoders leave out the trailer, which says that no more frames follow.
    while not (frames and at == len(encoded)) and encoded[at] != ord(";"):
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
