"""From a request's options to everything that running its stream takes."""

import hashlib
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.parsing.protobuf_kernels import MISSING
from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.background import Progress
from recordfeed_engine.catalog.catalog import Catalog, for_each_source
from recordfeed_engine.catalog.choice import Choice, parts_of
from recordfeed_engine.catalog.listings import Listed
from recordfeed_engine.catalog.witness import FILES_ALONE, FILES_IN_A_MIX
from recordfeed_engine.core.errors import Conflict, DataLoss, Error, InvalidArgument
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Parser, Records
from recordfeed_engine.core.warnings import Doubts, Notice
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.formats.snapshots.layout import Snapshot
from recordfeed_engine.formats.snapshots.sampling import parser_for
from recordfeed_engine.options.identity import (
    fingerprint,
    order_settings,
    source_settings,
    step_settings,
)
from recordfeed_engine.options.stream import FILLING_OPTIONS, StreamOptions
from recordfeed_engine.order import cursor_body
from recordfeed_engine.order.cursor import Cursors, Stored, refusing_damage, unwrap
from recordfeed_engine.order.cursor_body import Body
from recordfeed_engine.order.epochs import Epochs
from recordfeed_engine.order.events import Course, State
from recordfeed_engine.order.mix import Ingredient, Mix
from recordfeed_engine.order.steps import Schedule
from recordfeed_engine.stream import cursor_1
from recordfeed_engine.stream.checks import check_sources
from recordfeed_engine.stream.choosing import choose_files, member_of, selectors_for
from recordfeed_engine.stream.clip_fetch import RecentLayouts
from recordfeed_engine.stream.clips import ClipContents
from recordfeed_engine.stream.contents import Contents, check_added_names, contents_of
from recordfeed_engine.stream.extras import Extras
from recordfeed_engine.stream.feed import FeedPlan
from recordfeed_engine.stream.orders import Chosen, plan_sources
from recordfeed_engine.stream.packing import Packer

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
    clips: ClipContents | None
    recent_layouts: RecentLayouts
    cursors: Cursors
    start: State
    first_index: int
    warnings: Sequence[Notice]
    edition: str | None
    listed: Listed  # until it is closed, the other ranks of this pass get the same files

    @property
    def decodes_images(self) -> bool:
        return any(column.conversion and column.conversion.image for column in self.columns)

    def absent_from(self, records: Records) -> list[Column]:
        """Return the columns whose keys none of the records have."""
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
        """Return a warning for each of these columns whose key the sample lacks too."""
        options = self.options
        if "absent_feature" in (*options.allow, *(each["code"] for each in self.warnings)):
            return []
        choices = {
            each.name: Choice(each.source, keys=options.keys_of(each.name))
            for each in self.feed.sources
        }
        try:
            survey = await self.catalog.merged_survey(choices)
        except Error:  # the stream will meet it in its place
            return []
        return await self.catalog.resources.compute.run(survey.absent_features, columns)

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
    """Plan a stream. If its indexes take long, this raises Unavailable with `progress`.

    The planning then goes on, and a request with the same options joins it.
    """
    options.check(catalog.limits)
    deadline = catalog.deadline()
    request = type(options), await catalog.resources.compute.run(fingerprint, options)
    work = partial(_find_and_plan, options, catalog, open_snapshot)
    plan: StreamPlan = await catalog.plans.result(request, work, deadline)
    return plan


async def _find_and_plan(
    options: StreamOptions, catalog: Catalog, open_snapshot: OpenSnapshot, progress: Progress
) -> StreamPlan:
    doubts = Doubts(options.allow, only_warn=bool(options.cursor))
    cursor, version = None, None
    if options.cursor:
        version, body = unwrap(options.cursor.strip())
        with refusing_damage():
            cursor = cursor_1.read(body) if version == 1 else cursor_body.read(body)
    if options.is_snapshot:
        snapshot = await open_snapshot(options)
        own, contents = await _snapshot(options, snapshot, catalog)
        is_batched = snapshot.is_batched(options.batched)
        found = _Found([own], contents, 1 if is_batched else options.batch_size, Listed({}))
        return await _plan(options, found, cursor, catalog, doubts, progress)

    each_source = options.each_source()
    member = member_of(options, each_source)
    listed = await catalog.listings.get(member, partial(catalog.list_each, each_source))
    try:
        chosen = await choose_files(options, each_source, listed, catalog, doubts)
        if cursor and (version == 1 or cursor_1.MIGRATED in cursor.settings):
            chosen[0] = await cursor_1.migrate(chosen[0], cursor, catalog, doubts)
        contents = await _contents(options, chosen, cursor, catalog, doubts)
        found = _Found(
            chosen, contents, 1 if options.batch_by_length else options.batch_size, listed
        )
        return await _plan(options, found, cursor, catalog, doubts, progress)
    except Error:
        catalog.listings.forget(listed)
        raise


class _Found(NamedTuple):
    """What a stream reads, whether that is files of records or a snapshot."""

    chosen: Sequence[Chosen]
    contents: Contents
    units_per_batch: int
    listed: Listed


