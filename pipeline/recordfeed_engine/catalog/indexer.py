"""Gives a source's index: from memory, from disk, or built once however many ask."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.index_building import TOO_LARGE, build, compressed
from recordfeed_engine.catalog.index_files import IndexFiles
from recordfeed_engine.core.errors import DataLoss, Error, Unavailable, reportable
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance, Budget
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.index import FileIndex, FileLengths

_BUILDS_AT_ONCE = 2
_SECONDS_TO_COLLECT = 20  # for those who were told to ask again
_IDLE_BYTES, _IDLE_INDEXES = 128 * MIB, 1024


@dataclass(eq=False)
class SourceIndex:
    files: list[FileIndex]
    lengths: list[FileLengths]  # empty without a selector
    nbytes: int
    is_stored: bool
    _memory: Allowance | None = None
    _users: int = 0

    def claim(self, budget: Budget) -> None:
        """It is charged once, for as long as any feed uses it."""
        self._memory = self._memory or Allowance(budget, "the index", self.nbytes, remedy=TOO_LARGE)
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._memory and not self._users:
            self._memory.close()
            self._memory = None

    def shard(self, index: int, count: int) -> "SourceIndex":
        files, lengths = self.files[index::count], self.lengths[index::count]
        return (
            SourceIndex(files, lengths, self.nbytes // count, self.is_stored) if count > 1 else self
        )

    def fault(self, source: Source, file: int, number: int) -> Error:
        """Of a record that is UNREADABLE."""
        if known := self.lengths[file].faults.get(number):
            return known.copy()
        error = DataLoss("it is damaged, or a value that chooses or measures it cannot be read")
        return error.at(source.files[file].path, number, self.files[file].place(number).offset)


@dataclass
class Build:
    total: int  # stored bytes
    done: int = 0
    asked: float = 0
    finished: anyio.Event = field(default_factory=anyio.Event)
    result: SourceIndex | Error | None = None


class Indexer:
    def __init__(self, folder: Path | None, root: str, resources: Resources) -> None:
        self.stored = IndexFiles(folder, root)
        self.builds: dict[Hashable, Build] = {}
        self._resources = resources
        self._building = anyio.CapacityLimiter(_BUILDS_AT_ONCE)
        self._indexes: WeakValueDictionary[File, FileIndex] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[Hashable, SourceIndex] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, SourceIndex] = OrderedDict()

    async def get(
        self,
        source: Source,
        selector: Selector | None = None,
        plain_only: bool = False,
        deadline: float = math.inf,
    ) -> SourceIndex:
        """At the deadline it raises Unavailable with `progress`, and the build goes on."""
        key = source.identity, selector and selector.identity, plain_only
        if key in self.builds:
            self.builds[key].asked = anyio.current_time()
        if index := self._in_use.get(key):
            return index
        if key not in self.builds:
            self.builds[key] = Build(source.total_bytes)
            self._resources.tasks.start(partial(self._run, key, source, selector, plain_only))
        started = self.builds[key]
        with anyio.CancelScope(deadline=deadline):
            await started.finished.wait()
        if isinstance(started.result, Error):
            if self.builds.get(key) is started:  # whoever asks next gets a fresh try
                del self.builds[key]
            raise started.result.copy()
        if started.result is None:
            progress = started.done / max(started.total, 1)
            raise Unavailable("the index is being built; ask again", progress=progress)
        return started.result

    async def forget(self, file: File) -> None:
        """It does not fit the file, which has changed without showing it."""
        self._indexes.pop(file, None)
        self._in_use.clear()
        self._recent.clear()
        self.builds = {key: each for key, each in self.builds.items() if each.result is None}
        await self._resources.disk.run(self.stored.forget, file)

    async def _run(
        self, key: Hashable, source: Source, selector: Selector | None, plain_only: bool
    ) -> None:
        started = self.builds[key]
        try:
            started.result = await self._load_or_build(source, selector, plain_only, started)
            self._keep(key, started.result)
        except Exception as failure:
            started.result = reportable(failure)
        started.finished.set()
        started.asked = anyio.current_time()
        is_at_hand = key in self._recent and self._recent[key].is_stored
        while not is_at_hand and anyio.current_time() < started.asked + _SECONDS_TO_COLLECT:
            await anyio.sleep_until(started.asked + _SECONDS_TO_COLLECT)
        if self.builds.get(key) is started:
            del self.builds[key]

    def _keep(self, key: Hashable, index: SourceIndex) -> None:
        """A large one is kept only while it is in use, unless it could not be stored."""
        self._in_use[key] = index
        if index.nbytes <= _IDLE_BYTES or not index.is_stored:
            self._recent[key] = index
        while len(self._recent) > 1 and (
            len(self._recent) > _IDLE_INDEXES
            or sum(each.nbytes for each in self._recent.values()) > _IDLE_BYTES
        ):
            self._recent.popitem(last=False)

    async def _load_or_build(
        self, source: Source, selector: Selector | None, plain_only: bool, started: Build
    ) -> SourceIndex:
        disk, files = self._resources.disk, source.files
        indexes = [self._indexes.get(file) for file in files]
        lengths: list[FileLengths | None] = [None] * len(files) if selector else []
        await disk.run(self._load, files, selector, indexes, lengths)
        missing, is_stored = [], True
        for number, (file, index) in enumerate(zip(files, indexes, strict=True)):
            if index is not None and plain_only and not index.is_plain:
                raise compressed(file)
            if index is None or (selector and lengths[number] is None):
                missing.append(number)
                continue
            started.done += file.size
            if not index.is_cut:
                source.check_count(number, len(index))

        def advance(size: int) -> None:
            started.done += size

        async def keep(number: int, index: FileIndex, measured: FileLengths | None) -> None:
            nonlocal is_stored
            indexes[number] = index
            is_stored &= await disk.run(self.stored.store_index, files[number], index)
            if selector and measured:
                lengths[number] = measured
                store = self.stored.store_lengths
                is_stored &= await disk.run(store, files[number], selector.identity, measured)

        if missing:
            async with self._building:
                await build(source, missing, selector, plain_only, self._resources, advance, keep)
        whole = [index for index in indexes if index is not None]
        measured = [each for each in lengths if each is not None]
        self._indexes.update(zip(files, whole, strict=True))
        nbytes = await disk.run(sum, (index.nbytes for index in whole))
        nbytes += sum(each.nbytes for each in measured)
        return SourceIndex(whole, measured, nbytes, is_stored)

    def _load(
        self,
        files: Sequence[File],
        selector: Selector | None,
        indexes: list[FileIndex | None],
        lengths: list[FileLengths | None],
    ) -> None:
        for number, file in enumerate(files):
            if indexes[number] is None:
                indexes[number] = self.stored.load_index(file)
            if selector and (index := indexes[number]) is not None:
                found = self.stored.load_lengths(file, selector.identity)
                lengths[number] = found if found and len(found.lengths) == len(index) else None
