"""Tells a file's compression from its first bytes, and undoes it."""

from collections.abc import Iterator
from typing import Any, Protocol, cast

import numpy as np
from zlib_ng import zlib_ng

from pipeline.native.jit import Bytes
from pipeline.reading.framing import starts_with_frame
from pipeline.runtime.limits import KIB

_DeflateError = cast(type[Exception], zlib_ng.error)
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
# Reads are multiples of this and zlib is fed one at a time. It then sees the same calls however
# a file is read, so the same records survive the same damage.
READ_UNIT = 64 * KIB
_OUTPUT_PIECE = 512 * KIB
MOST_DEFLATE_RATIO = 1032


class BrokenCompression(Exception):
    """Raised once everything before the damage has been given out."""


class Inflater(Protocol):
    def inflate(self, data: Bytes) -> Iterator[tuple[Bytes, bool]]:
        """Yield bounded pieces, at least one, each with whether this input holds more."""

    def finish(self) -> None:
        """The file has ended: raise if it should not have."""


def detect_compression(head: Bytes) -> str | None:
    """`""` for a plain file, None if it is nothing known.

    The checksum comes first, since a plain record's length can spell either magic number.
    """
    if starts_with_frame(head):
        return ""
    magic = head[:3].tobytes()
    if magic == b"\x1f\x8b\x08":
        return "GZIP"
    if len(magic) > 1 and magic[0] & 0x8F == 8 and int.from_bytes(magic[:2]) % 31 == 0:
        return "ZLIB"
    return None


def inflater_for(compression: str | None) -> Inflater:
    return _Deflate(compression) if compression else _Plain()


class _Plain:
    def inflate(self, data: Bytes) -> Iterator[tuple[Bytes, bool]]:
        yield data, False

    def finish(self) -> None:
        pass


class _Deflate:
    """Any number of gzip or zlib members, with or without zero padding after them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._member: Any = None

    def inflate(self, data: Bytes) -> Iterator[tuple[Bytes, bool]]:
        pieces: list[bytes] = []
        for start in range(0, len(data), READ_UNIT):
            rest, more = data[start : start + READ_UNIT], True
            while more:
                if sum(map(len, pieces)) >= max(len(data), READ_UNIT):
                    yield _joined(pieces), True
                piece, used, failure = self._step(rest)
                pieces.append(piece)
                if failure:
                    yield _joined(pieces), True
                    raise BrokenCompression(f"the {self._name} stream is damaged ({failure})")
                rest = rest[used:]
                more = len(rest) > 0 or len(piece) == _OUTPUT_PIECE
        yield _joined(pieces), False

    def finish(self) -> None:
        if self._member:
            raise BrokenCompression(f"the file is truncated inside its {self._name} stream")

    def _step(self, data: Bytes) -> tuple[bytes, int, str | None]:
        """Returns the output, the input used, and what is wrong, if anything is."""
        if not self._member:
            if not len(data) or not data[0]:
                return b"", int(data.astype(bool).argmax()) if data.any() else len(data), None
            self._member = zlib_ng.decompressobj(_WINDOW_BITS[self._name])
        member, before = self._member, self._member.copy()
        try:
            output = member.decompress(data, _OUTPUT_PIECE)
        except _DeflateError as error:
            return _salvage(before, data), len(data), str(error).rpartition(": ")[2]
        if member.eof:
            self._member = None
        return output, len(data) - len(member.unused_data or member.unconsumed_tail), None


def _joined(pieces: list[bytes]) -> Bytes:
    """Empties the list."""
    joined = b"".join(pieces)
    pieces.clear()
    return np.frombuffer(joined, np.uint8)


def _salvage(member: Any, data: Bytes) -> bytes:
    """A failing call drops its output. Go again byte by byte, to keep the records in it."""
    pieces = []
    try:
        for at in range(len(data)):
            pieces.append(member.decompress(data[at : at + 1]))
    except _DeflateError:
        pass
    return b"".join(pieces)