async def _plan(
    options: StreamOptions,
    found: _Found,
    cursor: Body | None,
    catalog: Catalog,
    doubts: Doubts,
    progress: Progress,
) -> StreamPlan:
    chosen, contents, compute = found.chosen, found.contents, catalog.resources.compute
    check_added_names(options, contents)
    edition = _edition(options, [own.shard for own in chosen])
    selectors = await selectors_for(chosen, contents, catalog, doubts)
    witnesses = {} if options.is_snapshot else await _witnesses(chosen, catalog)

    settings, by_source = _settings(options, chosen, contents, selectors)
    if cursor and cursor_1.MIGRATED in cursor.settings:
        settings[cursor_1.MIGRATED] = cursor.settings[cursor_1.MIGRATED]
    cursors = await compute.run(Cursors, settings, by_source, witnesses)
    stored = await compute.run(cursors.read, cursor)  # before any index is built for it
    await check_sources(chosen, contents, catalog, doubts)

    planned = await plan_sources(chosen, selectors, catalog, progress)
    course, start = _course(options, chosen, [epochs for _, epochs in planned], stored)
    sources = [plan for plan, _ in planned]
    max_errors = options.max_errors if options.on_error == "skip" else None
    schedule = Schedule(
        found.units_per_batch, options.world_size, options.drop_remainder, max_errors
    )
    members = options.world_size * options.step_stride
    # Ranks share a feed if they cut the same sequence, from the same versions of the files, alike.
    read = [(plan.source.identity, plan.selector and plan.selector.identity) for plan in sources]
    sharing_key = ascii((settings, by_source, read, step_settings(options), schedule))
    extras = seeds = None
    is_random = any(column.is_random for column in contents.columns)
    if options.extras or is_random:
        origins = await compute.run(Extras, options, sources)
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
        contents.clips,
        # Jobs that run at once may be in two windows of each source.
        RecentLayouts(2 * len(sources) * (options.clips.window if options.clips else 0)),
        cursors,
        start,
        stored.next_index,
        doubts.warnings,
        edition,
        found.listed,
    )


async def _snapshot(
    options: StreamOptions, snapshot: Snapshot, catalog: Catalog
) -> tuple[Chosen, Contents]:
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
    chosen = Chosen(0, None, options, Choice(source, options.split), shard, parts=parts)
    return chosen, Contents(parser)


async def _contents(
    options: StreamOptions,
    chosen: Sequence[Chosen],
    cursor: Body | None,
    catalog: Catalog,
    doubts: Doubts,
) -> Contents:
    choices = {each.name: each.choice for each in chosen}
    columns = options.parse or await catalog.columns(options, choices)
    stored: list[tuple[bool, bytes]] = []
    if (budget := options.batch_by_length) and not {*budget.by} <= {each.name for each in columns}:
        stored += (await catalog.merged_survey(choices)).stored_types()
    resumed = cursor.settings if cursor else None
    return await catalog.resources.compute.run(
        contents_of, options, columns, stored, resumed, doubts
    )


async def _witnesses(chosen: Sequence[Chosen], catalog: Catalog) -> dict[str | None, bytes]:
    sources = {own.name: own.counted for own in chosen}
    most_files = FILES_ALONE if None in sources else FILES_IN_A_MIX
    return await for_each_source(sources, lambda name: catalog.witness(sources[name], most_files))


def _settings(
    options: StreamOptions,
    chosen: Sequence[Chosen],
    contents: Contents,
    selectors: Mapping[str | None, Selector | None],
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return all that shapes the sequence of units: the stream's own, and each mixed source's."""
    settings, by_source = order_settings(options) | contents.settings(options), {}
    for own in chosen:
        own_settings = settings
        if options.sources and own.name is not None:
            own_settings = source_settings(own.options, options.sources[own.name])
            by_source[own.name] = own_settings
            if contents.lengths is None:  # so its `keys` change only what the batches hold
                own_settings.pop("keys", None)
        own_settings |= own.files()
        if (selector := selectors[own.name]) and selector.condition:
            own_settings["where"] += selector.condition.assumptions
    return settings, by_source


def _course(
    options: StreamOptions,
    chosen: Sequence[Chosen],
    epochs: Sequence[Epochs | None],
    stored: Stored,
) -> tuple[Course, State]:
    """Return the stream's order, and the state at which it starts."""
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


def _edition(options: StreamOptions, sources: Sequence[Source]) -> str | None:
    """Return a digest of where the files are, followed by one of their versions.

    A client sends it back when it reconnects. Only a server with the same files can compare the
    versions, since copies elsewhere have versions of their own.
    """
    if options.edition is None:
        return None
    storage = sources[0].storage
    described = (
        (storage.is_local and socket.gethostname(), storage.root),
        [source.identity for source in sources],
    )
    place, versions = (hashlib.sha256(ascii(each).encode()).hexdigest()[:10] for each in described)
    if options.edition.startswith(place) and options.edition != place + versions:
        raise DataLoss("a file was replaced or changed since this pass began", option="edition")
    return place + versions
