"""How far one file has been read and decoded."""

from collections.abc import Iterator

from pipeline.native.jit import Bytes
from pipeline.reading.inflate import READ_UNIT
from pipeline.reading.items import Decoder, Item, Place
from pipeline.reading.source import HEAD_BYTES, Source
from pipeline.storage.base import File
from pipeline.tensors.types import NO_BYTES


class FileProgress:
    def __init__(self, source: Source, file: File, place: Place, chunk_size: int) -> None:
        self._source = source
        self._file = file
        self._place = place
        self._chunk_size = chunk_size
        self._pieces: Iterator[tuple[list[Item], bool]] | None = None
        self.decoder: Decoder | None = None
        self.offset = 0  # of the next stored byte that it needs
        self.bytes_read = 0

    @property
    def needs_data(self) -> bool:
        return self._pieces is None

    def size_at(self, offset: int) -> int:
        """Of the read to make there. The file's head decides where a resumed one goes on."""
        only_head = self.decoder is None and self._place.offset
        return min(READ_UNIT if only_head else self._chunk_size, self._file.size - offset)

    def advance(self, data: Bytes | None) -> list[Item] | None:
        """Decode a little more, on a compute thread. None if it needs data that is not at hand.

        Reading cached bytes here saves a hop, and they are checked while the CPU still has them.
        """
        if self._pieces is None:
            if data is None:
                size, storage = self.size_at(self.offset), self._source.storage
                data = storage.read_if_cached(self._file, self.offset, size) if size else NO_BYTES
            if data is None:
                return None
            self.bytes_read += len(data)
            if self.decoder is None:
                self.decoder = self._source.decoder(self._file, data[:HEAD_BYTES], self._place)
                self.offset, data = self.decoder.start, data[self.decoder.start :]
            self.offset += len(data)
            self._pieces = self.decoder.decode(data, self.offset >= self._file.size)
        items, more = next(self._pieces)
        if not more:
            self._pieces = None
        return items
