"""Answers questions about the files under ROOT, and remembers until the files change."""

import math
from collections import ChainMap, Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

import anyio
import numpy as np

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.selection.selector import Lengths, Selector, renames_of
from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.catalog.background import Background
from recordfeed_engine.catalog.choice import Choice, Part, TfdsSource, part_of, parts_of
from recordfeed_engine.catalog.indexer import Indexer
from recordfeed_engine.catalog.listings import Listings, Sources
from recordfeed_engine.catalog.spec_files import SpecFiles
from recordfeed_engine.catalog.survey.binding import bind_where
from recordfeed_engine.catalog.survey.declared import Declared
from recordfeed_engine.catalog.survey.inference import Survey, columns_for
from recordfeed_engine.catalog.survey.sampling import (
    GLANCE_BYTES,
    SAMPLE_BYTES,
    SMALL_SAMPLE_BYTES,
    survey_of,
)
from recordfeed_engine.catalog.tfds.dataset import open_dataset
from recordfeed_engine.catalog.witness import UNREADABLE_TRACES, spaced, traces_of, witness_of
from recordfeed_engine.core.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    quoted,
)
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.files.reading.finding import find_files
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.data_cache import DataCache
from recordfeed_engine.files.storage.remembering import RememberingStorage
from recordfeed_engine.options.features import FeatureOptions, Inferred
from recordfeed_engine.options.sources import ChoiceOptions
from recordfeed_engine.order.global_kernels import UNREADABLE

Value = TypeVar("Value")
Choices = Mapping[str | None, Choice]
"""By source. A lone source has no name."""

_SOURCES_KEPT = 4096
_SOURCES_AT_ONCE, _FULL_SAMPLES_AT_ONCE, _TRACES_AT_ONCE = 64, 4, 16
_FEWEST_RECORDS_TO_INFER_FROM = 100


