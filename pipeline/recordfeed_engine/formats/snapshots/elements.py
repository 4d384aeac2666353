"""Cuts a shard into elements. An element is a fixed number of stored records, framing and all."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error, TooLarge, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.reading.framing import Framer
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import Chunk, Damage, Decoder, Item, Place
from recordfeed_engine.formats.snapshots.kernels import LENGTH, scan_lengths

_MOST_RECORDS_PER_CHUNK = 8192
_FIELD_1, _DTYPE_FIELD = 0x0A, 0x08


def compression_of(head: Bytes, version: int) -> str:
    """Detect the codec from a file's first bytes, since only `distributed_save` records it."""
    if version == 2:
        found = detect_compression(head) if len(head) else ""
        return found if found in ("", "GZIP", "ZLIB") else "SNAPPY"
    # A length can spell gzip's magic number, but gzip's ninth byte is never this tag.
    if len(head) <= LENGTH or head[LENGTH] != _FIELD_1:
        return "GZIP" if detect_compression(head) == "GZIP" else ""
    # After the size of the first message: a TensorProto has a dtype, a TensorMetadata has none.
    message = head[LENGTH + 1 :]
    tag = message[1:][message[:-1] < 0x80][:1]
    return "" if _DTYPE_FIELD in tag else "SNAPPY"


class LengthFramer(Framer):
    """Frames version 1 records, which have a length but no checksums."""

    def _scan(self, data: Bytes, items: list[Item]) -> None:
        self._pieces, self.pending_bytes = [], 0
        at, bounds = 0, np.empty(_MOST_RECORDS_PER_CHUNK + 1, np.int64)
        while count := scan_lengths(data, at, self._limits.max_record_bytes, bounds):
            items.append(Chunk(data, bounds[: count + 1].copy(), self.place, LENGTH, 0))
            self._advance(int(bounds[count]) - at, count)
            at = int(bounds[count])
        if not len(rest := data[at:]):
            return
        size = LENGTH
        if len(rest) >= LENGTH:
            size += int.from_bytes(rest[:LENGTH].data, "little")
            if size == LENGTH or self.place.offset + size > self._most_bytes:
                reason = f"the file is truncated or damaged: it cannot hold {size - LENGTH:,} bytes"
                items.append(self.lose_rest(f"{reason} as this record"))
                return
            try:
                what = f"bytes in the record at offset {self.place.offset} of {quoted(self._path)}"
                self._limits.check("max_record_bytes", size - LENGTH, what, file=self._path)
            except TooLarge as error:
                self.broken = True
                items.append(Damage(error))
        self._pieces, self._collected, self.pending_bytes = [rest], len(rest), size


class ElementDecoder:
    """Groups the records of `inner`, whose framer is `framer`. A damaged record loses its element.

    `at_end` is told how many elements an unbroken file had, and may say what is wrong with that.
    """

    compression = "ELEMENTS"  # an element is not one frame, so it cannot be fetched again

    def __init__(
        self,
        path: str,
        inner: Decoder,
        framer: Framer,
        records_per_element: int,
        limits: Limits,
        at_end: Callable[[int], str | None],
    ) -> None:
        self._path = path
        self._inner = inner
        self._framer = framer
        self._width = records_per_element
        self._limits = limits
        self._at_end = at_end
        self._pieces: list[Bytes] = []  # of the element that is being collected
        self._first = Place()
        self._records = self._bytes = 0
        self.start, self.done, self.pending_bytes = inner.start, False, 0

    def decode(self, data: Bytes, last: bool) -> Iterator[tuple[list[Item], bool]]:
        for items, more in self._inner.decode(data, last):
            elements: list[Item] = []
            try:
                for item in items:
                    if isinstance(item, Chunk):
                        elements += self._group(item)
                    else:
                        elements.append(replace(item, records_per_item=self._width))
                self._check_size(pending := self._bytes + self._inner.pending_bytes)
            except TooLarge as error:
                self.done = True
                yield [*elements, Damage(error)], False
                return
            self.done, self.pending_bytes = self._inner.done, pending
            if self.done and not self._framer.broken and (fault := self._fault_at_end()):
                elements.append(Damage(fault))
            yield elements, more

    def _group(self, chunk: Chunk) -> Iterator[Chunk]:
        begun = chunk.first.number % self._width
        lead = min(-begun % self._width, len(chunk))
        if begun and self._pieces and self._first.number + self._records == chunk.first.number:
            self._collect(chunk, 0, lead)
            if self._records == self._width:
                bounds = np.array([0, self._bytes])
                yield self._elements(np.concatenate(self._pieces), bounds, self._first)
                self._drop_unfinished()
        else:
            self._drop_unfinished()
        bounds = chunk.bounds[lead :: self._width].copy()
        if len(bounds) > 1:
            yield self._elements(chunk.data, bounds, chunk.place(lead))
        if (rest := lead + (len(bounds) - 1) * self._width) < len(chunk):
            self._first = chunk.place(rest)
            self._collect(chunk, rest, len(chunk))

    def _elements(self, data: Bytes, bounds: np.ndarray, first: Place) -> Chunk:
        self._check_size(int(np.diff(bounds).max()))
        return Chunk(data, bounds, Place(first.offset, first.number // self._width), 0, 0)

    def _collect(self, chunk: Chunk, start: int, stop: int) -> None:
        self._pieces.append(chunk.data[chunk.bounds[start] : chunk.bounds[stop]])
        self._records += stop - start
        self._bytes += len(self._pieces[-1])
        self._check_size(self._bytes)

    def _drop_unfinished(self) -> None:
        self._pieces, self._records, self._bytes = [], 0, 0

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_record_bytes:
            what = f"bytes in an element of {quoted(self._path)}"
            self._limits.check("max_record_bytes", size, what, file=self._path)

    def _fault_at_end(self) -> Error | None:
        offset, records = self._framer.place
        elements, extra = divmod(records, self._width)
        reason = f"it is truncated inside element {elements}" if extra else self._at_end(elements)
        message = f"{quoted(self._path)}: {reason}"
        return DataLoss(message, file=self._path, offset=offset) if reason else None
