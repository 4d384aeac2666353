"""Snappy as TensorFlow and Hadoop store it: raw blocks, each after its big-endian length."""

from collections.abc import Iterator

import cramjam
import numpy as np

from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.files.reading.inflate import MOST_RATIOS, BrokenCompression
from recordfeed_engine.files.storage.base import File

MOST_SNAPPY_RATIO = MOST_RATIOS["SNAPPY"]
_LENGTH = 4
_OUTPUT_PIECE = MIB
_TRUNCATED = "the file is truncated inside a SNAPPY block"


def expand(block: memoryview, admit: Admit) -> memoryview:
    """Decompress one raw block, after `admit` has approved its declared size."""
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
    """An Inflater for TensorFlow's Snappy. `distributed_save` writes blocks of any size."""

    held_bytes = 0

    def __init__(self, file: File, limits: Limits) -> None:
        self._file = file
        self._limits = limits
        self._pending = bytearray()

    def inflate(self, data: Bytes, last: bool) -> Iterator[tuple[Bytes, bool]]:
        out = bytearray()
        self._pending += data.data
        try:
            while (block := self._next_block()) is not None:
                out += block
                if len(out) >= _OUTPUT_PIECE:
                    yield np.frombuffer(out, np.uint8), True
                    out = bytearray()
        except BrokenCompression:
            yield np.frombuffer(out, np.uint8), True
            raise
        yield np.frombuffer(out, np.uint8), False

    def finish(self) -> None:
        if self._pending:
            raise BrokenCompression(_TRUNCATED)

    def _next_block(self) -> memoryview | None:
        """Return the next block decompressed, or None if it has not all arrived."""
        if len(self._pending) < _LENGTH:
            return None
        end = _LENGTH + int.from_bytes(self._pending[:_LENGTH])
        if end > self._file.size:
            raise BrokenCompression("the file is truncated or damaged: a SNAPPY block is longer")
        self._admit(end)
        if end > len(self._pending):
            return None
        block = expand(memoryview(self._pending[_LENGTH:end]), self._admit)
        del self._pending[:end]
        return block

    def _admit(self, size: int) -> None:
        self._limits.check(
            "max_record_bytes", size, "bytes in a SNAPPY block", file=self._file.path
        )


class HadoopBlocks(SnappyBlocks):
    """An Inflater for Hadoop's Snappy, in which each group of blocks follows its plain size."""

    _left_in_group = 0

    def finish(self) -> None:
        if self._pending or self._left_in_group:
            raise BrokenCompression(_TRUNCATED)

    def _next_block(self) -> memoryview | None:
        while not self._left_in_group:
            if len(self._pending) < _LENGTH:
                return None
            self._left_in_group = int.from_bytes(self._pending[:_LENGTH])
            del self._pending[:_LENGTH]
        if (block := super()._next_block()) is not None:
            self._left_in_group -= len(block)
            if self._left_in_group < 0:
                raise BrokenCompression("a SNAPPY block is damaged: it outgrows its declared size")
        return block
