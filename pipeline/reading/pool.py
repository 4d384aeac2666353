"""The reader pool: tasks that read files ahead of their consumer, within a bound in bytes.

Readers race only to fill their own queues. What is taken, and when, is the consumer's choice,
so timing cannot change the order.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from pipeline.native.jit import Bytes
from pipeline.reading.inflate import READ_UNIT
from pipeline.reading.items import Chunk, Item, Place
from pipeline.reading.progress import FileProgress
from pipeline.reading.source import Source
from pipeline.runtime.activity import Stopwatch
from pipeline.runtime.errors import Error, reportable
from pipeline.runtime.limits import KIB, MIB
from pipeline.runtime.memory import Allowance
from pipeline.runtime.resources import Resources
from pipeline.storage.base import File

SMALLEST_CHUNK, LARGEST_CHUNK = READ_UNIT, 2 * MIB
# For each lane: the chunk being consumed, two queued, and two for the file that comes next.
_WINDOWS_HELD = 5
_WINDOWS_IN_FREE_MEMORY = 96
_DAMAGE_BYTES = KIB


class FileQueue:
    """One file's items, from a reader on the event loop to a consumer on any one thread.

    The last item is None at the file's end, or the Error that stopped the reader.
    """

    def __init__(self, index: int, place: Place) -> None:
        self.index = index  # in the source's files
        self.place = place
        self.items: deque[Item | Error | None] = deque()
        self.taken = self.abandoned = False
        self.waiting_on_storage = Stopwatch()

    def queued_bytes(self) -> int:
        items = self.items.copy()  # the consumer may be taking from it
        return sum(item.nbytes if isinstance(item, Chunk) else _DAMAGE_BYTES for item in items)


class ReaderPool:
    """Reads the files of `plan` in order, `parallelism` at a time.

    The consumer takes them in that same order, and keeps at most `lanes` of them at once.
    """

    def __init__(
        self,
        source: Source,
        plan: Iterator[tuple[int, Place]],
        parallelism: int,
        lanes: int,
        resources: Resources,
    ) -> None:
        self._source = source
        self._plan = plan
        self._resources = resources
        self._size = min(max(parallelism, lanes), len(source.files))
        # The order does not depend on the read-ahead, so it gives way as memory fills up.
        free = resources.budget.limit - resources.budget.reserved
        window = min(source.storage.window, free // _WINDOWS_IN_FREE_MEMORY)
        chunk_size = min(window // max(self._size, 1), LARGEST_CHUNK) // READ_UNIT * READ_UNIT
        self._chunk_size = max(chunk_size, SMALLEST_CHUNK)
        self._reads_a_lane = max(1, window // (max(lanes, 1) * self._chunk_size))
        self._queue_bytes = self._chunk_size * (2 * self._reads_a_lane + 1) // 2
        chunks = max(self._size, lanes * self._reads_a_lane)
        ordinary = _WINDOWS_HELD * min(chunks * self._chunk_size, source.total_bytes)
        self._floor = Allowance(resources.budget, "reading ahead", ordinary)
        self._large_records = Allowance(resources.budget, "this stream's large records")
        self._untaken: deque[FileQueue] = deque()
        self._paused: dict[asyncio.Future[None], FileQueue | None] = {}
        self._arrival = asyncio.Event()
        self._awaited: FileQueue | None = None
        self._waited_on_storage: Callable[[], float] = lambda: 0.0
        self._tasks = [asyncio.create_task(self._work()) for _ in range(self._size)]

    @property
    def waiting_on_storage(self) -> float:
        """The consumer's seconds, the current wait included."""
        return self._waited_on_storage()

    def take(self) -> FileQueue | None:
        """The plan's next file, if a reader has begun it. Safe on the consumer's thread."""
        if not self._untaken:
            return None
        queue = self._untaken.popleft()
        queue.taken = True
        return queue

    def resume_readers(self) -> None:
        """The consumer calls this on the event loop after taking files or items."""
        for pause, queue in list(self._paused.items()):
            if self._has_room(queue):
                del self._paused[pause]
                pause.set_result(None)

    async def wait_for(self, queue: FileQueue | None) -> None:
        """Until the queue has an item or, given None, until there is a file to take."""
        self.resume_readers()
        self._awaited = queue
        if queue:
            earlier = self.waiting_on_storage - queue.waiting_on_storage.seconds
            self._waited_on_storage = lambda: earlier + queue.waiting_on_storage.seconds
        while not (queue.items if queue else self._untaken):
            self._arrival.clear()
            await self._arrival.wait()
        total = self.waiting_on_storage
        self._waited_on_storage = lambda: total

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._paused.clear()
        self._untaken.clear()
        self._tasks.clear()
        self._floor.close()
        self._large_records.close()

    def _has_room(self, queue: FileQueue | None) -> bool:
        if queue is None:
            return len(self._untaken) < self._size
        return queue.queued_bytes() < self._queue_bytes if queue.taken else not queue.items

    async def _room_in(self, queue: FileQueue | None) -> None:
        while not self._has_room(queue):
            pause = asyncio.get_running_loop().create_future()
            self._paused[pause] = queue
            await pause

    def _announce(self, queue: FileQueue | None) -> None:
        if queue is self._awaited:
            self._arrival.set()

    async def _work(self) -> None:
        while True:
            await self._room_in(None)
            if (planned := next(self._plan, None)) is None:
                return
            queue = FileQueue(*planned)
            self._untaken.append(queue)
            self._announce(None)
            try:
                await self._read_file(queue)
                queue.items.append(None)
            except Exception as failure:
                queue.items.append(reportable(failure))
            self._announce(queue)

    async def _read_file(self, queue: FileQueue) -> None:
        file = self._source.files[queue.index]
        progress = FileProgress(self._source, file, queue.place, self._chunk_size)
        reads: deque[asyncio.Task[Bytes]] = deque()  # stays empty while the file is in a cache
        try:
            while not queue.abandoned:
                data, counted = None, progress.bytes_read
                if reads and progress.needs_data:
                    with queue.waiting_on_storage:
                        data = await reads.popleft()
                items = await self._resources.compute.run(progress.advance, data)
                self._resources.totals.bytes_read += progress.bytes_read - counted
                if decoder := progress.decoder:
                    queue.items.extend(items or ())
                    if decoder.done:
                        return
                    self._announce(queue)
                    self._claim_large_record(decoder.pending_bytes)
                if items is None or data is not None:
                    depth = self._reads_a_lane if queue.taken and decoder else 1
                    self._request(file, progress, reads, depth)
                await self._room_in(queue)
        finally:
            for read in reads:
                if not read.cancel() and not read.cancelled():
                    read.exception()  # nobody needs these bytes any more

    def _request(
        self, file: File, progress: FileProgress, reads: deque[asyncio.Task[Bytes]], depth: int
    ) -> None:
        offsets = range(progress.offset, file.size, self._chunk_size)
        for offset in offsets[len(reads) : depth]:
            read = self._source.storage.read(file, offset, progress.size_at(offset))
            reads.append(asyncio.create_task(read))

    def _claim_large_record(self, size: int) -> None:
        """For its pieces, their joined copy and its predecessor. The reader keeps the claim for
        its next file, since the record outlives the reading of this one."""
        if size > self._chunk_size:
            self._large_records.claim(asyncio.current_task(), 3 * size)
