"""From a request's options to everything that running its stream takes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from pipeline.catalog.catalog import Catalog
from pipeline.options.stream import StreamOptions
from pipeline.ordering.cursor import Cursors
from pipeline.ordering.order import RECORDS_A_TURN, Order, Position
from pipeline.ordering.steps import Schedule
from pipeline.parsing.parser import ExampleParser
from pipeline.reading.source import Source
from pipeline.runtime.errors import Conflict
from pipeline.snapshots.layout import Snapshot
from pipeline.snapshots.sampling import parser_for
from pipeline.streaming.feed import FeedPlan
from pipeline.survey.inference import Survey, columns_for
from pipeline.tensors.records import Parser, RawRecords


@dataclass(frozen=True)
class StreamPlan:
    options: StreamOptions
    feed: FeedPlan
    parser: Parser
    cursors: Cursors
    start: Position
    first_index: int


async def plan_stream(
    options: StreamOptions,
    catalog: Catalog,
    open_snapshot: Callable[[StreamOptions], Awaitable[Snapshot]],
) -> StreamPlan:
    options.check(catalog.limits)
    if options.file_pattern is None:
        return await _plan_snapshot(options, await open_snapshot(options), catalog)
    source = await catalog.source(options.file_pattern, options.compression_type)
    survey = await catalog.survey(source) if options.needs_inference else Survey(catalog.limits)

    def plan() -> StreamPlan:
        columns = options.parse or columns_for(options, survey, catalog.limits)
        parser = ExampleParser(columns) if columns else RawRecords()
        return plan_for(options, source, parser, options.batch_size)

    return await catalog.resources.compute.run(plan)


async def _plan_snapshot(
    options: StreamOptions, snapshot: Snapshot, catalog: Catalog
) -> StreamPlan:
    batched = snapshot.is_batched(options.batched)
    parser = await parser_for(snapshot, batched, catalog.resources)
    source = replace(snapshot.source, skipping=options.on_error == "skip")
    batch_size = 1 if batched else options.batch_size
    return await catalog.resources.compute.run(plan_for, options, source, parser, batch_size)


def plan_for(options: StreamOptions, source: Source, parser: Parser, batch_size: int) -> StreamPlan:
    """Blocks for a time that grows with the number of files."""
    if options.num_shards > 1:
        source = replace(source, files=source.files[options.shard_index :: options.num_shards])
    files = len(source.files)
    if options.shuffle:
        order = Order(
            files,
            min(options.file_parallelism, files),
            RECORDS_A_TURN,
            options.file_buffer_size,
            options.file_random_seed,
            options.file_shuffle_shift_ratio,
        )
    else:
        order = Order(files, *source.unshuffled_turns())
    schedule = Schedule(
        order,
        batch_size,
        options.world_size,
        options.start_epoch + options.num_epochs if options.num_epochs else None,
        options.drop_remainder,
        options.max_errors if options.on_error == "skip" else None,
    )
    cursors = Cursors(order, options.order_settings(), source.files)
    start, index = Position(options.start_epoch), 0
    if options.cursor:
        start, index = cursors.read(options.cursor.strip())
    if start.epoch < options.start_epoch:
        message = f"the cursor is in epoch {start.epoch}, before start_epoch {options.start_epoch}"
        raise Conflict(message, option="cursor")
    members = options.world_size * options.step_stride
    sharing_key = (source.identity, schedule, members) if members > 1 else None
    feed = FeedPlan(source, schedule, options.file_parallelism, members, sharing_key)
    return StreamPlan(options, feed, parser, cursors, start, index)
