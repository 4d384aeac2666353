"""Wraps an order of records in the stage that makes packed rows, batches by length or clips."""

from collections.abc import Sequence
from functools import partial

from recordfeed_engine.batch.selection.selector import Lengths
from recordfeed_engine.catalog.choice import Part
from recordfeed_engine.catalog.indexer import SourceIndex
from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.clips import Clipper, GlobalClips, IndexedPart, WindowedClips
from recordfeed_engine.order.concat import Concat
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Order
from recordfeed_engine.order.lengths import separate_lengths
from recordfeed_engine.order.reference_kernels import FILE, LENGTH, NUMBER, OFFSET
from recordfeed_engine.order.windows import Arrangement, BestFit, ByLength, Windows
from recordfeed_engine.stream.clips import spacing_of
from recordfeed_engine.stream.inputs import SourcePlan


def grouped(
    order: Order, options: StreamOptions, source: Source, lengths: Lengths, draws: Draws
) -> Order:
    arrangement: Arrangement
    if budget := options.batch_by_length:
        arrangement = ByLength(budget.max_tokens, budget.multiple)
        refusal = partial(_too_long, options, source, lengths, arrangement.longest)
        return Windows(order, budget.window, arrangement, budget.too_long, draws, refusal)
    pack = options.pack
    assert pack is not None
    if isinstance(pack.length, int):
        if pack.method == "concat":
            return Concat(order, pack.length)
        row_lengths = [pack.length]
    else:
        row_lengths = [pack.length[column.name] for column in lengths.columns]
    arrangement = BestFit(tuple(row_lengths), pack.max_segments or sum(row_lengths))
    refusal = partial(_too_long, options, source, lengths, arrangement.longest)
    return Windows(order, pack.window, arrangement, pack.too_long, draws, refusal)


def clipped(
    order: Order, options: StreamOptions, number: int, plan: SourcePlan, draws: Draws
) -> Order:
    """`number` is the source's place in its mix."""
    assert options.clips is not None
    spacing = spacing_of(options.clips)
    clipper = Clipper(spacing, draws, bool(options.shuffle), partial(_damage, plan))
    if options.shuffle != "global":
        return WindowedClips(order, options.clips.window if options.shuffle else 1, clipper)
    assert plan.index is not None
    return GlobalClips(order, number, indexed_parts(plan.index, plan.parts), clipper)


def indexed_parts(index: SourceIndex, parts: Sequence[Part] | None) -> list[IndexedPart]:
    files, frames = index.files, index.lengths
    return [
        IndexedPart(file, range(len(files[file]))[first:stop], files[file], frames[file])
        for file, first, stop in (map(Part, range(len(files))) if parts is None else parts)
    ]


def _damage(plan: SourcePlan, record: Ints) -> Error:
    file, number, offset = record[[FILE, NUMBER, OFFSET]].tolist()
    if plan.index and plan.index.lengths:
        return plan.index.fault(plan.source, file, number)
    return DataLoss("it is damaged").at(plan.source.files[file].path, number, offset)


def _too_long(
    options: StreamOptions, source: Source, lengths: Lengths, longest: tuple[int, ...], record: Ints
) -> Error:
    [tokens] = separate_lengths(record[[LENGTH]], len(longest))
    place = int((tokens > longest).argmax())
    names = [lengths.names[place]] if len(longest) > 1 else list(dict.fromkeys(lengths.names))
    if budget := options.batch_by_length:
        option, limit, remedy = "batch_by_length", f"a budget of {budget.max_tokens:,}", "`skip`"
    else:
        option, limit = "pack", f"a row of {longest[place]:,}"
        remedy = ("`split`, " if len(longest) == 1 else "") + "`truncate` or `skip`"
    message = (
        f"feature {' or '.join(map(quoted, names))} has {tokens[place]:,} tokens, too "
        f"many for {limit}; raise that, or set {option}.too_long to {remedy}"
    )
    error = InvalidArgument(message, option=option, feature=names[0])
    return error.at(source.files[record[FILE]].path, record.item(NUMBER), record.item(OFFSET))
