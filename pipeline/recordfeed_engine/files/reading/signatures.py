"""Tells a compressed file's codec from its first bytes."""

import re

import numpy as np

from recordfeed_engine.files.reading.kernels import HEADER, starts_with_frame

_MAGIC = {
    "GZIP": re.compile(rb"\x1f\x8b\x08"),
    "BZIP2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    # A file may begin with a skippable frame, as pzstd's do.
    "ZSTD": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_EMPTY_HADOOP_FILE = bytes(4)
_LITERAL, _SHORT_COPY, _COPY, _FAR_COPY = range(4)
_LONGEST_IN_TAG = 60  # a longer literal has its length in the bytes after its tag


def codec_of(head: bytes) -> str | None:
    for name, magic in _MAGIC.items():
        if magic.match(head):
            return name
    if len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "ZLIB"
    # Snappy has no magic number: one length comes before TensorFlow's block, and two in Hadoop.
    if _expands_to_frame(head[4:]):
        return "SNAPPY"
    if head == _EMPTY_HADOOP_FILE or _expands_to_frame(head[8:]):
        return "HADOOP_SNAPPY"
    return None


def _expands_to_frame(block: bytes) -> bool:
    """Follows a Snappy block as far as a record's header. The library needs the whole block."""
    at = next((index + 1 for index, byte in enumerate(block[:5]) if byte < 0x80), len(block))
    out = bytearray()
    while len(out) < HEADER and at < len(block):
        tag, at = block[at], at + 1
        kind, size = tag & 3, (tag >> 2) + 1
        if kind == _LITERAL:
            if (width := size - _LONGEST_IN_TAG) > 0:
                size, at = int.from_bytes(block[at : at + width], "little") + 1, at + width
            out += block[at : at + size]
            at += size
            continue
        width = {_SHORT_COPY: 1, _COPY: 2, _FAR_COPY: 4}[kind]
        distance, at = int.from_bytes(block[at : at + width], "little"), at + width
        if kind == _SHORT_COPY:
            size, distance = (tag >> 2 & 7) + 4, tag >> 5 << 8 | distance
        if not 0 < distance <= len(out):
            return False
        for _ in range(size):
            out.append(out[-distance])
    return starts_with_frame(np.frombuffer(out, np.uint8))
