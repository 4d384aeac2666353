"""One shard's file, plain or compressed."""

import struct
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path

from zlib_ng import zlib_ng

from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.machine import usable_cpus

_BLOCK_BYTES = MIB
_LAST_BLOCK = b"\x03\x00"  # an empty deflate block that is marked as the last
# gzip's header holds no time and no system, so that the same records give the same bytes.
_HEADERS = {"GZIP": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "ZLIB": b"\x78\x9c"}


class PlainFile:
    """It keeps no buffer, which a forked child might otherwise write a second time."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self._file.write(data) :]

    def finish(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        self._file.close()


class DeflatedFile(PlainFile):
    """One gzip or zlib stream, whose blocks are compressed apart from each other on many cores."""

    def __init__(self, path: Path, codec: str, threads: Executor) -> None:
        super().__init__(path)
        self._is_gzip = codec == "GZIP"
        self._threads = threads
        self._most_under_way = 2 * usable_cpus()
        self._under_way: deque[Future[bytes]] = deque()
        self._block = bytearray()
        self._add_to_checksum = zlib_ng.crc32 if self._is_gzip else zlib_ng.adler32
        self._checksum = self._add_to_checksum(b"")
        self._size = 0
        super().write(memoryview(_HEADERS[codec]))

    def write(self, data: memoryview) -> None:
        while data:
            room = _BLOCK_BYTES - len(self._block)
            self._block += data[:room]
            data = data[room:]
            if len(self._block) == _BLOCK_BYTES:
                self._start_block()
                self._store_blocks(leaving=self._most_under_way)

    def finish(self) -> None:
        self._start_block()
        self._store_blocks(leaving=0)
        if self._is_gzip:
            trailer = struct.pack("<II", self._checksum, self._size % (1 << 32))
        else:
            trailer = struct.pack(">I", self._checksum)
        super().write(memoryview(_LAST_BLOCK + trailer))
        super().finish()

    def _start_block(self) -> None:
        block, self._block = self._block, bytearray()
        self._checksum = self._add_to_checksum(block, self._checksum)
        self._size += len(block)
        self._under_way.append(self._threads.submit(_deflate, block))

    def _store_blocks(self, leaving: int) -> None:
        while len(self._under_way) > leaving:
            super().write(memoryview(self._under_way.popleft().result()))


def _deflate(block: bytearray) -> bytes:
    """The flush ends the block on a whole byte, so that the next can simply follow it."""
    compressor = zlib_ng.compressobj(wbits=-zlib_ng.MAX_WBITS)
    return compressor.compress(block) + compressor.flush(zlib_ng.Z_SYNC_FLUSH)
