"""The two ways to go through one file: in a mapping, or in chunks that are held in memory."""

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic

import anyio

from recordfeed_engine.core.errors import Error, Unavailable, quoted, reportable
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.types import NO_BYTES
from recordfeed_engine.files.reading.framing import Framer
from recordfeed_engine.files.reading.inflate import READ_UNIT
from recordfeed_engine.files.reading.items import HEAD_BYTES, Chunk, Decoder, Item, Place
from recordfeed_engine.files.reading.kernels import HEADER, starts_with_frame
from recordfeed_engine.files.reading.local_files import LARGE_RECORD, BadCopy, LocalFiles
from recordfeed_engine.files.reading.queues import Entry, FileQueue
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.data_cache import Copy, Draft
from recordfeed_engine.files.storage.mappings import Mapping

_RECORDS_PER_STRETCH = 8000  # so that the references to tiny records stay small
_CHUNKS_IN_A_LONG_FILE = 4


@dataclass
class Reading:
    """What the readers of one pool have in common."""

    source: Source
    resources: Resources
    chunk_size: int
    requests_per_file: int
    local: LocalFiles
    first_row: int  # of the source's files in `local`
    checks_payloads: bool
    needs_copies: bool = False  # if so, other data may be evicted from the cache for them
    # While this is true, large records will not be wanted soon, so they are left on the disk.
    headers_only: bool = False


class MappedReader(Generic[Entry]):
    """Brings a mapped file into memory a stretch at a time, and walks from frame to frame.

    Its chunks are views of the mapping. Unless payloads are checked here, a job checks its copy.
    """

    collecting = 0  # it never holds a record's bytes

    def __init__(
        self, reading: Reading, queue: FileQueue[Entry], mapping: Mapping, copy: Copy | None
    ) -> None:
        self._reading = reading
        self._queue = queue
        self._mapping = mapping
        self._row = reading.first_row + queue.index
        self._copy = copy
        self._storage, self._file = reading.local.stored_at(self._row, copy)
        self._framer = Framer(
            reading.source.files[queue.index].path,
            queue.place,
            mapping.size,
            reading.source.limits,
            checks_payloads=reading.checks_payloads,
            is_mapped=True,
        )
        self._stretch_size = READ_UNIT  # a stream may want just one batch
        self._record_size = int.from_bytes(mapping.view()[:8], "little")
        self._bytes_read = 0
        self.is_done = False

    async def next_entries(self) -> Sequence[Entry]:
        resources = self._reading.resources
        self._queue.on_storage = True
        if self._reading.checks_payloads:
            stretch = await resources.disk.run(self._bring_in)
            self._queue.on_storage = False
            entries = await resources.compute.run(self._walk, stretch)
        else:  # the walk is too little work for a hop of its own
            entries = await resources.disk.run(lambda: self._walk(self._bring_in()))
            self._queue.on_storage = False
        resources.totals.bytes_read += 0 if self._copy else self._bytes_read
        return entries

    def close(self) -> None:
        pass

    def _bring_in(self) -> Bytes:
        reading, local = self._reading, self._reading.local
        if local.copies.get(self._row) != self._copy and self._copy:
            raise BadCopy(self._row, self._copy)  # a job has found it so
        # Mappings are replaced now and then, to free their page tables.
        self._mapping = local.mapping(self._row, self._copy) or self._mapping
        start = self._framer.place.offset
        stop = min(start + self._stretch_size, self._mapping.size)
        is_wanted = reading.checks_payloads or (self._file.is_on_disk and not reading.headers_only)
        is_wanted = is_wanted or self._record_size < LARGE_RECORD
        self._mapping.read_ahead(is_wanted)
        # A disk thread's walk over small records touches every page by itself.
        if is_wanted and (reading.checks_payloads or self._record_size > mmap.PAGESIZE):
            self._mapping.bring_in(start, stop)
        local.note_touched(stop - start)
        self._bytes_read = (stop - start) if is_wanted else HEADER
        return self._mapping.view()[start:stop]

    def _walk(self, stretch: Bytes) -> Sequence[Entry]:
        framer, before = self._framer, self._framer.place
        items = framer.push(stretch)
        if before.offset + len(stretch) >= self._mapping.size:
            items += framer.finish()
            self.is_done = True
        self.is_done |= framer.broken
        if records := framer.place.number - before.number:
            self._record_size = (framer.place.offset - before.offset) // records
        # The next stretch begins with the record that this one ended in, and holds all of it.
        most = self._reading.chunk_size * (4 if self._reading.checks_payloads else 8)
        usual = min(4 * self._stretch_size, most, _RECORDS_PER_STRETCH * self._record_size)
        self._stretch_size = max(usual, framer.forget_unfinished(), READ_UNIT)
        if self._copy:
            return self._entries_of_copy(items, self._copy)
        entries = self._queue.entries_for(items)
        # What looks like damage may be a file that has changed, which must never be skipped. Jobs
        # check the file too, so records that look sound can wait for that.
        is_regular = len(items) == 1 and isinstance(items[0], Chunk) and not self.is_done
        if self._reading.checks_payloads or not is_regular:
            self._check_file()
        return entries

    def _entries_of_copy(self, items: list[Item], copy: Copy) -> Sequence[Entry]:
        """The cache takes only sound files, so any damage is the copy's own."""
        if all(isinstance(item, Chunk) for item in items):
            entries = self._queue.entries_for(items)
            if starts_with_frame(self._mapping.view()[:HEADER]):  # it was not cut meanwhile
                self._queue.place = self._framer.place  # where the original would take over
                return entries
            self._queue.has_enough = False
        raise BadCopy(self._row, copy)

    def _check_file(self) -> None:
        self._storage.check(self._file)
        if not starts_with_frame(self._mapping.view()[:HEADER]):  # the disk failed: it is zeros now
            raise Unavailable(f"cannot read {quoted(self._file.path)}", file=self._file.path)


