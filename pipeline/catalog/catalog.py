"""Answers questions about the files under ROOT, and remembers until the files change."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from pipeline.reading.finding import find_files
from pipeline.reading.items import Chunk, Damage
from pipeline.reading.scan import Scan
from pipeline.reading.source import Source
from pipeline.runtime.limits import Limits
from pipeline.runtime.resources import Resources
from pipeline.storage.base import Storage
from pipeline.survey.inference import Survey
from pipeline.survey.sampling import survey_of

Value = TypeVar("Value")

_SURVEYS_KEPT = 32


class _Recent(OrderedDict[Hashable, Value], Generic[Value]):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def keep(self, key: Hashable, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)


class Catalog:
    def __init__(self, storage: Storage, limits: Limits, resources: Resources) -> None:
        self.storage = storage
        self.limits = limits
        self.resources = resources
        self._counts: _Recent[int] = _Recent(limits.max_files)
        self._surveys: _Recent[Survey] = _Recent(_SURVEYS_KEPT)
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def source(self, pattern: str | Sequence[str], compression_type: str = "") -> Source:
        listing = await find_files(self.storage, pattern, self.limits, self.resources.disk)
        return Source(self.storage, listing.files, self.limits, compression_type)

    def known_counts(self, source: Source) -> list[int | None]:
        """What `count` remembers, without reading."""
        return [self._counts.get((file, source.compression_type)) for file in source.files]

    async def count(self, source: Source) -> list[int]:
        """The records in each file. Damage is raised, never counted around."""
        async with await self._one_at_a_time("count", source):
            known = self.known_counts(source)
            counted: Counter[int] = Counter()
            wanted = [index for index, count in enumerate(known) if count is None]
            with Scan(source, self.resources, wanted) as scan:
                async for index, item in scan:
                    if isinstance(item, Chunk):
                        counted[index] += len(item)
                    elif item is None:
                        key = source.files[index], source.compression_type
                        self._counts.keep(key, counted[index])
                    else:
                        raise item.error if isinstance(item, Damage) else item
        return [counted[index] if count is None else count for index, count in enumerate(known)]

    async def survey(self, source: Source) -> Survey:
        """What a fixed sample of the records holds. Damage is left for a stream to report."""
        async with await self._one_at_a_time("survey", source):
            if (survey := self._surveys.get(source.identity)) is None:
                survey = await survey_of(source, self.resources)
            self._surveys.keep(source.identity, survey)
        return survey

    async def _one_at_a_time(self, work: str, source: Source) -> asyncio.Lock:
        """All ranks ask at once; the first does the reading and the others find it remembered."""
        identity = await self.resources.compute.run(getattr, source, "identity")
        return self._locks.setdefault((work, identity), asyncio.Lock())
