"""Reads files once, without shuffling, to count, verify, sample, index or cache them."""

from collections.abc import AsyncIterator, Iterable
from types import TracebackType
from typing import Self

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.items import Chunk, Damage, Item, Place
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.files.reading.pool import ReaderPool
from recordfeed_engine.files.reading.queues import FileQueue
from recordfeed_engine.files.reading.source import Source

_PARALLELISM = 16
# For each lane: the chunk being consumed, two queued, and two for the file that comes next.
_WINDOWS_HELD = 5


def _pass_through(items: list[Item]) -> tuple[list[Item], bool]:
    return items, True


class Scan:
    """Yields (file index, item), interleaving the files, with None as each file's last item.

    `lanes=1` keeps the files in order. A failure that is not damage is yielded instead of that
    None, and ends only its own file. With `headers_only`, the caller wants only the records'
    places, so payloads may be neither read nor checked. With `needs_copies`, the data cache may
    evict other files' copies to make room for these.
    """

    def __init__(
        self,
        source: Source,
        resources: Resources,
        indexes: Iterable[int] | None = None,
        lanes: int = _PARALLELISM,
        headers_only: bool = False,
        needs_copies: bool = False,
    ) -> None:
        chosen = range(len(source.files)) if indexes is None else list(indexes)
        self._files_left = len(chosen)
        self._lane_count = lanes = min(lanes, len(chosen))
        self._lanes: list[FileQueue[Item]] = []
        plan = (FileQueue(index, Place(), _pass_through) for index in chosen)
        window = resources.budget.look_ahead(source.storage.window)
        # A mapped file can change after its records were checked, so a scan that wants payloads
        # reads the original files into memory instead.
        self._pool = ReaderPool(
            source,
            plan,
            _PARALLELISM,
            lanes,
            resources,
            window,
            LocalFiles([source]),
            windows_held=_WINDOWS_HELD,
            checks_payloads=not headers_only,
            maps_originals=headers_only,
        )
        self._pool.reading.headers_only = headers_only
        self._pool.reading.needs_copies = needs_copies

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._pool.close()
        self._pool.reading.local.close()

    def abandon(self, index: int) -> None:
        """Stop reading this file. Its queued items and its final None are still yielded."""
        for queue in self._lanes:
            if queue.index == index:
                queue.is_abandoned = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Item | Error | None]:
        while self._files_left and len(self._lanes) < self._lane_count:
            await self._pool.wait_for(None)
            self._lanes += filter(None, [self._pool.take()])
            self._files_left -= 1
        if not self._lanes:
            raise StopAsyncIteration
        self.queue = queue = self._lanes.pop(0)  # callers may inspect the last item's queue
        await self._pool.wait_for(queue)
        item = queue.entries.popleft()
        if isinstance(item, Chunk | Damage):
            self._lanes.append(queue)
        return queue.index, item

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        """Yield only the chunks of records, and raise the first damage or failure."""
        async for index, item in self:
            if isinstance(item, Chunk):
                yield index, item
            elif item:
                raise item.error if isinstance(item, Damage) else item
