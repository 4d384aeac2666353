"""Owns what a server's streams share: threads, memory, storage, feeds and counts."""

import logging
import math
import time
from collections import deque
from collections.abc import Hashable
from itertools import count
from pathlib import Path
from typing import Any, Self

import anyio

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.core.activity import Totals
from recordfeed_engine.core.errors import ResourceExhausted, Unavailable
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.core.memory import Budget
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Tasks
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.data_cache import DataCache
from recordfeed_engine.files.storage.roots import open_storage
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.feed import Feed, Follower
from recordfeed_engine.stream.job import Output
from recordfeed_engine.stream.named import NamedStreams
from recordfeed_engine.stream.plan import plan_stream
from recordfeed_engine.stream.saving.store import Snapshots
from recordfeed_engine.stream.stream import Stream

log = logging.getLogger("recordfeed")

_SECONDS_PER_LOOK = 0.05
_ENDED_KEPT = 20


class Engine:
    """Use it with `async with`, after `load_kernels`."""

    def __init__(
        self,
        root: str,
        limits: Limits,
        threads: int | None = None,
        follow_symlinks: bool = False,
        state_dir: Path | None = None,
        index_dir: Path | None = None,
        patience: float = math.inf,
    ) -> None:
        self.limits = limits
        disk = Pool("disk", limits.max_open_files)
        storage = open_storage(root, disk, follow_symlinks)
        cache = None
        if limits.data_cache:
            cache = DataCache(limits.data_cache, limits.data_cache_bytes, storage.root, disk)
        compute = Pool("compute", threads or usable_cpus(), express=True)
        self.resources = Resources(compute, disk, Tasks(), Budget(limits.memory_limit), Totals())
        self.catalog = Catalog(storage, limits, self.resources, index_dir, patience, cache)
        self.named = NamedStreams(self.open_stream, self.resources, limits)
        self.snapshots = Snapshots(state_dir, self.catalog, self.open_stream)
        self.streams: dict[Stream, int] = {}  # each with its number in the log
        self.ended: deque[dict[str, Any]] = deque(maxlen=_ENDED_KEPT)
        self.feeds: dict[Hashable, list[Feed]] = {}
        self.stopping = False
        self._numbers = count(1)
        self._watching = False

    async def __aenter__(self) -> Self:
        await self.snapshots.tidy()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self.snapshots.close()
        for stream in list(self.streams):
            stream.close()
        await self.resources.tasks.aclose()
        self.resources.compute.close()
        self.resources.disk.close()

    async def open_stream(
        self,
        options: StreamOptions,
        render: Render = lambda features, _: features,
        name: str | None = None,
        may_shorten: bool = False,
    ) -> Stream:
        """The caller closes the stream. `render` gives each batch's body, on a worker thread.

        `may_shorten` says that it can take the integers of `core/tensors/shortened.py`.
        """
        self._check_room()
        plan = await plan_stream(options, self.catalog, self.snapshots.open)
        self._check_room()
        follower = Follower(
            plan.feed, plan.start, (options.rank, options.step_offset), self.feeds, self.resources
        )
        output = Output(render, may_shorten, keeps_apart=name is not None)
        stream = Stream(plan, follower, output, self.resources, self._closed)
        stream.name = name
        self.streams[stream] = next(self._numbers)
        if not self._watching:
            self._watching = True
            self.resources.tasks.start(self._watch_waits)
        self._log("started", stream, ("source", "files", "rank", "world_size", "resumed"))
        return stream

    def stop(self) -> None:
        """Tell every stream, and everyone who asks for one later, to resume elsewhere."""
        self.stopping = True
        for named in self.named.by_name.values():
            named.close(_shutting_down())
        for stream in self.streams:
            stream.fail(_shutting_down())

    def describe(self, stream: Stream) -> dict[str, Any]:
        options = stream.plan.options
        return {
            "id": self.streams[stream],
            "name": stream.name,
            "source": options.source_name,
            "files": sum(len(each.source.files) for each in stream.plan.feed.sources),
            "rank": options.rank,
            "world_size": options.world_size,
            "resumed": bool(options.cursor),
            "seconds": round(time.monotonic() - stream.started, 3),
            "batches": stream.batches,
            "records": stream.records,
            "skipped": stream.skipped,
            "waited": {cause: round(seconds, 3) for cause, seconds in stream.waited.items()},
        }

    async def _watch_waits(self) -> None:
        """Streams' time is shared among its causes by looking often, which costs them nothing."""
        looked = time.monotonic()
        while self.streams:
            await anyio.sleep(_SECONDS_PER_LOOK * (1 + len(self.streams) // 100))
            before, looked = looked, time.monotonic()
            self._note_waits(before, looked)
        self._watching = False

    def _note_waits(self, before: float, now: float) -> None:
        for stream in self.streams:
            cause, seconds = stream.waiting_for, now - max(before, stream.started)
            stream.waited[cause] += seconds
            self.resources.totals.waited[cause] += seconds

    def _check_room(self) -> None:
        if self.stopping:
            raise _shutting_down()
        if len(self.streams) >= self.limits.max_streams:
            raise ResourceExhausted(f"{len(self.streams)} streams are open already (--max-streams)")

    def _closed(self, stream: Stream) -> None:
        if stream in self.streams:
            ending = stream.failure.code if stream.failure else stream.reason or "left"
            self._log("ended", stream, ("seconds", "batches", "records", "skipped"), reason=ending)
            if stream.plan.options.max_batches != 1:  # previews would push real streams off
                self.ended.append(self.describe(stream) | {"reason": ending})
            del self.streams[stream]
            stream.plan.listed.close()

    def _log(self, event: str, stream: Stream, names: tuple[str, ...], **more: str) -> None:
        described = self.describe(stream)
        fields = more | {name: described[name] for name in names}
        text = " ".join(f"{name}={value!r}" for name, value in fields.items())
        extra = {"fields": {"event": event, "stream": described["id"], **fields}}
        log.info("stream %d %s: %s", described["id"], event, text, extra=extra)


def _shutting_down() -> Unavailable:
    return Unavailable("the server is shutting down; resume from the last cursor")
