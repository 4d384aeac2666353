"""From a request's options to everything that running its stream takes."""

import hashlib
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.parsing.protobuf_kernels import MISSING
from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.catalog.choice import Choice, Part, parts_of
from recordfeed_engine.catalog.listings import Member
from recordfeed_engine.catalog.survey.clumping import weak_shuffle_at_start
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.core.errors import Conflict, DataLoss, Error, InvalidArgument, Unavailable
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Parser, Records
from recordfeed_engine.core.warnings import Doubts, Notice
from recordfeed_engine.formats.snapshots.layout import Snapshot
from recordfeed_engine.formats.snapshots.sampling import parser_for
from recordfeed_engine.options.stream import FILLING_OPTIONS, StreamOptions
from recordfeed_engine.order.cursor import Cursors, Stored, refusing_damage, unwrap
from recordfeed_engine.order.epochs import Epochs
from recordfeed_engine.order.events import Course, State
from recordfeed_engine.order.mix import Ingredient, Mix
from recordfeed_engine.order.steps import Schedule
from recordfeed_engine.stream.contents import Contents, check_added_names, contents_of
from recordfeed_engine.stream.extras import Extras
from recordfeed_engine.stream.feed import FeedPlan
from recordfeed_engine.stream.inputs import SourcePlan
from recordfeed_engine.stream.orders import Chosen, empty_source, plan_source
from recordfeed_engine.stream.packing import Packer
from recordfeed_engine.stream.released import as_released

OpenSnapshot = Callable[[StreamOptions], Awaitable[Snapshot]]


@dataclass(frozen=True)
class StreamPlan:
    options: StreamOptions
    catalog: Catalog
    feed: FeedPlan
    parser: Parser
    columns: Sequence[Column]
    seeds: Callable[[Table], Ints] | None  # of referenced records, if the parser chooses at random
    extras: Extras | None
    packer: Packer | None
    cursors: Cursors
    start: State
    first_index: int
    warnings: Sequence[Notice]
    edition: str | None

    def absent_from(self, records: Records) -> list[Column]:
        """The columns whose keys none of the records have."""
        keys = [(column.is_list, column.key) for column in self.columns]
        if not keys or not len(records):
            return []
        index = KeyIndex(keys, any(is_list for is_list, _ in keys))
        is_absent = (index.locate(records, lambda _: None)[0] == MISSING).all(axis=0)
        return [
            each
            for each, key in zip(self.columns, keys, strict=True)
            if is_absent[index.columns[key]]
        ]

    async def warn_of_absent(self, columns: Sequence[Column]) -> list[Notice]:
        try:
            surveys = {
                each.name or "": await self.catalog.survey(each.source)
                for each in self.feed.sources
            }
        except Error:  # the stream will meet it in its place
            return []
        return await self.catalog.resources.compute.run(
            lambda: Survey.merged(surveys).absent_features(columns)
        )

    def no_records(self) -> Notice:
        options = self.options
        what = (
            "the stream"
            if options.num_shards == 1
            else f"shard {options.shard_index} of {options.num_shards}"
        )
        return Notice(code="no_records", message=f"{what} has no records")


