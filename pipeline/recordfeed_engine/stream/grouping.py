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
from recordfeed_engine.order.reference_kernels import FILE, LENGTH, NUMBER, OFFSET
from recordfeed_engine.order.windows import BestFit, ByLength, Windows


def grouped(
    order: Order, options: StreamOptions, source: Source, lengths: Lengths, draws: Draws
) -> Order:
    refusal = partial(_too_long, options, source, lengths)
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
