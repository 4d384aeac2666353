"""Answers questions about the files under ROOT, and remembers until the files change."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import anyio
import numpy as np

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.selection.facts import Key
from recordfeed_engine.batch.selection.selector import Lengths, Selector
from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.catalog.choice import Choice, Part, TfdsSource, part_of, parts_of
from recordfeed_engine.catalog.codecs import has_newer_codec
from recordfeed_engine.catalog.indexer import Indexer
from recordfeed_engine.catalog.listings import Listings, Member
from recordfeed_engine.catalog.spec_files import SpecFiles
from recordfeed_engine.catalog.survey.binding import bind_where
from recordfeed_engine.catalog.survey.declared import Declared
from recordfeed_engine.catalog.survey.inference import Survey, columns_for
from recordfeed_engine.catalog.survey.sampling import survey_of
from recordfeed_engine.catalog.tfds.dataset import open_dataset
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.dtypes import DType
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.files.reading.finding import find_files
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import Storage
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.sources import ChoiceOptions
from recordfeed_engine.order.global_kernels import UNREADABLE

Value = TypeVar("Value")

_SOURCES_KEPT = 2048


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
    """`patience` is the seconds that a request waits for an index, before it must ask again."""

    def __init__(
        self,
        storage: Storage,
        limits: Limits,
        resources: Resources,
        index_folder: Path | None = None,
        patience: float = math.inf,
    ) -> None:
        self.storage = storage
        self.limits = limits
        self.resources = resources
        self.patience = patience
        self.indexer = Indexer(index_folder, storage.root, resources)
        self.spec_files = SpecFiles(storage, limits, resources)
        self._listings = Listings()
        self._counts: _Recent[int] = _Recent(limits.max_files)
        self._surveys: _Recent[Survey] = _Recent(_SOURCES_KEPT)
        self._newer_codecs: _Recent[bool] = _Recent(_SOURCES_KEPT)
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()

    def deadline(self) -> float:
        return anyio.current_time() + self.patience

    async def source(
        self, pattern: str | Sequence[str], compression_type: str = "", member: Member | None = None
    ) -> Source:
        """`member` tells the ranks of a job apart, which may then share one listing."""

        async def list_files() -> Source:
            found = await find_files(self.storage, pattern, self.limits, self.resources.disk)
            source = Source(
                self.storage,
                found.files,
                self.limits,
                compression_type,
                warnings=found.warnings,
                released_files=found.released,
            )
            return await self.settled(source)

        key = pattern if isinstance(pattern, str) else tuple(pattern), compression_type
        return await self._listings.get(key, member, list_files)

    async def choose(self, options: ChoiceOptions, member: Member | None = None) -> Choice:
        """Finds the files. It reads no records."""
        if options.tfds is None:
            assert options.file_pattern is not None, "check_source comes first"
            if options.split and options.split.is_named:
                options.split.ranges(0)  # refuses the name before any counting
            source = await self.source(options.file_pattern, options.compression_type, member)
        else:
            source = await self._tfds(options.tfds, options.split, options.compression_type, member)
        return Choice(source, options.split, options.where)

    async def settled(self, source: Source) -> Source:
        """With its digests worked out, which is too slow for the event loop."""
        await self.resources.compute.run(lambda: (source.identity, source.total_bytes))
        return source

    async def shard(self, source: Source, index: int, count: int) -> Source:
        return source if count == 1 else await self.settled(source.shard(index, count))

    async def merged_survey(self, choices: Mapping[str | None, Choice]) -> Survey:
        surveys = {}
        for name, choice in choices.items():
            try:
                surveys[name or ""] = await self.survey(choice.source)
            except Error as error:
                raise error.within(name) from None
        return (
            surveys[""]
            if None in choices
            else await self.resources.compute.run(Survey.merged, surveys)
        )

    async def columns(
        self, options: FeatureOptions, choices: Mapping[str | None, Choice]
    ) -> list[Column]:
        """What the options leave open is as TFDS folders declare it, or else is inferred."""
        options = await self.spec_files.attach(options)
        known: Survey | Declared = Survey(self.limits)
        datasets = {
            name or "": choice.dataset for name, choice in choices.items() if choice.dataset
        }
        if len(datasets) == len(choices):
            known = Declared.merged({name: each.specs for name, each in datasets.items()})
        elif options.needs_inference:
            known = await self.merged_survey(choices)
        return await self.resources.compute.run(columns_for, options, known, self.limits)

    async def parts(self, choice: Choice, deadline: float = math.inf) -> Sequence[Part] | None:
        """What its `split` chooses, in the order written; None for every file, whole."""
        if isinstance(choice.source, TfdsSource):
            return choice.source.parts
        if choice.split is None:
            return None
        index = await self.indexer.get(choice.source, deadline=deadline)
        parts = parts_of(choice.split, [len(file) for file in index.files])
        return await self.resources.compute.run(list, parts)

    async def selector(
        self,
        where: Where | None,
        lengths: Lengths | None,
        sources: Sequence[Source],
        doubts: Doubts | None = None,
        columns: Sequence[Column] = (),
    ) -> Selector | None:
        """The names in `where` may be any that these sources have, with the first one's types."""
        condition, types = None, dict[Key, DType | None]()
        if where:
            surveys = [await self.survey(source) for source in sources]
            for survey in reversed(surveys):
                types |= survey.stored_types()
            declared = [each.dataset.specs for each in sources if isinstance(each, TfdsSource)]
            condition = await self.resources.compute.run(
                bind_where, where, surveys, declared, columns
            )
            if doubts and (error := condition.misleading):
                doubts.refuse("misleading_where", error.message, **error.details)
        elif lengths is None:
            return None
        stored = sorted((key, dtype and dtype.name) for key, dtype in types.items())
        identity = ascii((where and where.canonical, stored, lengths and lengths.identity))
        identity += condition.assumptions if condition else ""
        return Selector(condition, lengths, identity)

    async def count_chosen(
        self, choice: Choice, deadline: float = math.inf, columns: Sequence[Column] = ()
    ) -> list[int]:
        """The chosen records in each file. Whatever a stream would skip is raised instead."""
        source = choice.source
        if not (choice.split or choice.where or choice.dataset):
            return await self.count(source)
        selector = await self.selector(choice.where, None, [source], columns=columns)
        index = selector and await self.indexer.get(source, selector, deadline=deadline)
        parts = await self.parts(choice, deadline)
        totals = source.declared_counts or [
            len(file) for file in (index or await self.indexer.get(source, deadline=deadline)).files
        ]

        def count() -> list[int]:
            counts = [0] * len(totals)
            for file, first, stop in parts or map(Part, range(len(totals))):
                if index is None:
                    counts[file] += len(range(totals[file])[first:stop])
                    continue
                lengths = index.lengths[file].lengths[first:stop]
                if len(unreadable := np.flatnonzero(lengths == UNREADABLE)):
                    raise index.fault(source, file, first + int(unreadable[0]))
                counts[file] += int(np.count_nonzero(lengths >= 0))
            if choice.where and not any(counts):
                raise nothing_chosen(choice.where)
            return counts

        return await self.resources.compute.run(count)

    async def has_newer_codec(self, source: Source, thorough: bool) -> bool:
        async with self._one_at_a_time("codecs", source):
            if (found := self._newer_codecs.get((source.identity, thorough))) is None:
                found = await has_newer_codec(source, thorough, self.resources.disk)
            self._newer_codecs.keep((source.identity, thorough), found)
        return found

    def known_counts(self, source: Source) -> list[int | None]:
        """What `count` remembers, without reading."""
        return [self._counts.get((file, source.compression_type)) for file in source.files]

    async def count(self, source: Source) -> list[int]:
        """The records in each file. Damage is raised, never counted around."""
        async with self._one_at_a_time("count", source):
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
        async with self._one_at_a_time("survey", source):
            if (survey := self._surveys.get(source.identity)) is None:
                survey = await survey_of(source, self.resources)
            self._surveys.keep(source.identity, survey)
        return survey

    async def _tfds(
        self, path: str, split: Split | None, compression_type: str, member: Member | None
    ) -> Source:
        async def list_files() -> Source:
            dataset = await open_dataset(self.storage, path, self.limits, self.resources.disk)
            chosen = await self.resources.disk.run(dataset.choose, split)
            parts = [part_of(*part, chosen.counts[part[0]]) for part in chosen.parts]
            described = self.storage, chosen.files, self.limits, compression_type, chosen.counts
            return await self.settled(
                TfdsSource(*described, dataset.warnings, dataset=dataset, parts=parts)
            )

        key = "tfds", path, split and split.canonical, compression_type
        return await self._listings.get(key, member, list_files)

    def _one_at_a_time(self, work: str, source: Source) -> anyio.Lock:
        """All ranks ask at once; the first does the reading and the others find it remembered."""
        return self._locks.setdefault((work, source.identity), anyio.Lock())


def nothing_chosen(where: Where) -> InvalidArgument:
    return InvalidArgument(f"where: {quoted(where.text)} chooses no records", option="where")
