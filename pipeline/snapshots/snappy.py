"""Snappy in snapshots: raw blocks, in version 2 each after its big-endian length."""

import cramjam

from pipeline.reading.snappy import MOST_SNAPPY_RATIO, SnappyBlocks, expand

__all__ = ["MOST_SNAPPY_RATIO", "SnappyBlocks", "compress", "expand"]


def compress(data: bytes | memoryview) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))
