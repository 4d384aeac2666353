"""The reader pool: tasks that read files ahead of their consumer, within a bound in bytes.

Readers race only to fill their own queues. What is taken, and when, is the consumer's choice,
so timing cannot change the order.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Generic

import anyio

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Signal, all_of
from recordfeed_engine.files.reading.inflate import READ_UNIT
from recordfeed_engine.files.reading.local_files import SMALL_FILE, BadCopy, LocalFiles, may_map
from recordfeed_engine.files.reading.queues import Entry, FileQueue
from recordfeed_engine.files.reading.readers import HeldReader, MappedReader, Reading
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.mappings import disk_reads

SMALLEST_CHUNK, LARGEST_CHUNK = READ_UNIT, 2 * MIB
_HUGE_RECORD = 32 * MIB  # is read only when the consumer waits for it, and so one at a time
_SMALL_FILES_AT_ONCE = 64


class ReaderPool(Generic[Entry]):
    """Reads the files of `plan` in order, `parallelism` at a time.

    The consumer takes them in that same order, and has at most `lanes` of them open at once.
    About `window` bytes are on request at a time. The pool reserves `windows_held` times that, for
    what its queues hold without claiming it. It maps cached copies and, with `maps_originals`,
    plain local files.
    """

    def __init__(
        self,
        source: Source,
        plan: Iterator[FileQueue[Entry]],
        parallelism: int,
        lanes: int,
        resources: Resources,
        window: int,
        local: LocalFiles,
        first_row: int = 0,
        checks_payloads: bool = True,
        maps_originals: bool = True,
        windows_held: int = 1,
    ) -> None:
        self._source = source
        self._plan = plan
        self._maps_originals = maps_originals
        self._resources = resources
        self._size = max(min(parallelism, len(source.files)), lanes)  # a file may fill two lanes
        chunk_size = min(window // max(self._size, 1), LARGEST_CHUNK) // READ_UNIT * READ_UNIT
        chunk_size = max(chunk_size, SMALLEST_CHUNK)
        requests = max(1, window // (max(lanes, 1) * chunk_size))
        self.reading = Reading(
            source, resources, chunk_size, requests, local, first_row, checks_payloads
        )
        # A disk's read is soon over, so it needs no spare chunk to cover it.
        queued_chunks = requests + (not source.storage.is_local)
        self._queue_bytes = chunk_size * queued_chunks - chunk_size // 2
        chunks = max(self._size, lanes * requests)
        self._held_bytes = windows_held * min(chunks * chunk_size, source.total_bytes)
        self._memory = Allowance(resources.budget, "reading ahead", remedy="lower file_parallelism")
        # A stream may want just one batch, so on a disk more are begun only as files are taken.
        self._first_begun = max(lanes, 1) if source.storage.is_local else self._size
        self._planning = anyio.Lock(fast_acquire=True)
        self._files_taken = 0
        self._readers_by_file: Counter[int] = Counter()
        self._untaken: deque[FileQueue[Entry]] = deque()
        # Each paused reader waits for room in its queue or, under None, for room for another file.
        self._paused: dict[anyio.Event, FileQueue[Entry] | None] = {}
        self._awaited: FileQueue[Entry] | None = None
        self._arrival = Signal()
        self._small_files_are_cached = False
        self._failure: Error | None = None
        self._scope = resources.tasks.start(self._run_readers)

    @property
    def on_storage(self) -> bool:
        """Whether the consumer waits for a file whose reader waits for its bytes."""
        return self._awaited is not None and self._awaited.on_storage

    def take(self) -> FileQueue[Entry] | None:
        """The plan's next file, if a reader has begun it. Safe on the consumer's thread."""
        if not self._untaken:
            return None
        queue = self._untaken.popleft()
        queue.taken = True
        self._files_taken += 1
        return queue

    def resume_readers(self) -> None:
        """The consumer calls this on the event loop after taking files or entries."""
        for pause, queue in list(self._paused.items()):
            if self._has_room(queue):
                del self._paused[pause]
                pause.set()

    async def wait_for(self, queue: FileQueue[Entry] | None) -> None:
        """Wait until the queue has an entry or, given None, until there is a file to take."""
        self._awaited = queue
        self.resume_readers()
        while not (queue.entries if queue else self._untaken):
            if self._failure:
                raise self._failure.copy()
            await self._arrival.wait()
        self._awaited = None

    def close(self) -> None:
        self._scope.cancel()
        self._paused.clear()
        self._untaken.clear()
        self._memory.close()

    def _has_room(self, queue: FileQueue[Entry] | None) -> bool:
        if queue is None:
            return len(self._untaken) < min(self._first_begun + self._files_taken, self._size)
        if not queue.wanted:
            return True  # so that its reader wakes, and ends
        if queue.on_demand:
            return queue is self._awaited and not queue.entries
        return queue.queued_bytes() < queue.most_bytes if queue.taken else not queue.entries

    async def _room_in(self, queue: FileQueue[Entry] | None) -> None:
        while not self._has_room(queue):
            self._paused[pause := anyio.Event()] = queue
            await pause.wait()

    def _announce(self, queue: FileQueue[Entry] | None) -> None:
        if queue is self._awaited:
            self._arrival.notify()

    async def _run_readers(self) -> None:
        try:
            await all_of([self._read_files] * self._size, self._size)
        except Error as failure:  # the plan's, since a file's failure goes into its queue
            self._failure = failure.copy()
            self._arrival.notify()

    async def _read_files(self) -> None:
        while queue := await self._next_file():
            self._readers_by_file[queue.index] += 1
            try:
                await self._read_file(queue)
            except Exception as failure:
                queue.end(failure)
            self._readers_by_file -= Counter([queue.index])
            self._announce(queue)

    async def _next_file(self) -> FileQueue[Entry] | None:
        """The next file that needs a reader. They get one in order, or a lane could starve."""
        async with self._planning:
            while True:
                await self._room_in(None)
                count = min(self._files_taken, len(self._source.files), _SMALL_FILES_AT_ONCE)
                if self._small_files_are_cached and count > 1:
                    begun, size = await self._resources.disk.run(self._read_small_files, count)
                    self._resources.totals.bytes_read += size
                else:
                    begun = list(islice(self._plan, 1))
                self._untaken += begun
                self._announce(None)
                if not begun or not begun[-1].has_ended:
                    return begun[-1] if begun else None

    async def _read_file(self, queue: FileQueue[Entry]) -> None:
        if not queue.wanted:
            return queue.end()
        if self._is_small(queue):
            self._resources.totals.bytes_read += self._source.files[queue.index].size
            queue.on_storage = True
            await self._resources.disk.run(self._read_if_small, queue)
            queue.on_storage = False
        if queue.has_ended:
            return
        self._small_files_are_cached = False
        if self._source.cache and self._readers_by_file[queue.index] > 1 and not queue.taken:
            # The epoch before is still making its copy, which will be there by the time it is due.
            queue.on_demand = True
            await self._room_in(queue)
        while not queue.has_ended:
            try:
                with closing(await self._reader_for(queue)) as reader:
                    await self._drive(reader, queue)
            except BadCopy as bad:  # the original takes over where the copy failed
                await self._resources.disk.run(self.reading.local.forget_bad_copy, bad)

    async def _drive(
        self, reader: MappedReader[Entry] | HeldReader[Entry], queue: FileQueue[Entry]
    ) -> None:
        while queue.wanted:
            queue.entries.extend(await reader.next_entries())
            if reader.is_done:
                self._check_count(queue)
                break
            self._announce(queue)
            queue.on_demand = reader.collecting > _HUGE_RECORD
            await self._room_in(queue)
            self._claim_large_record(reader.collecting)
        queue.end()

    def _is_small(self, queue: FileQueue[Entry]) -> bool:
        is_local = self._source.storage.is_local
        return queue.wanted and is_local and self._source.files[queue.index].size <= SMALL_FILE

    def _read_small_files(self, count: int) -> tuple[list[FileQueue[Entry]], int]:
        """Blocks. Read up to `count` files in one go, since a hop costs more than one of them.

        Returns the files that it took from the plan, and the bytes that it read. It stops at one
        that it cannot finish, which then needs a reader.
        """
        begun, size, queued = [], 0, 0
        for queue in islice(self._plan, count):
            begun.append(queue)
            size += self._read_if_small(queue)
            queued += queue.queued_bytes()
            is_enough = queued >= self.reading.chunk_size
            if is_enough or not queue.has_ended or not self._small_files_are_cached:
                break
        return begun, size

    def _read_if_small(self, queue: FileQueue[Entry]) -> int:
        """Blocks. End the queue of a small local file, unless it inflates to several chunks."""
        if not self._is_small(queue):
            return 0
        file, reader = self._source.files[queue.index], HeldReader(self.reading, queue)
        try:
            reads_before = disk_reads()
            data = self._source.local_storage.read_blocking(file, 0, file.size)
            self._small_files_are_cached = file.is_on_disk and disk_reads() == reads_before
            entries = reader.decode(data)
            needs_copy = queue.compression and self._source.cache
            if not queue.wanted or (reader.is_done and not needs_copy):
                queue.entries.extend(entries)
                if reader.is_done:
                    self._check_count(queue)
                queue.end()
        except Exception as failure:
            queue.end(failure)
        return file.size

    async def _reader_for(self, queue: FileQueue[Entry]) -> MappedReader[Entry] | HeldReader[Entry]:
        reading, file = self.reading, self._source.files[queue.index]
        may_be_mapped = self._maps_originals and may_map(self._source, file)
        if self._source.cache or may_be_mapped:
            reader = await self._resources.disk.run(self._mapped_reader, queue, may_be_mapped)
            if reader:
                queue.most_bytes = reading.chunk_size // 2  # which is one stretch, at full speed
                return reader
        self._memory.claim("chunks", self._held_bytes)
        queue.most_bytes = self._queue_bytes
        return HeldReader(reading, queue)

    def _mapped_reader(
        self, queue: FileQueue[Entry], may_be_mapped: bool
    ) -> MappedReader[Entry] | None:
        """Blocks."""
        local, row = self.reading.local, self.reading.first_row + queue.index
        copy = local.use_copy(row)
        mapping = local.mapping(row, copy) if copy or may_be_mapped else None
        queue.has_copy = bool(copy and mapping)
        if not mapping or queue.place.offset > mapping.size:
            return None
        if copy and self._source.cache:
            queue.compression = copy.compression
            self._source.cache.hits += 1
        return MappedReader(self.reading, queue, mapping, copy)

    def _check_count(self, queue: FileQueue[Entry]) -> None:
        if queue.records is not None:
            self._source.check_count(queue.index, queue.records)

    def _claim_large_record(self, size: int) -> None:
        """Claim room for a record's pieces, their joined copy and the record before it.

        A reader keeps its claim for its next file, since the record outlives the reading of this.
        """
        if size > _HUGE_RECORD:
            self._memory.claim(self, 2 * size)
        elif size > self.reading.chunk_size:
            self._memory.claim(anyio.get_current_task().id, 3 * size)
