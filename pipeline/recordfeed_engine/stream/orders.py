"""Builds one source's order from its options: files, split, where, order, and then group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.background import Progress
from recordfeed_engine.catalog.catalog import Catalog, for_each_source, nothing_chosen
from recordfeed_engine.catalog.choice import Choice, Part, shard_of
from recordfeed_engine.catalog.indexer import Indexing, SourceIndex, share_done
from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.reading.caching import fill_cache
from recordfeed_engine.files.reading.decoder import emptied_error, is_emptied
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.buffered import RECORDS_PER_TURN, BufferedOrder
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.epochs import Epochs
from recordfeed_engine.order.events import Order
from recordfeed_engine.order.global_kernels import PART_COLUMNS
from recordfeed_engine.order.global_order import GlobalOrder
from recordfeed_engine.order.positions import Turns
from recordfeed_engine.stream.grouping import clipped, grouped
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
    parts: Sequence[Part] | None = None  # if they are known already, without an index

    @property
    def counted(self) -> Source:
        """The files that its order depends on. A split counts over those of all the shards."""
        return self.choice.source if self.choice.split else self.shard

    @property
    def needs_counts(self) -> bool:
        """Whether only an index of all its files can tell where its split lies."""
        return bool(self.choice.split) and self.parts is None and not self.choice.dataset

    def files(self) -> dict[str, Any]:
        """Return what a cursor holds of its files."""
        return dict(zip(("files", "names", "sizes"), self.counted.digests, strict=True))


async def plan_sources(
    chosen: Sequence[Chosen],
    selectors: Mapping[str | None, Selector | None],
    catalog: Catalog,
    progress: Progress,
) -> list[tuple[SourcePlan, Epochs | None]]:
    """Get the indexes that the sources need, all at once, and build each one's order."""
    running = {each.name: each for each in chosen if each.weight}
    indexer = catalog.indexer
    # Sources that choose from the same files under different conditions read them together.
    readers: defaultdict[str, list[str | None]] = defaultdict(list)
    for name, own in running.items():
        if own.options.shuffle == "global":
            readers[own.shard.identity].append(name)
    for_shuffle = {
        names[0]: indexer.indexing(running[names[0]].shard, [selectors[n] for n in names], True)
        for names in readers.values()
    }
    for_split = {
        name: indexer.indexing(own.choice.source, [None], False)
        for name, own in running.items()
        if own.needs_counts
    }
    # Counting takes no reading where the global shuffle has just indexed the same files.
    indexings = [*for_shuffle.values()]
    indexings += {each for each in for_split.values() if each.source.identity not in readers}
    # Filling the cache goes through the same files once more, unless indexing has just filled it.
    fillings = {
        name: Indexing(each.source, [], True)
        for name, each in for_shuffle.items()
        if each.source.cache
    }
    if indexings:
        progress.follow(partial(share_done, [*indexings, *fillings.values()]))

    indexes: dict[str | None, SourceIndex] = {}

    async def index_for_shuffle(name: str | None) -> None:
        built = await indexer.finish(for_shuffle[name])
        indexes.update(zip(readers[running[name].shard.identity], built, strict=True))
        if filling := fillings.get(name):
            source, files = filling.source, built[0].files
            compressed = {number for number, index in enumerate(files) if not index.is_plain}
            wanted = sorted(compressed) if source.storage.is_local else range(len(files))
            await fill_cache(source, wanted, compressed, catalog.resources, filling.advance)

    async def plan(name: str | None) -> tuple[SourcePlan, Epochs | None]:
        own, index = running[name], indexes.get(name)
        if (
            (index or own.needs_counts)
            and own.options.on_error == "fail"
            and not own.options.cursor
        ):
            # An index has no record for an emptied file, so the stream would never come to it.
            for emptied in filter(is_emptied, own.counted.files):
                raise emptied_error(emptied)
        if own.needs_counts:
            # The buffered order uses this index too, to enter a file at a part's first record.
            [whole] = await indexer.finish(for_split[name])
            index = index or whole.shard(own.options.shard_index, own.options.num_shards)
        parts = await catalog.parts(own.choice) if own.parts is None else own.parts
        return await catalog.resources.compute.run(_planned, own, selectors[name], parts, index)

    # While this is open, one source's copies are not evicted to make room for another's.
    with closing(LocalFiles([each.shard for each in chosen])) if fillings else nullcontext():
        await for_each_source(for_shuffle, index_for_shuffle)
    planned = await for_each_source(running, plan)
    return [planned.get(own.name) or (SourcePlan(own.name, own.shard), None) for own in chosen]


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
        )
    if options.clips:
        order = clipped(order, options, chosen.number, plan, draws)
    elif selector and selector.lengths:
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
    if not options.num_epochs and options.clips:
        return InvalidArgument("an endless stream needs clips, and these files give none")
    return None


def empty_source() -> InvalidArgument:
    return InvalidArgument("it is empty, so it cannot have a share", option="sources")