@dataclass
class _Request:
    size: int
    answered: anyio.Event = field(default_factory=anyio.Event)
    scope: anyio.CancelScope | None = None
    result: Bytes | Error | None = None


class HeldReader(Generic[Entry]):
    """Requests a file's chunks from its storage, and has threads inflate, frame and check them."""

    def __init__(self, reading: Reading, queue: FileQueue[Entry]) -> None:
        self._reading = reading
        self._queue = queue
        self._file = reading.source.files[queue.index]
        self._decoder: Decoder | None = None
        self._pieces: Iterator[tuple[list[Item], bool]] | None = None  # of the chunk in hand
        self._offset = 0  # of the next stored byte that the decoder needs
        self._requests: deque[_Request] = deque()
        self._draft: Draft | None = None
        self._is_closed = False
        self._items: list[Item] = []  # that were decoded last

    @property
    def is_done(self) -> bool:
        return self._decoder is not None and self._decoder.done

    @property
    def collecting(self) -> int:
        """The size of the record of which it has only a part."""
        return self._decoder.pending_bytes if self._decoder else 0

    async def next_entries(self) -> Sequence[Entry]:
        is_first = self._decoder is None
        data = None if self._pieces else await self._next_chunk()
        entries = await self._reading.resources.compute.run(self.decode, data)
        # A disk answers soon enough if it is asked once the chunk in hand is used up.
        can_wait = self._pieces and self._reading.source.storage.is_local
        if self._queue.wanted and not self.is_done and not can_wait:
            self._request_ahead(self._reading.requests_per_file if self._queue.taken else 1)
        if self._draft or (is_first and self._reading.source.cache):
            await self._reading.resources.disk.run(self._write_copy, is_first)
        self._items = []
        return entries

    def decode(self, data: Bytes | None) -> Sequence[Entry]:
        """Decode a bounded amount. It takes the next stored bytes only when it has none left."""
        if data is not None:
            if self._decoder is None:
                source, place = self._reading.source, self._queue.place
                self._decoder = decoder = source.decoder(self._file, data[:HEAD_BYTES], place)
                self._queue.compression = decoder.compression
                self._offset, data = decoder.start, data[decoder.start :]
            self._offset += len(data)
            self._pieces = self._decoder.decode(data, self._offset >= self._file.size)
        assert self._pieces is not None
        items, has_more = next(self._pieces)
        if not has_more:
            self._pieces = None
        self._items = items
        return self._queue.entries_for(items)

    def close(self) -> None:
        while self._requests:
            if scope := self._requests.pop().scope:
                scope.cancel()
        self._is_closed = True
        if self._draft:
            self._reading.resources.disk.run(self._draft.close)  # it may block; nobody awaits it

    def _write_copy(self, is_first: bool) -> None:
        """Blocks. Give the cache the frames just decoded. It takes only whole, sound files."""
        reading, queue, cache = self._reading, self._queue, self._reading.source.cache
        is_whole = queue.place == Place() and queue.expected_end is None
        is_costly = queue.compression or not reading.source.storage.is_local
        if cache and is_first and is_whole and is_costly:
            cache.misses += 1
            is_needed = reading.needs_copies and bool(queue.compression)
            self._draft = cache.begin(self._file, queue.compression, is_needed)
        if draft := self._draft:
            is_sound = all(
                isinstance(item, Chunk) and draft.write(item.data[item.bounds[0] : item.bounds[-1]])
                for item in self._items
            )
            queue.has_copy = is_sound and (not self.is_done or draft.finish())
            if not queue.has_copy or self.is_done or self._is_closed:
                draft.close()
                self._draft = None

    async def _next_chunk(self) -> Bytes:
        self._request_ahead(1)
        if not self._requests:
            return NO_BYTES
        self._queue.on_storage = True
        await self._requests[0].answered.wait()
        self._queue.on_storage = False
        result = self._requests.popleft().result
        if isinstance(result, Error):
            raise result.copy()
        assert result is not None
        self._reading.resources.totals.bytes_read += len(result)
        return result

    def _request_ahead(self, count: int) -> None:
        offset = self._offset + sum(request.size for request in self._requests)
        end = self._queue.expected_end or self._file.size
        while len(self._requests) < count and offset < self._file.size:
            if offset >= end and self._requests:
                return
            request = _Request(min(self._size_at(offset, end), self._file.size - offset))
            request.scope = self._reading.resources.tasks.start(
                partial(self._read, request, offset)
            )
            self._requests.append(request)
            offset += request.size

    def _size_at(self, offset: int, end: int) -> int:
        """A whole number of READ_UNITs."""
        chunk_size = self._reading.chunk_size
        is_long = self._file.size > _CHUNKS_IN_A_LONG_FILE * chunk_size
        # The head tells where a resumed file goes on. A long local file may wait long for its
        # turn, and the disk gives the rest soon enough then.
        if not self._decoder and (
            self._queue.place.offset or (is_long and self._reading.source.storage.is_local)
        ):
            return READ_UNIT
        # Past the expected end, the requests grow with the distance, in case it was far out.
        return min(chunk_size, (abs(end - offset) // READ_UNIT + 1) * READ_UNIT)

    async def _read(self, request: _Request, offset: int) -> None:
        try:
            storage = self._reading.source.storage
            request.result = await storage.read(self._file, offset, request.size)
        except Exception as failure:
            request.result = reportable(failure)
        request.answered.set()