async def plan_stream(
    options: StreamOptions, catalog: Catalog, open_snapshot: OpenSnapshot
) -> StreamPlan:
    options.check(catalog.limits)
    cursor = unwrap(options.cursor.strip()) if options.cursor else None
    deadline, parts, newer_codecs = catalog.deadline(), None, False
    doubts = Doubts(options.allow, only_warn=cursor is not None)
    batch_size = 1 if options.batch_by_length else options.batch_size
    if options.is_snapshot:
        snapshot = await open_snapshot(options)
        chosen, contents, parts = await _snapshot(options, snapshot, catalog)
        batch_size = 1 if snapshot.is_batched(options.batched) else batch_size
    else:
        chosen = await _files(options, catalog)
        if options.file_pattern is not None:
            chosen[0], newer_codecs = await as_released(chosen[0], cursor, catalog)
        contents = await _contents(options, chosen, catalog, cursor and cursor.settings, doubts)
    check_added_names(options, contents.parser)

    settings = _settings(options, chosen) | contents.settings(options)
    by_source = {each.name: each.settings() for each in chosen if each.name is not None}
    cursors = Cursors(settings, by_source, newer_codecs)
    stored = cursors.read(cursor)  # before any index is built for it

    planned = [
        await _source(
            each, chosen, contents, parts, catalog, deadline, doubts, options.keys_of(each.name)
        )
        for each in chosen
    ]
    course, start = _course(options, chosen, [epochs for _, epochs in planned], stored)
    sources = [plan for plan, _ in planned]
    max_errors = options.max_errors if options.on_error == "skip" else None
    schedule = Schedule(batch_size, options.world_size, options.drop_remainder, max_errors)
    members = options.world_size * options.step_stride
    sharing_key = ascii(
        (
            [(plan.source.identity, plan.selector and plan.selector.identity) for plan in sources],
            (settings, by_source, [each.weight for each in chosen], options.on_exhausted),
            (options.num_epochs and options.start_epoch + options.num_epochs, schedule, members),
        )
    )
    extras = seeds = None
    is_random = any(column.is_random for column in contents.columns)
    if options.extras or is_random:
        compute = catalog.resources.compute
        origins = await compute.run(Extras, options.extras, sources, options.file_random_seed)
        extras, seeds = origins if options.extras else None, origins.seeds if is_random else None
    return StreamPlan(
        options,
        catalog,
        FeedPlan(sources, course, schedule, members, sharing_key if members > 1 else None),
        contents.parser,
        contents.columns,
        seeds,
        extras,
        contents.packer,
        cursors,
        start,
        stored.next_index,
        [warning for each in chosen for warning in each.choice.source.warnings] + doubts.warnings,
        _edition(options, sources),
    )


@contextmanager
def _within(source: str | None) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise error.within(source) from None


def _member(options: StreamOptions, source: str | None) -> Member | None:
    job = options.world_size, options.step_stride
    return None if job == (1, 1) else Member(job, (options.rank, options.step_offset, source))


async def _files(options: StreamOptions, catalog: Catalog) -> list[Chosen]:
    chosen = []
    for number, (name, own) in enumerate(options.each_source().items()):
        member = _member(options, name)
        with _within(name):
            choice = await catalog.choose(own, member)
            shard = await catalog.shard(choice.source, own.shard_index, own.num_shards)
            if name is not None and not shard.total_bytes:
                raise empty_source()
        weight = options.sources[name].weight if options.sources and name is not None else 1
        chosen.append(Chosen(number, name, own, choice, shard, weight))
    return chosen


async def _snapshot(
    options: StreamOptions, snapshot: Snapshot, catalog: Catalog
) -> tuple[list[Chosen], Contents, list[Part] | None]:
    batched = snapshot.is_batched(options.batched)
    for name in ("extras", *FILLING_OPTIONS):
        if batched and getattr(options, name):
            message = f"{name} is about single records, so it cannot go with a batched snapshot"
            raise InvalidArgument(message, option=name)
    parser = await parser_for(snapshot, batched, catalog.resources)
    source = await catalog.settled(replace(snapshot.source, skipping=options.on_error == "skip"))
    shard = await catalog.shard(source, options.shard_index, options.num_shards)
    parts = None
    if options.split:
        if snapshot.source.unshuffled_turns()[0] > 1:
            message = "split cannot go with a snapshot whose shards take turns; use num_shards"
            raise InvalidArgument(message, option="split")
        counts = list(snapshot.source.counts.values()) or await catalog.count(source)
        parts = list(parts_of(options.split, counts))
    return [Chosen(0, None, options, Choice(source, options.split), shard)], Contents(parser), parts


