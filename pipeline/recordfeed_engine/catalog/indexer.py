"""Gives a source's index: from memory, from disk, or built once however many ask."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.background import Background, Progress
from recordfeed_engine.catalog.index_building import TOO_LARGE, Indexed, build
from recordfeed_engine.catalog.index_files import IndexFiles
from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance, Budget
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.caching import not_at_random
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.index import FileIndex, FileLengths

# A large build keeps the storage busy by itself, while a small one mostly waits for answers.
_LARGE_BUILDS_AT_ONCE, _SMALL_BUILDS_AT_ONCE, _SMALL_BUILD_BYTES = 2, 32, 8 * MIB
_IDLE_BYTES, _IDLE_INDEXES = 128 * MIB, 2048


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
        """Return what is wrong with a record whose length is UNREADABLE."""
        if known := self.lengths[file].faults.get(number):
            return known.copy()
        error = DataLoss("it is damaged, or a value that chooses or measures it cannot be read")
        return error.at(source.files[file].path, number, self.files[file].place(number).offset)


@dataclass(eq=False)
class Indexing:
    """The work of getting one source's index for each of some selectors, in one reading."""

    source: Source
    selectors: Sequence[Selector | None]
    plain_only: bool  # a compressed file is refused, unless the data cache takes a copy of it
    bytes_done: int = 0  # stored bytes whose indexes are loaded or built
    lock: anyio.Lock = field(default_factory=anyio.Lock)

    def advance(self, size: int) -> None:
        self.bytes_done += size

    def key_for(self, selector: Selector | None) -> Hashable:
        return self.source.identity, selector and selector.identity, self.plain_only


def share_done(indexings: Sequence[Indexing]) -> float:
    total = sum(each.source.total_bytes for each in indexings)
    return sum(each.bytes_done for each in indexings) / max(total, 1)


