"""Detects a file's compression from its first bytes, and decompresses it."""

import bz2
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.native.jit import Bytes, MutableBytes
from recordfeed_engine.files.reading.deflate_stream import DeflateStream, Inflated
from recordfeed_engine.files.reading.kernels import starts_with_frame
from recordfeed_engine.files.reading.signatures import codec_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_DEFLATE_RATIO = 1032
# The most times its size that a file can inflate to, by the codec's own format.
MOST_RATIOS = {
    "": 1,
    "GZIP": MOST_DEFLATE_RATIO,
    "ZLIB": MOST_DEFLATE_RATIO,
    "BZIP2": 5_000_000,
    "ZSTD": 32_768,
    "SNAPPY": 22,
    "HADOOP_SNAPPY": 22,
}
COMPRESSIONS = tuple(MOST_RATIOS)

_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
# Reads are multiples of this size, and bzip2 and zstd are given one such unit at a time. They
# therefore get the same calls however a file is read, and the same records survive damage.
READ_UNIT = 64 * KIB
_OUTPUT_PIECE = 512 * KIB
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "BZIP2": bz2.BZ2Decompressor,
    "ZSTD": zstd.ZstdDecompressor,
}
_BZIP2_TABLES, _LARGEST_ZSTD_WINDOW = 4 * MIB, 128 * MIB
_SINGLE_SEGMENT = 0x20  # such a frame's window is all of its output
_ZSTD_NEEDS = {"too much memory": "a window over 128 MiB", "Dictionary mismatch": "a dictionary"}


class BrokenCompression(Exception):
    """The compressed stream is damaged. All output before the damage has been yielded."""


class UnreadCompression(Exception):
    """The stream may be sound, but uses an unsupported feature, such as a zstd dictionary."""


class Inflater(Protocol):
    held_bytes: int
    """The memory that its codec keeps between calls, where that is more than a little."""

    def inflate(self, data: Bytes, last: bool) -> Iterator[tuple[Bytes, bool]]:
        """Yield one or more pieces of bounded size, each with whether more will follow."""

    def finish(self) -> None:
        """Call this at the file's end. It raises if the compressed stream is incomplete."""


def detect_compression(head: Bytes) -> str | None:
    """Return the codec's name, an empty string for plain TFRecord, or None if it is neither.

    The checksum is tried first, since a plain record's length can spell a magic number.
    """
    return "" if starts_with_frame(head) else codec_of(head[:READ_UNIT].tobytes())


def inflater_for(compression: str) -> Inflater:
    """Return an inflater for any codec but Snappy, which `snappy.py` handles."""
    if compression in _DECOMPRESSORS:
        return _Bzip2OrZstd(compression)
    return _Deflate(compression) if compression else _Plain()


class _Plain:
    held_bytes = 0

    def inflate(self, data: Bytes, last: bool) -> Iterator[tuple[Bytes, bool]]:
        yield data, False

    def finish(self) -> None:
        pass