class _Recent(OrderedDict[Hashable, Value], Generic[Value]):
    """Remembers the values that were last kept."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def keep(self, key: Hashable, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)


async def for_each_source(
    names: Iterable[str | None], work: Callable[[str | None], Awaitable[Value]]
) -> dict[str | None, Value]:
    """Do the work for many sources at once. The first failure is raised, and names its source."""
    names, results = list(names), {}

    async def do(name: str | None) -> None:
        try:
            results[name] = await work(name)
        except Error as error:
            raise error.within(name) from None

    await all_of((partial(do, name) for name in names), _SOURCES_AT_ONCE)
    return {name: results[name] for name in names}


class Catalog:
    """`patience` is the seconds that a request waits for an index, before it must ask again."""

    def __init__(
        self,
        storage: Storage,
        limits: Limits,
        resources: Resources,
        index_folder: Path | None = None,
        patience: float = math.inf,
        cache: DataCache | None = None,
    ) -> None:
        self.cache = cache
        self.storage = storage
        self.limits = limits
        self.resources = resources
        self.patience = patience
        self.indexer = Indexer(index_folder, storage.root, resources)
        self.spec_files = SpecFiles(storage, limits, resources)
        self.listings = Listings()
        self.plans: Background[Any] = Background(resources.tasks)  # of streams that are starting
        self._sources: WeakValueDictionary[Hashable, Source] = WeakValueDictionary()
        self._counts: _Recent[int] = _Recent(limits.max_files)
        self._remembered: _Recent[Any] = _Recent(4 * _SOURCES_KEPT)
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()
        self._full_samples = anyio.Semaphore(_FULL_SAMPLES_AT_ONCE)

    def deadline(self) -> float:
        return anyio.current_time() + self.patience

    async def source(
        self,
        pattern: str | Sequence[str],
        compression_type: str = "",
        lister: Storage | None = None,
    ) -> Source:
        """List the files that the pattern matches now, through `lister` if that is given."""
        found = await find_files(lister or self.storage, pattern, self.limits, self.resources.disk)
        source = await self.settled(
            Source(
                self.storage,
                found.files,
                self.limits,
                compression_type,
                None,
                found.warnings,
                self.cache,
            )
        )
        # Streams over the same files hold one copy of the list, which may be long.
        return self._sources.setdefault((source.identity, ascii(found.warnings)), source)

    async def choose(self, options: ChoiceOptions) -> Choice:
        """Find the files. This reads no records."""
        sources = await self.list_each({None: options})
        return Choice(sources[None], options.split, options.where)

    async def list_each(self, options: Mapping[str | None, ChoiceOptions]) -> Sources:
        """Find the files of many sources at once. Those with one pattern are listed once."""
        lister = self.storage
        if len(options) > 1 and not lister.is_local:
            lister = cast(Storage, RememberingStorage(lister))
        first_names: dict[Hashable, str | None] = {}
        for name, own in options.items():
            if own.tfds is None and own.split and own.split.is_named:
                try:
                    own.split.ranges(0)  # refuses the name before any counting
                except Error as error:
                    raise error.within(name) from None
            first_names.setdefault(own.origin, name)

        async def list_files(name: str | None) -> Source:
            own = options[name]
            if own.tfds is not None:
                return await self._tfds(own.tfds, own.split, own.compression_type)
            assert own.file_pattern is not None, "check_source comes first"
            return await self.source(own.file_pattern, own.compression_type, lister)

        listed = await for_each_source(first_names.values(), list_files)
        return {name: listed[first_names[own.origin]] for name, own in options.items()}

    async def settled(self, source: Source) -> Source:
        """Return the source with its digests worked out, which is too slow for the event loop."""
        await self.resources.compute.run(lambda: (source.identity, source.total_bytes))
        return source

    async def shard(self, source: Source, index: int, count: int) -> Source:
        return source if count == 1 else await self.settled(source.shard(index, count))

    async def surveys(
        self, choices: Choices, options: FeatureOptions | None = None
    ) -> dict[str | None, Survey]:
        """Return each source's survey, under the stream's names for its keys.

        A lone source has its full sample. The sources of a mix share one sample's size, and where
        the `options` name their features, a few megabytes of each will do if those are in them.
        """
        if None in choices:
            return {None: await self.survey(choices[None].source)}
        share = SAMPLE_BYTES // len({choice.source.identity for choice in choices.values()})

        async def survey(size: int | None, name: str | None) -> Survey:
            source = choices[name].source
            found = await self.survey(source, size)
            if found.records < _FEWEST_RECORDS_TO_INFER_FROM and not found.sample["complete"]:
                found = await self.survey(source, max(share, SMALL_SAMPLE_BYTES))
            return found.renamed(choices[name].keys)

        wanted = [] if options is None else _names_to_infer(options)
        if wanted is not None:
            small = await for_each_source(choices, partial(survey, SMALL_SAMPLE_BYTES))
            stored = await self.resources.compute.run(_stored_names, small.values())
            if stored.issuperset(wanted):
                return small
        return await for_each_source(choices, partial(survey, max(share, SMALL_SAMPLE_BYTES)))

    async def merged_survey(
        self, choices: Choices, options: FeatureOptions | None = None
    ) -> Survey:
        surveys = await self.surveys(choices, options)
        if None in surveys:
            return surveys[None]
        by_name = {name or "": survey for name, survey in surveys.items()}
        return await self.resources.compute.run(Survey.merged, by_name)

    async def columns(self, options: FeatureOptions, choices: Choices) -> list[Column]:
        """What the options leave open is as TFDS folders declare it, or else is inferred."""
        options = await self.spec_files.attach(options)
        known: Survey | Declared | None = declared_by(choices)
        if known is None and options.needs_inference:
            known = await self.merged_survey(choices, options)
        known = known or Survey(self.limits)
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
        source: Source,
        doubts: Doubts | None = None,
        columns: Sequence[Column] = (),
        others: Sequence[Survey] | None = None,
        keys: Mapping[str, str | None] | None = None,
    ) -> Selector | None:
        """Bind `where` to the source's features, under the names that its `keys` give them.

        In a mix it may also name what only `others`, the other sources that inherit it, have.
        """
        if where is None:
            return Selector(None, lengths, ascii((None, [], lengths.identity))) if lengths else None
        declared = [source.dataset.specs] if isinstance(source, TfdsSource) else []

        def bind(survey: Survey) -> Selector:
            surveys = [survey.renamed(keys or {}), *(others or ())]
            condition = bind_where(where, surveys, declared, columns, renames_of(keys or {}))
            types = ChainMap(*(each.stored_types() for each in surveys))
            stored = sorted((key, dtype and dtype.name) for key, dtype in types.items())
            identity = ascii((where.canonical, stored, lengths and lengths.identity))
            return Selector(condition, lengths, identity + condition.assumptions)

        # A small sample nearly always tells the names and types. Only the full one may refuse, or
        # settle what a lone source's condition assumes.
        with suppress(InvalidArgument, DataLoss):
            small = await self.survey(source, SMALL_SAMPLE_BYTES)
            selector = await self.resources.compute.run(bind, small)
            assert selector.condition is not None
            assumes = selector.condition.assumptions and others is None
            if not selector.condition.misleading and not assumes:
                return selector
        selector = await self.resources.compute.run(bind, await self.survey(source))
        if doubts and selector.condition and (error := selector.condition.misleading):
            doubts.refuse("misleading_where", error.message, **error.details)
        return selector

    async def count_chosen(
        self, choice: Choice, deadline: float = math.inf, columns: Sequence[Column] = ()
    ) -> list[int]:
        """The chosen records in each file. Whatever a stream would skip is raised instead."""
        source = choice.source
        if not (choice.split or choice.where or choice.dataset):
            return await self.count(source)
        selector = await self.selector(choice.where, None, source, columns=columns)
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

    async def witness(self, source: Source, most_files: int) -> bytes:
        """Return a few bytes that depend on the contents of up to so many of its files."""

        async def work_out() -> bytes:
            traces = dict.fromkeys(spaced(source.files, most_files), UNREADABLE_TRACES)

            async def trace(file: File) -> None:
                # The stream reports such a file when it comes to it.
                with suppress(DataLoss, InvalidArgument, NotFound, PermissionDenied):
                    traces[file] = await traces_of(self.storage, file)

            await all_of((partial(trace, file) for file in traces), _TRACES_AT_ONCE)
            return witness_of(list(traces.values()))

        return await self.remembered(("witness", source.identity, most_files), work_out)

    def known_counts(self, source: Source) -> list[int | None]:
        """What `count` remembers, without reading."""
        return [self._counts.get((file, source.compression_type)) for file in source.files]

    async def count(self, source: Source) -> list[int]:
        """The records in each file. Damage is raised, never counted around."""
        async with self._locks.setdefault(("count", source.identity), anyio.Lock()):
            known = self.known_counts(source)
            if None in known and type(source) is Source and not source.compression_type:
                indexed = await self.indexer.known_counts(source.files)
                known = [
                    own if count is None else count
                    for count, own in zip(known, indexed, strict=True)
                ]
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

    async def survey(self, source: Source, size: int | None = None) -> Survey:
        """Return what the full sample of the records holds, or a small one of `size` bytes.

        Damage is left for a stream to report.
        """

        # A glance only tells that keys are there, which a larger sample that is at hand does too.
        if (
            size == GLANCE_BYTES
            and ("survey", source.identity, SMALL_SAMPLE_BYTES) in self._remembered
        ):
            size = SMALL_SAMPLE_BYTES

        async def work_out() -> Survey:
            is_large = size is None or size > SMALL_SAMPLE_BYTES
            async with self._full_samples if is_large else nullcontext():
                return await survey_of(source, self.resources, size)

        return await self.remembered(("survey", source.identity, size), work_out)

    async def remembered(self, key: Hashable, work_out: Callable[[], Awaitable[Value]]) -> Value:
        """All ranks ask at once. The first does the reading, and the others find it remembered."""
        async with self._locks.setdefault(key, anyio.Lock()):
            value: Value = self._remembered[key] if key in self._remembered else await work_out()
            self._remembered.keep(key, value)
        return value

    async def _tfds(self, path: str, split: Split | None, compression_type: str) -> Source:
        dataset = await open_dataset(self.storage, path, self.limits, self.resources.disk)
        chosen = await self.resources.disk.run(dataset.choose, split)
        parts = [part_of(*part, chosen.counts[part[0]]) for part in chosen.parts]
        described = self.storage, chosen.files, self.limits, compression_type, chosen.counts
        return await self.settled(
            TfdsSource(*described, dataset.warnings, self.cache, dataset=dataset, parts=parts)
        )


def declared_by(choices: Choices) -> Declared | None:
    """Return the specs that the sources declare, if all of them are TFDS datasets."""
    specs = {}
    for name, choice in choices.items():
        if choice.dataset is None:
            return None
        own = choice.dataset.specs
        specs[name or ""] = {key: spec for key, spec in own.items() if key not in choice.keys} | {
            key: own[stored] for key, stored in choice.keys.items() if stored and stored in own
        }
    return Declared.merged(specs)


def _names_to_infer(options: FeatureOptions) -> list[str] | None:
    """Return the features that are named without a spec, or None if all are wanted."""
    names: list[str] = []
    for given in options.features, options.sequence_features:
        if isinstance(given, Inferred):
            if given.names is None:
                return None
            names += given.names
    return names or None


def _stored_names(surveys: Iterable[Survey]) -> set[str]:
    keys = {key for survey in surveys for _, key in survey.stored_types()}
    return {key.decode(errors="backslashreplace") for key in keys}


def nothing_chosen(where: Where) -> InvalidArgument:
    return InvalidArgument(f"where: {quoted(where.text)} chooses no records", option="where")
