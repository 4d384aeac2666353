"""Cuts a stream of inflated bytes into checked records."""

from collections.abc import Callable

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error, TooLarge, quoted
from recordfeed_engine.core.limits import KIB, Limits
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.reading import kernels
from recordfeed_engine.files.reading.items import Chunk, Damage, Item, Place
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER

_MOST_RECORDS_PER_CHUNK = 8192
# Copying a whole piece costs less than handling such a record as a chunk of its own.
_SHORT_RECORD = 8 * KIB
_BAD_LENGTH = "the checksum of the record's length is wrong, so the rest of the file is lost"


def frame(payload: bytes) -> bytes:
    """Return the payload as TFRecord stores it, with its length and both checksums."""
    parts = (len(payload).to_bytes(8, "little"), payload)
    checksums = (kernels.checksum(np.frombuffer(part, np.uint8)) for part in parts)
    return b"".join(
        part + crc.to_bytes(4, "little") for part, crc in zip(parts, checksums, strict=True)
    )


class Framer:
    """Finds and checks the records in bytes that arrive in pieces of any size.

    If the very first record is unreadable, `identify` may return an error that names the file's
    real format.
    """

    def __init__(
        self,
        path: str,
        place: Place,
        most_bytes: int,
        limits: Limits,
        identify: Callable[[], Error | None] = lambda: None,
        checks_payloads: bool = True,
        is_mapped: bool = False,
    ) -> None:
        self._path = path
        self._most_bytes = most_bytes  # the largest size that the file can inflate to
        self._limits = limits
        self._identify = identify
        self._checks_payloads = checks_payloads
        self._is_mapped = is_mapped
        self._pieces: list[Bytes] = []
        self._collected = 0
        self.place = place  # of the next record
        self.pending_bytes = 0  # the full size of the unfinished record, or of its header
        self.broken = False  # whether the rest of the file is lost

    def push(self, data: Bytes) -> list[Item]:
        """Take the file's next bytes, and return the records and damage that they complete."""
        items: list[Item] = []
        while self._pieces and len(data) and not self.broken:
            is_short = self.pending_bytes < _SHORT_RECORD
            taken = len(data) if is_short else self.pending_bytes - self._collected
            self._pieces.append(data[:taken])
            self._collected += len(self._pieces[-1])
            data = data[taken:]
            if self._collected >= self.pending_bytes:
                self._scan(np.concatenate(self._pieces), items)
        if len(data) and not self.broken:
            self._scan(data, items)
        return items

    def finish(self) -> list[Item]:
        """Call this at the file's end. It returns damage if the last record is incomplete."""
        if self._pieces and not self.broken:
            return [self.lose_rest("the file is truncated inside this record")]
        return []

    def forget_unfinished(self) -> int:
        """Drop the start of an unfinished record, and return the bytes needed to go on."""
        size, self._pieces, self.pending_bytes = self.pending_bytes, [], 0
        return size

    def lose_rest(self, reason: str, is_surely_tfrecord: bool = False) -> Damage:
        """Stop framing, and return the damage that stands for the rest of the file."""
        self.broken = True
        if self.place.offset == 0 and not is_surely_tfrecord:
            if other_format := self._identify():
                return Damage(other_format)
            reason = f"not TFRecord, or damaged at its very start: {reason}"
        return self._damage(reason)

    def _scan(self, data: Bytes, items: list[Item]) -> None:
        self._pieces, self.pending_bytes = [], 0
        at, longest = 0, int(self._limits.max_record_bytes)  # Numba is slow to take a ByteSize
        bounds = np.empty(
            min(len(data) // (HEADER + FOOTER), _MOST_RECORDS_PER_CHUNK) + 2, np.int64
        )
        while True:
            count, stop, length = kernels.scan_frames(
                data, at, longest, self._checks_payloads, bounds
            )
            if count:
                found = bounds[: count + 1].copy()
                items.append(Chunk(data, found, self.place, HEADER, FOOTER, self._is_mapped))
                self._advance(int(bounds[count]) - at, count)
                at = int(bounds[count])
            if stop == kernels.BAD_PAYLOAD:
                size = HEADER + length + FOOTER
                items.append(self._damage("the record's checksum is wrong", size))
                self._advance(size, 1)
                at += size
            elif stop == kernels.BAD_LENGTH:
                items.append(self.lose_rest(_BAD_LENGTH))
                return
            elif stop == kernels.INCOMPLETE:
                if at < len(data):
                    self._keep_unfinished(data[at:], length % (1 << 64), items)
                return

    def _keep_unfinished(self, start: Bytes, length: int, items: list[Item]) -> None:
        """Keep the start of a record for the next `push`, unless its length is impossible."""
        size = HEADER if len(start) < HEADER else HEADER + length + FOOTER
        if length and self.place.offset + size > self._most_bytes:
            reason = f"the file is truncated: it cannot hold this record's {length:,} bytes"
            items.append(self.lose_rest(reason, is_surely_tfrecord=True))
            return
        try:
            if length > self._limits.max_record_bytes:
                what = f"bytes in the record at offset {self.place.offset} of {quoted(self._path)}"
                self._limits.check("max_record_bytes", length, what, file=self._path)
        except TooLarge as error:
            self.broken = True
            items.append(Damage(error))
        self._pieces, self._collected, self.pending_bytes = [start], len(start), size

    def _advance(self, size: int, records: int) -> None:
        self.place = Place(self.place.offset + size, self.place.number + records)

    def _damage(self, reason: str, size: int = 0) -> Damage:
        offset, number = self.place
        message = f"{quoted(self._path)}, record {number} at offset {offset}: {reason}"
        return Damage(DataLoss(message, file=self._path, record=number, offset=offset), size)