class _Bzip2OrZstd:
    """Inflates any number of bzip2 streams or zstd frames, which zeros may follow.

    A failing call drops its output and cannot be repeated. So the library is always given whole
    READ_UNITs, and the same output is lost however the file was read.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._member: Any = None
        self._waiting = b""
        self.held_bytes = self._most_held = 0

    def inflate(self, data: Bytes, last: bool) -> Iterator[tuple[Bytes, bool]]:
        stored = self._waiting + data.tobytes()
        usable = len(stored) if last else len(stored) // READ_UNIT * READ_UNIT
        self._waiting = stored[usable:]
        pieces: list[bytes] = []
        size = 0
        try:
            for start in range(0, usable, READ_UNIT):
                for piece in self._expand(stored[start : start + READ_UNIT]):
                    pieces.append(piece)
                    if (size := size + len(piece)) >= _OUTPUT_PIECE:
                        yield _joined(pieces), True
                        size = 0
        except (OSError, zstd.ZstdError) as error:
            yield _joined(pieces), True
            raise self._explained(str(error).rpartition(": ")[2]) from None
        yield _joined(pieces), False

    def finish(self) -> None:
        if self._member:
            raise _truncated(self._name)

    def _expand(self, unit: bytes) -> Iterator[bytes]:
        while self._member or (unit := unit.lstrip(b"\0")):
            if not self._member:
                self._member = _DECOMPRESSORS[self._name]()
                self._most_held = _zstd_window(unit) if self._name == "ZSTD" else _BZIP2_TABLES
            member = self._member
            yield (piece := member.decompress(unit, READ_UNIT))
            self.held_bytes = min(self.held_bytes + len(piece), self._most_held)
            unit = b""
            if member.eof:
                self._member, unit = None, member.unused_data
            elif member.needs_input and len(piece) < READ_UNIT:
                return

    def _explained(self, failure: str) -> Exception:
        for symptom, need in _ZSTD_NEEDS.items():
            if symptom in failure:
                return UnreadCompression(f"compressed with ZSTD and {need}")
        return _damaged(self._name, failure)


class _Deflate:
    """Any number of gzip or zlib members, with or without zero padding after them."""

    held_bytes = 0

    def __init__(self, name: str) -> None:
        self._name = name
        self._member: DeflateStream | None = None

    def inflate(self, data: Bytes, last: bool) -> Iterator[tuple[Bytes, bool]]:
        # The reader pool reads a small file again if it does not inflate to a single piece.
        size, has_more = max(len(data), _OUTPUT_PIECE), True
        while has_more:
            out = np.empty(size, np.uint8)
            data, written, damage = self._fill(data, out)
            has_more = written == size
            # A short piece must not keep more memory alive than it is counted for. Shrinking it in
            # place is safe, since `_fill` has left no view of it.
            out.resize(written, refcheck=False)
            yield out, has_more or bool(damage)
            if damage:
                raise _damaged(self._name, damage)

    def finish(self) -> None:
        if self._member:
            raise _truncated(self._name)

    def _fill(self, data: Bytes, out: MutableBytes) -> tuple[Bytes, int, str | None]:
        """Returns the unused input, the bytes written, and what is wrong, if anything is."""
        written = 0
        while written < len(out):
            if not self._member:
                if not len(data := _after_zeros(data)):
                    break
                self._member = DeflateStream.starting(_WINDOW_BITS[self._name])
            before, room = self._member.copy(), out[written:]
            used, more, has_ended, damage = _inflate(self._member, data, room)
            if damage:
                return data, written + _before_damage(before, data[:used], room), damage
            data, written = data[used:], written + more
            if not has_ended:
                break
            self._member = None
        return data, written, None


def _after_zeros(data: Bytes) -> Bytes:
    if len(data) and not data[0]:
        return data[data.astype(bool).argmax() :] if data.any() else data[:0]
    return data


def _inflate(member: DeflateStream, data: Bytes, out: MutableBytes) -> Inflated:
    """If `out` fills up within one byte's output, this also tells whether the rest of it fails."""
    result = member.inflate(data, out)
    if result.written < len(out) or result.has_ended or result.damage:
        return result
    rest = member.copy().inflate(data[:0], np.empty(READ_UNIT, np.uint8))
    return result._replace(damage=rest.damage)


def _before_damage(member: DeflateStream, data: Bytes, out: MutableBytes) -> int:
    """Inflate again only the bytes before the one that fails, and return the output's size.

    That is the same however the input was cut, and stored cursors count on those very records.
    """
    while (attempt := _inflate(member.copy(), data, out)).damage and len(data):
        data = data[:-1]
    return attempt.written


def _zstd_window(frame: bytes) -> int:
    """The most output that a frame may refer back to (RFC 8878, section 3.1.1.1)."""
    if len(frame) < 6 or frame[4] & _SINGLE_SEGMENT:
        return _LARGEST_ZSTD_WINDOW
    exponent, eighths = divmod(frame[5], 8)
    return (8 + eighths) << (7 + exponent)


def _damaged(codec: str, failure: str) -> BrokenCompression:
    return BrokenCompression(f"the {codec} stream is damaged ({failure})")


def _truncated(codec: str) -> BrokenCompression:
    return BrokenCompression(f"the file is truncated inside its {codec} stream")


def _joined(pieces: list[bytes]) -> Bytes:
    """Join the pieces into one array, and empty the list."""
    joined = b"".join(pieces)
    pieces.clear()
    return np.frombuffer(joined, np.uint8)
