"""Compresses as other programs do, with none of the product's code."""

import bz2
import sys

import cramjam

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 256 << 10


def _pieces(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


def tensorflow_snappy(data):
    blocks = (bytes(cramjam.snappy.compress_raw(piece)) for piece in _pieces(data, _BLOCK))
    return b"".join(len(block).to_bytes(4) + block for block in blocks)


def hadoop_snappy(data):
    """A write that is larger than Hadoop's buffer is one group of several blocks."""
    groups = _pieces(data, 3 * _BLOCK)
    return b"".join(len(group).to_bytes(4) + tensorflow_snappy(group) for group in groups)


CODECS = {
    "BZIP2": bz2.compress,
    "ZSTD": zstd.compress,
    "SNAPPY": tensorflow_snappy,
    "HADOOP_SNAPPY": hadoop_snappy,
}
