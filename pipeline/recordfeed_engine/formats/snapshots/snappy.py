"""Snappy in snapshots: raw blocks, in version 2 each after its big-endian length."""

import cramjam


def compress(data: bytes | memoryview) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))
