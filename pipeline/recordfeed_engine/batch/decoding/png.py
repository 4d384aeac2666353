"""Checks a PNG, and reads the plain ones.

Pillow would not check the pixels' checksums, would take a stream that ends early for black rows,
and would inflate text and colour profiles. It also takes longer to open a small image than this
takes to decode it.
"""

import struct
from typing import cast

import numpy as np
from zlib_ng import zlib_ng

from recordfeed_engine.batch.decoding import png_kernels
from recordfeed_engine.batch.decoding.headers import PNG_CHANNELS, PNG_SIGNATURE, Header, broken
from recordfeed_engine.core.tensors.types import Array

_DeflateError = cast(type[Exception], zlib_ng.error)
_PLAIN_COLOURS = (0, 2, 6)  # gray, RGB and RGBA
# Each of an interlaced image's passes: its first row and column, and its steps down and across.
_PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
_PASSES += [(1, 0, 2, 1)]


def read_png(encoded: memoryview, header: Header) -> Array | bytes:
    """Pixels as `[height, width, channels]` if they are stored so, in bytes. Otherwise, for
    Pillow, the file without the chunks that have no bearing on them."""
    chunks = _checked_chunks(encoded)
    depth, colour, interlaced = struct.unpack_from("BB2x?", encoded, 24)
    channels = PNG_CHANNELS.get(colour, 1)
    size = _filtered_size(header, depth * channels, interlaced)
    stream = b"".join([chunk[8:-4] for name, chunk in chunks if name == b"IDAT"])
    try:
        rows = zlib_ng.decompressobj().decompress(stream, size)
    except _DeflateError as error:
        raise broken("PNG", error) from None
    if len(rows) < size:
        raise broken("PNG", "its pixels end early")
    has_clear_colour = any(name == b"tRNS" for name, _ in chunks)
    if depth != 8 or colour not in _PLAIN_COLOURS or interlaced or has_clear_colour:
        return b"".join([PNG_SIGNATURE, *(chunk for _, chunk in chunks)])
    out = np.zeros((1 + header.height, header.width, channels), np.uint8)
    filtered = np.frombuffer(rows, np.uint8)
    if not png_kernels.unfilter(filtered, header.width * channels, channels, out.reshape(-1)):
        raise broken("PNG", "a row has an unknown filter")
    return out[1:]


def _checked_chunks(encoded: memoryview) -> list[tuple[bytes, memoryview]]:
    chunks, at, name = [], len(PNG_SIGNATURE), b""
    while name != b"IEND":
        try:
            size, name = struct.unpack_from(">I4s", encoded, at)
            [checksum] = struct.unpack_from(">I", encoded, at + 8 + size)
        except struct.error:
            raise broken("PNG", "it is cut short") from None
        is_optional = name.isalpha() and name[:1].islower()
        if name == b"tRNS" or not is_optional:
            if zlib_ng.crc32(encoded[at + 4 : at + 8 + size]) != checksum:
                raise broken("PNG", f"the chunk at byte {at:,} fails its checksum")
            chunks.append((name, encoded[at : at + 12 + size]))
        at += 12 + size
    return chunks


def _filtered_size(header: Header, bits: int, interlaced: bool) -> int:
    size = 0
    for top, left, down, across in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, header.width, across)):
            size += len(range(top, header.height, down)) * (1 + (columns * bits + 7) // 8)
    return size
