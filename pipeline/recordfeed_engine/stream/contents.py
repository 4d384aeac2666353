"""Decides what a stream's batches hold: the parser, and what is added to or made of its output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.facts import Key
from recordfeed_engine.batch.selection.selector import Lengths
from recordfeed_engine.catalog.survey.names import nearest
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.records import Parser, RawRecords, Records
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.packing import SEGMENT_NAMES, Packer


@dataclass(frozen=True)
class Contents:
    parser: Parser
    columns: Sequence[Column] = ()
    packer: Packer | None = None
    lengths: Lengths | None = None  # what the order must know of each record

    def settings(self, options: StreamOptions) -> dict[str, Any]:
        """What of it shapes the sequence of units."""
        keys = self.lengths and ascii(self.lengths.keys)
        if (pack := options.pack) and self.packer:
            settings: dict[str, Any] = {
                "pack.length": pack.length,
                "pack.method": pack.method,
                "features": keys,
            }
            if pack.method == "best_fit":
                settings |= {"pack.window": pack.window, "pack.too_long": pack.too_long}
            eos = self.packer.keys_with_eos
            return settings | ({"pack.eos": ascii(eos)} if eos else {})
        if budget := options.batch_by_length:
            return {f"batch_by_length.{name}": value for name, value in budget} | {
                "batch_by_length.by": keys
            }
        return {}


def contents_of(
    options: StreamOptions, columns: Sequence[Column], stored: Sequence[Key]
) -> Contents:
    """`stored` has the records' keys, if `batch_by_length` names something that is no output."""
    if options.pack:
        packer = Packer(options.pack, columns)
        return Contents(packer.parser, packer.columns, packer, packer.lengths)
    lengths = None
    if budget := options.batch_by_length:
        _refuse_scalars(budget.by, columns)
        lengths = Lengths([_key_named(name, columns, stored) for name in budget.by], aligned=False)
        columns = [replace(column, multiple=budget.multiple) for column in columns]
    return Contents(ExampleParser(columns) if columns else RawRecords(), columns, None, lengths)


def check_added_names(options: StreamOptions, parser: Parser) -> None:
    added = dict.fromkeys(SEGMENT_NAMES if options.pack else (), "pack")
    added |= {f"_{name}": "extras" for name in options.extras}
    for name in parser.parse(Records.of([]), lambda _: None)[0] if added else ():
        if option := added.get(name.removesuffix(":sizes").removesuffix(":bytes")):
            message = (
                f"{option} adds an output that collides with the feature {quoted(name)}; "
                "rename that and give it a `key`"
            )
            raise InvalidArgument(message, option=option, feature=name)


def _refuse_scalars(names: Sequence[str], columns: Sequence[Column]) -> None:
    """Every length would be 1, so the budget would bound nothing that the user meant."""
    if {*names} <= {column.name for column in columns if column.is_fixed and column.width == 1}:
        message = (
            f"batch_by_length.by: the feature {quoted(names[0])} has one stored value a record, "
            "and a length is a number of stored values; name a ragged or padded feature"
        )
        raise InvalidArgument(message, option="batch_by_length", feature=names[0])


def _key_named(name: str, columns: Sequence[Column], stored: Sequence[Key]) -> Key:
    keys = {
        key.decode(errors="backslashreplace"): (is_list, key)
        for is_list, key in sorted(stored, reverse=True)
    }
    keys |= {column.name: (column.is_list, column.key) for column in columns}
    if name not in keys:
        near = nearest(name, keys)
        hint = "" if near is None else f"; the nearest is {quoted(near)}"
        message = f"batch_by_length.by: there is no feature {quoted(name)}{hint}"
        raise InvalidArgument(message, option="batch_by_length", feature=name)
    return keys[name]
