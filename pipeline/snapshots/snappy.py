"""Snappy as TensorFlow stores it: raw blocks, in version 2 each after its big-endian length."""

from collections.abc import Iterator

import cramjam
import numpy as np

from pipeline.native.jit import Bytes
from pipeline.reading.inflate import BrokenCompression
from pipeline.runtime.limits import MIB, Limits
from pipeline.storage.base import File
from pipeline.tensors.records import Admit

MOST_SNAPPY_RATIO = 22  # three bytes can stand for 64
_OUTPUT_PIECE = MIB


def compress(data: bytes | memoryview) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))


def expand(block: memoryview, admit: Admit) -> memoryview:
    try:
        size = cramjam.snappy.decompress_raw_len(block)
        if not len(block) or size > MOST_SNAPPY_RATIO * len(block):
            raise BrokenCompression("a SNAPPY block is damaged: it declares an impossible size")
        admit(size)
        out = bytearray(size)
        cramjam.snappy.decompress_raw_into(block, out)
    except cramjam.DecompressionError:
        raise BrokenCompression("a SNAPPY block is damaged") from None
    return memoryview(out)


class SnappyBlocks:
    """An Inflater. A block may have any size, as those of `distributed_save` do."""

    def __init__(self, file: File, limits: Limits) -> None:
        self._file = file
        self._limits = limits
        self._pending = bytearray()

    def inflate(self, data: Bytes) -> Iterator[tuple[Bytes, bool]]:
        pending, out = self._pending, bytearray()
        pending += data.data
        try:
            while (end := 4 + int.from_bytes(pending[:4])) <= len(pending):
                if len(out) >= _OUTPUT_PIECE:
                    yield np.frombuffer(out, np.uint8), True
                    out = bytearray()
                out += expand(memoryview(pending[4:end]), self._admit)
                del pending[:end]
            if len(pending) >= 4:
                if end > self._file.size:
                    raise BrokenCompression("the file is truncated, or is no snapshot's data")
                self._admit(end)
        except BrokenCompression:
            yield np.frombuffer(out, np.uint8), True
            raise
        yield np.frombuffer(out, np.uint8), False

    def finish(self) -> None:
        if self._pending:
            raise BrokenCompression("the file is truncated inside a SNAPPY block")

    def _admit(self, size: int) -> None:
        self._limits.check(
            "max_record_bytes", size, "bytes in a SNAPPY block", file=self._file.path
        )