async def _contents(
    options: StreamOptions,
    chosen: Sequence[Chosen],
    catalog: Catalog,
    resumed: Mapping[str, str] | None,
    doubts: Doubts,
) -> Contents:
    choices = {each.name: each.choice for each in chosen}
    columns = options.parse or await catalog.columns(options, choices)
    stored: list[tuple[bool, bytes]] = []
    if (budget := options.batch_by_length) and not {*budget.by} <= {each.name for each in columns}:
        stored += (await catalog.merged_survey(choices)).stored_types()
    return await catalog.resources.compute.run(
        contents_of, options, columns, stored, resumed, doubts
    )


def _settings(options: StreamOptions, chosen: Sequence[Chosen]) -> dict[str, Any]:
    """Beside what its contents add, and a mix's sources."""
    names = ["shard_index", "num_shards"]
    if (
        options.sources
        or options.shuffle
        or options.batch_by_length
        or (options.pack and options.pack.method == "best_fit")
    ):
        names.append("file_random_seed")
    if options.sources or options.shuffle is True:
        names += ["file_parallelism", "file_shuffle_shift_ratio"]
    settings = {name: getattr(options, name) for name in names}
    return settings | ({"sources": True} if options.sources else chosen[0].settings())


async def _source(
    own: Chosen,
    chosen: Sequence[Chosen],
    contents: Contents,
    parts: list[Part] | None,
    catalog: Catalog,
    deadline: float,
    doubts: Doubts,
    keys: Mapping[str, str | None],
) -> tuple[SourcePlan, Epochs | None]:
    if not own.weight:
        return SourcePlan(own.name, own.shard), None
    where = own.choice.where
    # A condition that several sources inherit may name what only some of them have.
    alike = [each.choice.source for each in (own, *chosen) if where and each.choice.where is where]
    try:
        with _within(own.name):
            lengths = contents.lengths and contents.lengths.for_source(keys)
            selector = await catalog.selector(where, lengths, alike, doubts, contents.columns)
            for warning in await weak_shuffle_at_start(
                own.shard, contents.columns, own.options, catalog.resources
            ):
                doubts.warn(warning["code"], warning["message"])
            return await plan_source(own, selector, parts, catalog, deadline)
    except Unavailable as error:
        if isinstance(progress := error.details.get("progress"), float):
            error.details["progress"] = (own.number + progress) / len(chosen)
        raise


def _course(
    options: StreamOptions,
    chosen: Sequence[Chosen],
    epochs: Sequence[Epochs | None],
    stored: Stored,
) -> tuple[Course, State]:
    """With the state that it starts from."""
    course: Course
    start: State
    with refusing_damage():
        if options.sources:
            ingredients = [
                Ingredient(each.name or "", each.weight, own)
                for each, own in zip(chosen, epochs, strict=True)
            ]
            course = mix = Mix(ingredients, options.on_exhausted == "stop", options.start_epoch)
            start = mixed = mix.resumed(stored.numbers, stored.sources)
            if not mixed.phase.running:
                return course, start
        else:
            assert epochs[0] is not None
            course, order = epochs[0], epochs[0].order
            start = (
                order.restore(stored.numbers)
                if stored.numbers
                else order.first(options.start_epoch)
            )
    if start.epoch < options.start_epoch:
        message = f"the cursor is in epoch {start.epoch}, before start_epoch {options.start_epoch}"
        raise Conflict(message, option="cursor")
    return course, start


def _edition(options: StreamOptions, sources: Sequence[SourcePlan]) -> str | None:
    """Where the files are, and their versions. Copies elsewhere have versions of their own."""
    if options.edition is None:
        return None
    storage = sources[0].source.storage
    described = (
        (storage.is_local and socket.gethostname(), storage.root),
        [each.source.identity for each in sources],
    )
    place, versions = (hashlib.sha256(ascii(each).encode()).hexdigest()[:10] for each in described)
    if options.edition.startswith(place) and options.edition != place + versions:
        raise DataLoss("a file was replaced or changed since this pass began", option="edition")
    return place + versions
