"""Wraps an order of records in the stage that makes packed rows or batches by length."""

from functools import partial

from recordfeed_engine.batch.selection.selector import Lengths
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.concat import Concat
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Order
from recordfeed_engine.order.lengths import separate_lengths
from recordfeed_engine.order.reference_kernels import FILE, LENGTH, NUMBER, OFFSET
from recordfeed_engine.order.windows import Arrangement, BestFit, ByLength, Windows


def grouped(
    order: Order, options: StreamOptions, source: Source, lengths: Lengths, draws: Draws
) -> Order:
    arrangement: Arrangement
    if budget := options.batch_by_length:
        arrangement = ByLength(budget.max_tokens, budget.multiple)
        refusal = partial(_too_long, options, source, lengths, arrangement.longest)
        return Windows(order, arrangement, budget.window, budget.too_long, draws, refusal)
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
    return Windows(order, arrangement, pack.window, pack.too_long, draws, refusal)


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
