"""The reader pool: tasks that read files ahead of their consumer, within a bound in bytes.

Readers race only to fill their own queues. What is taken, and when, is the consumer's choice,
so timing cannot change the order.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Generic

import anyio

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Signal, all_of
from recordfeed_engine.files.reading.inflate import READ_UNIT
from recordfeed_engine.files.reading.progress import FileProgress
from recordfeed_engine.files.reading.queues import Entry, FileQueue
from recordfeed_engine.files.reading.requests import Requests
from recordfeed_engine.files.reading.small_files import (
    MOST_AT_ONCE,
    SMALL_FILE,
    Reading,
    read_small_files,
)
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File

SMALLEST_CHUNK, LARGEST_CHUNK = READ_UNIT, 2 * MIB
# For each lane: the chunk being consumed, two queued, and two for the file that comes next.
_WINDOWS_HELD = 5
_WINDOWS_IN_FREE_MEMORY = 96
_SMALLEST_SKIMMED, _SMALLEST_CHECKED_IN_PLACE = MIB, 4 * MIB  # of a file
_HUGE_RECORD = 32 * MIB  # is read only when the consumer waits for it, and so one at a time


class ReaderPool(Generic[Entry]):
    """Reads the files of `plan` in order, `parallelism` at a time.

    The consumer takes them in that same order, and keeps at most `lanes` of them at once. Pools
    that serve one stream each take a `share` of the read-ahead. With `skim`, large local records
    are only located, and without `needs_bytes` they are checked and let go. It reserves memory for
    its queues, unless their entries claim their own.
    """

    def __init__(
        self,
        source: Source,
        plan: Iterator[FileQueue[Entry]],
        parallelism: int,
        lanes: int,
        resources: Resources,
        share: float = 1,
        skim: bool = False,
        needs_bytes: bool = True,
        entries_are_charged: bool = False,
    ) -> None:
        self._source = source
        self._resources = resources
        # A file may fill several lanes.
        self._size = max(min(parallelism, len(source.files)), lanes)
        # The order does not depend on the read-ahead, so it gives way as memory fills up.
        affordable = resources.budget.free // _WINDOWS_IN_FREE_MEMORY
        window = int(min(source.storage.window, affordable) * share)
        chunk_size = min(window // max(self._size, 1), LARGEST_CHUNK) // READ_UNIT * READ_UNIT
        self._chunk_size = chunk_size = max(chunk_size, SMALLEST_CHUNK)
        self._plan = (
            (queue, FileProgress(source, queue.index, queue.place, chunk_size)) for queue in plan
        )
        self._planning = anyio.Lock(fast_acquire=True)
        self._files_taken, self._expects_small_files = 0, False
        self._reads_per_lane = max(1, window // (max(lanes, 1) * self._chunk_size))
        # A disk's read is soon over, so it needs no spare chunk to cover it.
        queued_chunks = self._reads_per_lane + (not source.storage.is_local)
        self._queue_bytes = self._chunk_size * queued_chunks - self._chunk_size // 2
        chunks = max(self._size, lanes * self._reads_per_lane)
        windows = 1 if entries_are_charged else _WINDOWS_HELD
        ordinary = windows * min(chunks * self._chunk_size, source.total_bytes)
        self._floor = Allowance(resources.budget, "reading ahead", ordinary)
        self._large_records = Allowance(
            resources.budget, "this stream's large records", remedy="lower file_parallelism"
        )
        # A stream may want just one batch, so on a disk more are begun only as files are taken.
        self._first_begun = max(lanes, 1) if source.storage.is_local else self._size
        self._untaken: deque[FileQueue[Entry]] = deque()
        self._paused: dict[anyio.Event, FileQueue[Entry] | None] = {}
        self._arrival = Signal()
        self._awaited: FileQueue[Entry] | None = None
        may_be_plain = source.storage.is_local and not source.compression_type
        self._skimming = skim and may_be_plain
        self._checks_in_place = not needs_bytes and may_be_plain
        self._has_skimmed, self._skims_under_way = False, 0
        self._failure: Error | None = None
        self._scope = resources.tasks.start(self._run_readers)

    @property
    def on_storage(self) -> bool:
        """Whether the consumer waits for a file whose reader waits for its bytes."""
        return self._awaited is not None and self._awaited.on_storage

    def stop_skimming(self) -> bool:
        """Whether it may have given unchecked records, or be about to."""
        self._skimming = False
        return self._has_skimmed or self._skims_under_way > 0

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
        """Until the queue has an entry or, given None, until there is a file to take."""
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
        self._floor.close()
        self._large_records.close()

    def _has_room(self, queue: FileQueue[Entry] | None) -> bool:
        if queue is None:
            return len(self._untaken) < min(self._first_begun + self._files_taken, self._size)
        if queue.on_demand:
            return queue is self._awaited and not queue.entries
        return queue.queued_bytes() < self._queue_bytes if queue.taken else not queue.entries

    async def _room_in(self, queue: FileQueue[Entry] | None) -> None:
        while not self._has_room(queue):
            self._paused[pause := anyio.Event()] = queue
            await pause.wait()

    def _announce(self, queue: FileQueue[Entry] | None) -> None:
        if queue is self._awaited:
            self._arrival.notify()

    async def _run_readers(self) -> None:
        try:
            await all_of([self._work] * self._size, self._size)
        except Error as failure:  # the plan's, since a file's goes into its queue
            self._failure = failure.copy()
            self._arrival.notify()

    async def _work(self) -> None:
        while reading := await self._next_file():
            queue, progress = reading
            try:
                await self._read_file(queue, progress)
                queue.end()
            except Exception as failure:
                queue.end(failure)
            self._announce(queue)

    async def _next_file(self) -> Reading[Entry] | None:
        """The next that needs a reader. They get them in order, or a lane could wait for ever."""
        async with self._planning:
            while begun := await self._begin_files():
                self._untaken += [queue for queue, _ in begun]
                self._announce(None)
                if not begun[-1][0].has_ended:
                    return begun[-1]
        return None

    async def _begin_files(self) -> list[Reading[Entry]]:
        await self._room_in(None)
        most = min(self._files_taken, len(self._source.files), MOST_AT_ONCE)
        if not self._expects_small_files or most <= 1:
            return list(islice(self._plan, 1))
        files = islice(self._plan, most)
        begun = await self._resources.compute.run(read_small_files, files, self._chunk_size)
        self._resources.totals.bytes_read += sum(progress.bytes_read for _, progress in begun)
        return begun

    async def _read_file(self, queue: FileQueue[Entry], progress: FileProgress) -> None:
        totals, compute = self._resources.totals, self._resources.compute
        while self._may_skim(progress.file) and queue.wanted and await self._skim(queue, progress):
            await self._room_in(queue)
        # Nothing is requested while the file is in a cache.
        with closing(Requests(self._source.storage, progress, self._resources.tasks)) as requests:
            while queue.wanted:
                data, counted = None, progress.bytes_read
                if requests and progress.needs_data:
                    queue.on_storage = True
                    data = await requests.oldest()
                    queue.on_storage = False
                entries = await compute.run(_advance, queue, progress, data)
                totals.bytes_read += progress.bytes_read - counted
                queue.entries.extend(entries or ())
                was_cached = entries is not None and data is None
                self._expects_small_files = was_cached and progress.file.size <= SMALL_FILE
                if (decoder := progress.decoder) and decoder.done:
                    return progress.check_count()
                self._announce(queue)
                if not was_cached:
                    requests.top_up(self._reads_per_lane if queue.taken and decoder else 1)
                collecting = decoder.pending_bytes if decoder else 0
                queue.on_demand = collecting > _HUGE_RECORD
                await self._room_in(queue)
                self._claim_large_record(collecting)

    def _may_skim(self, file: File) -> bool:
        if self._skimming:
            return file.size > _SMALLEST_SKIMMED
        return self._checks_in_place and file.size > _SMALLEST_CHECKED_IN_PLACE

    async def _skim(self, queue: FileQueue[Entry], progress: FileProgress) -> bool:
        counted, is_unchecked = progress.bytes_read, self._skimming
        self._skims_under_way += is_unchecked
        queue.on_storage = True
        entries = await self._resources.disk.run(_skim, queue, progress, not is_unchecked)
        queue.on_storage = False
        self._skims_under_way -= is_unchecked
        self._resources.totals.bytes_read += progress.bytes_read - counted
        if entries is None:
            return False
        self._has_skimmed |= is_unchecked
        queue.entries.extend(entries)
        self._announce(queue)
        return True

    def _claim_large_record(self, size: int) -> None:
        """For its pieces, their joined copy and its predecessor. The reader keeps the claim for
        its next file, since the record outlives the reading of this one."""
        if size > _HUGE_RECORD:
            self._large_records.claim(self, 2 * size)
        elif size > self._chunk_size:
            self._large_records.claim(anyio.get_current_task().id, 3 * size)


def _advance(
    queue: FileQueue[Entry], progress: FileProgress, data: Bytes | None
) -> Sequence[Entry] | None:
    items = progress.advance(data)
    return None if items is None else queue.refined(items, progress.is_plain)


def _skim(queue: FileQueue[Entry], progress: FileProgress, checked: bool) -> Sequence[Entry] | None:
    chunk = progress.skim(checked)
    return None if chunk is None else queue.refined([chunk], is_plain=True)
