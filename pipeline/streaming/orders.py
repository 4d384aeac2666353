"""Builds one source's order from its options: files, split, where, order, and then group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.catalog.catalog import Catalog, nothing_chosen
from pipeline.catalog.choice import Choice, Part, shard_of
from pipeline.catalog.indexer import SourceIndex
from pipeline.native.jit import Ints
from pipeline.options.stream import StreamOptions
from pipeline.ordering import cursor_1
from pipeline.ordering.buffered import RECORDS_A_TURN, BufferedOrder
from pipeline.ordering.concat import Concat
from pipeline.ordering.draws import Draws
from pipeline.ordering.epochs import Epochs
from pipeline.ordering.events import Order
from pipeline.ordering.global_kernels import PART_COLUMNS
from pipeline.ordering.global_order import GlobalOrder
from pipeline.ordering.positions import Turns
from pipeline.ordering.reference_kernels import FILE, LENGTH, NUMBER, OFFSET
from pipeline.ordering.windows import BestFit, ByLength, Windows
from pipeline.reading.source import Source
from pipeline.runtime.errors import Error, InvalidArgument, quoted
from pipeline.selection.sieve import Lengths, Sieve
from pipeline.streaming.inputs import SourcePlan
from pipeline.tensors.types import splits_of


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
    sieve: Sieve | None,
    parts: Sequence[Part] | None,
    catalog: Catalog,
    deadline: float,
) -> tuple[SourcePlan, Epochs]:
    """`parts` are those of a source that has no index to count them from."""
    options, choice = chosen.options, chosen.choice
    is_global, index = options.shuffle == "global", None
    if is_global:
        index = await catalog.indexer.get(chosen.shard, sieve, plain_only=True, deadline=deadline)
    if parts is None and choice.split and not choice.dataset and not is_global:
        # To count the records, and to enter a file at a part's first.
        whole = await catalog.indexer.get(choice.source, deadline=deadline)
        index = whole.shard(options.shard_index, options.num_shards)
    parts = await catalog.parts(choice, deadline) if parts is None else parts
    return await catalog.resources.compute.run(_planned, chosen, sieve, parts, index)


def _planned(
    chosen: Chosen, sieve: Sieve | None, parts: Sequence[Part] | None, index: SourceIndex | None
) -> tuple[SourcePlan, Epochs]:
    options, source = chosen.options, chosen.shard
    draws = Draws(options.file_random_seed, chosen.name)
    end_epoch = options.start_epoch + options.num_epochs if options.num_epochs else None
    parts = parts and shard_of(parts, options.shard_index, options.num_shards)
    order: Order
    if options.shuffle == "global":
        assert index is not None
        plan = SourcePlan(chosen.name, source, parts, sieve, index)
        order = _global_order(chosen.number, draws, plan, index)
    else:
        turns = _turns(options, source, len(source.files if parts is None else parts))
        plan = SourcePlan(
            chosen.name, source, parts, sieve, index, options.file_parallelism, turns.lanes
        )
        order = BufferedOrder(
            chosen.number,
            turns,
            draws,
            end_epoch,
            source.check_epoch if parts is None else lambda _: None,
            options.file_shuffle_shift_ratio,
            may_skim=sieve is None and options.on_error == "fail",
        )
    if sieve and sieve.lengths:
        order = _grouped(order, options, draws, partial(_too_long, options, source, sieve.lengths))
    return plan, Epochs(order, end_epoch, _if_empty(chosen))


def _turns(options: StreamOptions, source: Source, files: int) -> Turns:
    if not options.shuffle:
        lanes, turn_size = source.unshuffled_turns()
        return Turns(files, min(lanes, files), turn_size)
    lanes = min(options.file_parallelism, files)
    return Turns(files, lanes, RECORDS_A_TURN, options.file_buffer_size)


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
    return GlobalOrder(number, draws, parts, starts, partial(index.fault, plan.source), index)


def _grouped(order: Order, options: StreamOptions, draws: Draws, refusal: Any) -> Order:
    if budget := options.batch_by_length:
        by_length = ByLength(budget.max_tokens, budget.multiple)
        return Windows(order, by_length, budget.window, budget.too_long, draws, refusal)
    pack = options.pack
    assert pack is not None
    if pack.method == "concat":
        return Concat(order, pack.length)
    return Windows(order, BestFit(pack.length), pack.window, pack.too_long, draws, refusal)


def _too_long(options: StreamOptions, source: Source, lengths: Lengths, record: Ints) -> Error:
    if options.pack:
        option, limit = "pack", f"a row of {options.pack.length:,}"
        remedy = "`split`, `truncate` or `skip`"
    else:
        assert options.batch_by_length is not None
        option, limit = "batch_by_length", f"a budget of {options.batch_by_length.max_tokens:,}"
        remedy = "`skip`"
    message = (
        f"feature {' or '.join(map(quoted, lengths.names))} has {record[LENGTH]:,} tokens, too "
        f"many for {limit}; raise that, or set {option}.too_long to {remedy}"
    )
    error = InvalidArgument(message, option=option, feature=lengths.names[0])
    return error.at(source.files[record[FILE]].path, record.item(NUMBER), record.item(OFFSET))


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
