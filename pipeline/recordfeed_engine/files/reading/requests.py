"""The reads of one file that are in flight."""

from collections import deque
from functools import partial

import anyio

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tasks import Tasks
from recordfeed_engine.files.reading.progress import FileProgress
from recordfeed_engine.files.storage.base import Storage


class _Request:
    result: Bytes | Error

    def __init__(self) -> None:
        self.answered = anyio.Event()


class Requests:
    def __init__(self, storage: Storage, progress: FileProgress, tasks: Tasks) -> None:
        self._storage = storage
        self._progress = progress
        self._tasks = tasks
        self._pending: deque[tuple[_Request, anyio.CancelScope]] = deque()

    def __len__(self) -> int:
        return len(self._pending)

    def top_up(self, depth: int) -> None:
        """Have the next `depth` chunks on request."""
        progress = self._progress
        offsets = range(progress.offset, progress.file.size, progress.chunk_size)
        for offset in offsets[len(self._pending) : depth]:
            request = _Request()
            read = partial(self._read, request, offset, progress.size_at(offset))
            self._pending.append((request, self._tasks.start(read)))

    async def oldest(self) -> Bytes:
        request, _ = self._pending[0]
        await request.answered.wait()
        self._pending.popleft()
        if isinstance(request.result, Error):
            raise request.result.copy()
        return request.result

    def close(self) -> None:
        while self._pending:
            self._pending.pop()[1].cancel()

    async def _read(self, request: _Request, offset: int, size: int) -> None:
        try:
            request.result = await self._storage.read(self._progress.file, offset, size)
        except Exception as failure:
            request.result = reportable(failure)
        request.answered.set()