class Indexer:
    def __init__(self, folder: Path | None, root: str, resources: Resources) -> None:
        self.stored = IndexFiles(folder, root)
        self._resources = resources
        self._large_builds = anyio.Semaphore(_LARGE_BUILDS_AT_ONCE)
        self._small_builds = anyio.Semaphore(_SMALL_BUILDS_AT_ONCE)
        self._background: Background[SourceIndex] = Background(resources.tasks)
        self._indexings: WeakValueDictionary[Hashable, Indexing] = WeakValueDictionary()
        self._file_indexes: WeakValueDictionary[File, FileIndex] = WeakValueDictionary()
        self._in_use: WeakValueDictionary[Hashable, SourceIndex] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, SourceIndex] = OrderedDict()
        self._recent_bytes = 0

    async def get(
        self,
        source: Source,
        selector: Selector | None = None,
        plain_only: bool = False,
        deadline: float = math.inf,
    ) -> SourceIndex:
        """At the deadline it raises Unavailable with `progress`, and the build goes on."""
        indexing = self.indexing(source, [selector], plain_only)
        if index := self._in_use.get(indexing.key_for(selector)):
            return index

        async def work(progress: Progress) -> SourceIndex:
            progress.follow(lambda: share_done([indexing]))
            return (await self.finish(indexing))[0]

        return await self._background.result(indexing.key_for(selector), work, deadline)

    def indexing(
        self, source: Source, selectors: Sequence[Selector | None], plain_only: bool
    ) -> Indexing:
        """Return the work that `finish` will do. All who want the same indexes get the same."""
        new = Indexing(source, selectors, plain_only)
        return self._indexings.setdefault(tuple(map(new.key_for, selectors)), new)

    async def finish(self, indexing: Indexing) -> list[SourceIndex]:
        """Return an index for each of its selectors."""
        async with indexing.lock:
            selectors = {indexing.key_for(each): each for each in indexing.selectors}
            found = {key: index for key in selectors if (index := self._in_use.get(key))}
            if lacking := {key: each for key, each in selectors.items() if key not in found}:
                made = await self._load_or_build(indexing, list(lacking.values()))
                for key, index in zip(lacking, made, strict=True):
                    found[key] = index
                    self._keep(key, index)
            indexing.bytes_done = indexing.source.total_bytes
        return [found[indexing.key_for(each)] for each in indexing.selectors]

    async def known_counts(self, files: Sequence[File]) -> list[int | None]:
        """Return the records in each file that has an index which shows no damage."""

        def count(file: File) -> int | None:
            index = self._file_indexes.get(file) or self.stored.load_index(file)
            return None if index is None or index.is_cut or index.has_damage else len(index)

        return await self._resources.disk.run(list, map(count, files))

    async def forget(self, file: File) -> None:
        """Drop the index of a file that it does not fit, since that changed without showing it."""
        self._file_indexes.pop(file, None)
        self._in_use.clear()
        self._recent.clear()
        self._recent_bytes = 0
        await self._resources.disk.run(self.stored.forget, file)

    def _keep(self, key: Hashable, index: SourceIndex) -> None:
        """A large index is kept only while it is in use, unless it could not be stored."""
        self._in_use[key] = index
        if key not in self._recent and (index.nbytes <= _IDLE_BYTES or not index.is_stored):
            self._recent[key] = index
            self._recent_bytes += index.nbytes
        while len(self._recent) > 1 and (
            len(self._recent) > _IDLE_INDEXES or self._recent_bytes > _IDLE_BYTES
        ):
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    async def _load_or_build(
        self, indexing: Indexing, wanted: Sequence[Selector | None]
    ) -> list[SourceIndex]:
        source, disk = indexing.source, self._resources.disk
        selectors = [selector for selector in wanted if selector]
        indexing.bytes_done, is_stored = 0, True
        files = await disk.run(self._load, indexing, selectors)

        def store(finished: dict[int, Indexed]) -> None:
            nonlocal is_stored
            for number, indexed in finished.items():
                files[number], file = indexed, source.files[number]
                is_stored &= self.stored.store_index(file, indexed.index)
                for selector, lengths in zip(selectors, indexed.lengths, strict=True):
                    is_stored &= self.stored.store_lengths(file, selector.identity, lengths)

        if missing := [number for number in range(len(source.files)) if number not in files]:
            is_small = source.total_bytes - indexing.bytes_done <= _SMALL_BUILD_BYTES
            async with self._small_builds if is_small else self._large_builds:
                reading = source, missing, selectors, indexing.plain_only
                await build(*reading, self._resources, indexing.advance, store)

        def assemble(selector: Selector | None) -> SourceIndex:
            in_order = [files[number] for number in range(len(source.files))]
            indexes, lengths = [each.index for each in in_order], []
            if selector:
                place = selectors.index(selector)
                lengths = [each.lengths[place] for each in in_order]
            nbytes = sum(each.nbytes for each in indexes) + sum(each.nbytes for each in lengths)
            return SourceIndex(indexes, lengths, nbytes, is_stored)

        made = await disk.run(list, map(assemble, wanted))
        self._file_indexes.update(zip(source.files, made[0].files, strict=True))
        return made

    def _load(self, indexing: Indexing, selectors: Sequence[Selector]) -> dict[int, Indexed]:
        """Return, by their numbers, the files for which everything is known already. Blocks."""
        source, loaded = indexing.source, {}
        for number, file in enumerate(source.files):
            index = self._file_indexes.get(file) or self.stored.load_index(file)
            # Reading a plain file is what refuses a `compression_type` that it does not have.
            if index is None or (source.compression_type and index.is_plain and len(index)):
                continue
            if indexing.plain_only and not index.is_plain and not source.cache:
                raise not_at_random(source, file)
            found = (self.stored.load_lengths(file, selector.identity) for selector in selectors)
            lengths = [each for each in found if each and len(each.lengths) == len(index)]
            if len(lengths) == len(selectors):
                if not index.is_cut:
                    source.check_count(number, len(index))
                loaded[number] = Indexed(index, lengths)
                indexing.advance(file.size)
        return loaded
