"""Builds one source's order from its options: files, split, where, order, and then group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.catalog import Catalog, nothing_chosen
from recordfeed_engine.catalog.choice import Choice, Part, shard_of
from recordfeed_engine.catalog.indexer import SourceIndex
from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order import cursor_1
from recordfeed_engine.order.buffered import RECORDS_PER_TURN, BufferedOrder
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.epochs import Epochs
from recordfeed_engine.order.events import Order
from recordfeed_engine.order.global_kernels import PART_COLUMNS
from recordfeed_engine.order.global_order import GlobalOrder
from recordfeed_engine.order.positions import Turns
from recordfeed_engine.stream.grouping import grouped
from recordfeed_engine.stream.inputs import SourcePlan


@dataclass(frozen=True)
class Chosen:
    """One source of a stream, with the options as they apply to it."""

    number: int
    name: str | None
    options: StreamOptions
    choice: Choice
    shard: Source  # this stream's share of the files
    weight: float = 1

    def settings(self) -> dict[str, Any]:
        """What shapes its own sequence of records, less what has no effect."""
        options, choice = self.options, self.choice
        settings = {
            "shuffle": options.shuffle,
            "file_buffer_size": options.file_buffer_size if options.shuffle is True else None,
            "split": choice.split and choice.split.canonical,
            "where": choice.where and choice.where.canonical,
        }
        # A split counts over all the files, so those of other shards matter too.
        files = choice.source if choice.split else self.shard
        settings |= zip(cursor_1.FILES, files.digests, strict=True)
        return {name: value for name, value in settings.items() if value is not None}


async def plan_source(
    chosen: Chosen,
    selector: Selector | None,
    parts: Sequence[Part] | None,
    catalog: Catalog,
    deadline: float,
) -> tuple[SourcePlan, Epochs]:
    """`parts` are those of a source that has no index to count them from."""
    options, choice = chosen.options, chosen.choice
    is_global, index = options.shuffle == "global", None
    if is_global:
        index = await catalog.indexer.get(
            chosen.shard, selector, plain_only=True, deadline=deadline
        )
    if parts is None and choice.split and not choice.dataset and not is_global:
        # To count the records, and to enter a file at a part's first.
        whole = await catalog.indexer.get(choice.source, deadline=deadline)
        index = whole.shard(options.shard_index, options.num_shards)
    parts = await catalog.parts(choice, deadline) if parts is None else parts
    return await catalog.resources.compute.run(_planned, chosen, selector, parts, index)


def _planned(
    chosen: Chosen,
    selector: Selector | None,
    parts: Sequence[Part] | None,
    index: SourceIndex | None,
) -> tuple[SourcePlan, Epochs]:
    options, source = chosen.options, chosen.shard
    draws = Draws(options.file_random_seed, chosen.name)
    end_epoch = options.start_epoch + options.num_epochs if options.num_epochs else None
    parts = parts and shard_of(parts, options.shard_index, options.num_shards)
    order: Order
    if options.shuffle == "global":
        assert index is not None
        plan = SourcePlan(chosen.name, source, parts, selector, index)
        order = _global_order(chosen.number, draws, plan, index)
    else:
        turns = _turns(options, source, len(source.files if parts is None else parts))
        plan = SourcePlan(
            chosen.name, source, parts, selector, index, options.file_parallelism, turns.lanes
        )
        order = BufferedOrder(
            chosen.number,
            turns,
            draws,
            end_epoch,
            source.check_epoch if parts is None else lambda _: None,
            options.file_shuffle_shift_ratio,
            may_skim=selector is None and options.on_error == "fail",
        )
    if selector and selector.lengths:
        order = grouped(order, options, source, selector.lengths, draws)
    return plan, Epochs(order, end_epoch, _if_empty(chosen))


def _turns(options: StreamOptions, source: Source, files: int) -> Turns:
    if not options.shuffle:
        lanes, turn_size = source.unshuffled_turns()
        return Turns(files, min(lanes, files), turn_size)
    lanes = min(options.file_parallelism, files)
    return Turns(files, lanes, RECORDS_PER_TURN, options.file_buffer_size)


def _global_order(number: int, draws: Draws, plan: SourcePlan, index: SourceIndex) -> GlobalOrder:
    rows, counts = [], []
    for file, first, stop in (
        map(Part, range(len(index.files))) if plan.parts is None else plan.parts
    ):
        own = index.files[file]
        lengths = index.lengths[file].lengths.ctypes.data if index.lengths else 0
        rows.append((file, first, own.sizes.ctypes.data, own.anchors.ctypes.data, lengths))
        counts.append(len(range(len(own))[first:stop]))
    parts = np.array(rows, np.int64).reshape(-1, PART_COLUMNS)
    starts = splits_of(np.array(counts, np.int64))
    length_bytes = index.lengths[0].lengths.itemsize if index.lengths else 4
    fault_of = partial(index.fault, plan.source)
    return GlobalOrder(number, draws, parts, starts, fault_of, index, length_bytes)


def _if_empty(chosen: Chosen) -> Error | None:
    """One shard may well have none of what `where` chooses."""
    options = chosen.options
    if chosen.choice.where and (options.num_shards == 1 or not options.num_epochs):
        return nothing_chosen(chosen.choice.where)
    if chosen.name is not None:
        return empty_source()
    if not options.num_epochs and (options.pack or options.batch_by_length):
        return InvalidArgument("an endless stream needs tokens, and these files give none")
    return None


def empty_source() -> InvalidArgument:
    return InvalidArgument("it is empty, so it cannot have a share", option="sources")
