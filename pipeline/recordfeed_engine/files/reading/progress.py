"""How far one file has been read and decoded."""

from collections.abc import Iterator

import numpy as np

from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tensors.types import NO_BYTES
from recordfeed_engine.files.reading.decoder import FileDecoder
from recordfeed_engine.files.reading.inflate import READ_UNIT
from recordfeed_engine.files.reading.items import HEAD_BYTES, Chunk, Decoder, Item, Place
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.skim_kernels import LARGE_RECORD, skim_frames
from recordfeed_engine.files.reading.source import Source

_FRAMES_PER_SKIM, _MOST_READ_PER_SKIM = 256, 8 * MIB
_SHARE_READ_AGAIN = 8
_CHUNKS_IN_A_LONG_FILE = 4


class FileProgress:
    def __init__(self, source: Source, index: int, place: Place, chunk_size: int) -> None:
        self._source = source
        self._index = index
        self._place = place
        self.chunk_size = chunk_size
        self._pieces: Iterator[tuple[list[Item], bool]] | None = None
        self._records: int | None = place.number  # so far; None once the rest is lost
        self.file = source.files[index]
        self.decoder: Decoder | None = None
        self.offset = 0  # of the next stored byte that it needs
        self.bytes_read = 0
        # The head decides where a resumed file goes on. A long one may wait long for its turn,
        # and a disk gives the rest soon enough then.
        is_long = source.storage.is_local and self.file.size > _CHUNKS_IN_A_LONG_FILE * chunk_size
        self._first_read = READ_UNIT if place.offset or is_long else chunk_size

    @property
    def needs_data(self) -> bool:
        return self._pieces is None

    @property
    def is_plain(self) -> bool:
        return isinstance(self.decoder, FileDecoder) and not self.decoder.compression

    def size_at(self, offset: int) -> int:
        """Of the read to make there."""
        return min(self.chunk_size if self.decoder else self._first_read, self.file.size - offset)

    def skim(self, checked: bool) -> Chunk | None:
        """Before `advance`: where the next large records lie. Blocks.

        Unless they are to be checked, only their headers are read. None leaves the rest of the
        file, and whatever is wrong with it, to `advance`.
        """
        longest = self._source.limits.max_record_bytes
        checked_below = longest + 1 if checked else LARGE_RECORD
        most_read = min(max(self.bytes_read, self.chunk_size), _MOST_READ_PER_SKIM)
        scratch = np.empty(max(self.chunk_size, LARGE_RECORD + FOOTER), np.uint8)
        bounds = np.full(_FRAMES_PER_SKIM + 1, self._place.offset)
        sizes = self.file.size, longest, checked_below, most_read
        with self._source.storage.opened(self.file) as descriptor:
            count, read = skim_frames(descriptor, *sizes, scratch, np.empty(2, np.int64), bounds)
        self.bytes_read += read
        chunk = Chunk(NO_BYTES, bounds[: count + 1], self._place, HEADER, FOOTER)
        if chunk.nbytes <= count * LARGE_RECORD:
            return None
        self._place = chunk.place(count)
        self._records = self._place.number
        return chunk

    def advance(self, data: Bytes | None) -> list[Item] | None:
        """Decode a little more, on a compute thread. None if it needs data that is not at hand.

        Reading cached bytes here saves a hop, and they are checked while the CPU still has them.
        """
        is_cached = self._pieces is None and data is None
        if self._pieces is None:
            if data is None:
                size, storage = self.size_at(self.offset), self._source.storage
                data = storage.read_if_cached(self.file, self.offset, size) if size else NO_BYTES
            if data is None:
                return None
            self.bytes_read += len(data)
            if self.decoder is None:
                self.decoder = self._source.decoder(self.file, data[:HEAD_BYTES], self._place)
                self.offset, data = self.decoder.start, data[self.decoder.start :]
            self.offset += len(data)
            self._pieces = self.decoder.decode(data, self.offset >= self.file.size)
        items, more = next(self._pieces)
        if not more:
            self._pieces = None
        if is_cached and isinstance(self.decoder, FileDecoder):
            # Reading a record's start again costs less than joining it to its end.
            self.offset -= self.decoder.give_back(self.chunk_size // _SHARE_READ_AGAIN)
        if items:
            self._count(items[-1])
        return items

    def check_count(self) -> None:
        """At the file's end."""
        if self._records is not None:
            self._source.check_count(self._index, self._records)

    def _count(self, last: Item) -> None:
        if isinstance(last, Chunk):
            self._records = last.first.number + len(last)
        else:
            self._records = last.number + 1 if last.size else None
