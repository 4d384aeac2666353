"""Decides what a stream's batches hold: the parser, and what is added to or made of its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recordfeed_engine.batch.parsing.columns import Column, Renames
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.facts import Key
from recordfeed_engine.batch.selection.selector import (
    Lengths,
    length_method,
    padded_tokens,
    renames_of,
)
from recordfeed_engine.catalog.survey.names import nearest
from recordfeed_engine.core.errors import Conflict, InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import INT64
from recordfeed_engine.core.tensors.records import Parser, RawRecords, Records
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.options.grouping import ByLengthOptions, PackOptions
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.cursor_body import shortened
from recordfeed_engine.stream.clips import ClipContents, spacing_of
from recordfeed_engine.stream.packing import Packer, segment_names


@dataclass(frozen=True)
class Contents:
    parser: Parser
    columns: Sequence[Column] = ()
    packer: Packer | None = None
    lengths: Lengths | None = None  # what the order must know of each record
    clips: ClipContents | None = None

    def settings(self, options: StreamOptions) -> dict[str, Any]:
        """The part of it that shapes the sequence of rows or batches, for the cursor."""
        if self.lengths is None:
            return {}
        if options.clips:
            # The offsets decide which frames have clips only if some are dropped.
            return {"clips": list(spacing_of(options.clips)[:2])}
        if self.packer:
            settings = self.packer.settings
        else:
            settings = {f"batch_by_length.{k}": value for k, value in options.batch_by_length or ()}
            settings["batch_by_length.by"] = ascii(self.lengths.keys)
        if methods := self.lengths.methods:
            settings["lengths"] = ascii(methods)
        if self.lengths.tokenizers:
            settings["decode.tokenizer"] = [each.digest for each in self.lengths.tokenizers]
        return settings


def contents_of(
    options: StreamOptions,
    columns: Sequence[Column],
    stored: Sequence[Key],
    resumed: Mapping[str, str] | None,
    doubts: Doubts,
) -> Contents:
    """`stored` has the records' keys, if `batch_by_length` names something that is no output.

    `resumed` has the settings that the stream's cursor holds, if it was given one.
    """
    renames = [renames_of(options.keys_of(name)) for name in options.each_source()]
    if options.pack:
        contents = _packed(options.pack, columns, renames, doubts)
    elif options.clips:
        clips = ClipContents(options.clips, columns)
        contents = Contents(clips.parser, columns, None, clips.frames, clips)
    elif options.batch_by_length:
        columns, lengths = _budgeted(options.batch_by_length, columns, stored, resumed, doubts)
        contents = Contents(_parser(columns, renames), columns, None, lengths)
    else:
        contents = Contents(_parser(columns, renames), columns)
    _check_tokenizers(contents, options, resumed or {})
    return contents


def _parser(columns: Sequence[Column], renames: Sequence[Renames]) -> Parser:
    return ExampleParser(columns, renames) if columns else RawRecords()


def _packed(
    pack: PackOptions, columns: Sequence[Column], renames: Sequence[Renames], doubts: Doubts
) -> Contents:
    packer = Packer(pack, columns, renames)
    if (name := packer.feature_without_eos()) is not None:
        message = (
            f"pack: the feature {quoted(name)} needs a value wherever another has its eos; name "
            f"it in eos or in pad, as in pad: {{{quoted(name)}: -100}} for labels to be ignored"
        )
        doubts.refuse("invented_labels", message, option="pack", feature=name)
    return Contents(packer.parser, packer.columns, packer, packer.lengths)


def _budgeted(
    budget: ByLengthOptions,
    columns: Sequence[Column],
    stored: Sequence[Key],
    resumed: Mapping[str, str] | None,
    doubts: Doubts,
) -> tuple[list[Column], Lengths]:
    """Return the columns to deliver, and how to measure a record against the budget."""
    columns = [replace(column, multiple=budget.multiple) for column in columns]
    named = [each for name in budget.by for each in _columns_named(name, columns, stored)]
    measured = sorted(map(_measured, named), key=length_method)
    lengths = Lengths(measured, "longest")
    was_counting_stored = resumed is not None and "lengths" not in resumed
    if was_counting_stored and lengths.methods and not any(each.is_assembled for each in named):
        # The cursor's batches were planned from counts of stored values, so the rest must be too.
        lengths = Lengths([replace(column, length=None) for column in named], "longest")
        message = (
            "batch_by_length: this cursor's stream counts stored values, not padded or decoded "
            "ones, so its batches may be over the budget; start without a cursor to keep within it"
        )
        doubts.warn("over_budget", message)
    else:
        _check_budget(budget, measured)
        tokens = {each.name: each for each in measured if each.gives_tokens}
        columns = [each if _pads_itself(each) else tokens.get(each.name, each) for each in columns]
    return columns, lengths


def _pads_itself(column: Column) -> bool:
    return bool(column.conversion and column.conversion.raw and column.conversion.raw.pad)


def _measured(column: Column) -> Column:
    """A raw array counts its values, unless it is one of a record's several arrays or frames."""
    raw = column.conversion and column.conversion.raw
    is_tokens = raw and (column.is_fixed or (raw.shape == (-1,) and not raw.pad))
    return column.with_raw_tokens() if is_tokens else column


def _check_budget(budget: ByLengthOptions, measured: Sequence[Column]) -> None:
    def refusal(column: Column, problem: str) -> InvalidArgument:
        message = f"batch_by_length.by: the feature {quoted(column.name)} {problem}"
        return InvalidArgument(message, option="batch_by_length", feature=column.name)

    if all(column.is_fixed and column.width == 1 for column in measured):
        problem = (
            "has one stored value a record, so every length would be 1; name a ragged or padded "
            "feature, or tokenize text with decode.tokenizer"
        )
        raise refusal(measured[0], problem)
    for column in measured:
        if padded_tokens(column) > budget.max_tokens // budget.multiple * budget.multiple:
            raise refusal(column, "is padded to a length that is over max_tokens")


def _columns_named(name: str, columns: Sequence[Column], stored: Sequence[Key]) -> list[Column]:
    """The output of this name, or else a stored key and the outputs that pad it to a length."""
    if outputs := [column for column in columns if column.name == name]:
        return outputs
    keys = {
        key.decode(errors="backslashreplace"): (is_list, key)
        for is_list, key in sorted(stored, reverse=True)
    }
    if name not in keys:
        near = nearest(name, keys | dict.fromkeys(column.name for column in columns))
        hint = "" if near is None else f"; the nearest is {quoted(near)}"
        message = f"batch_by_length.by: there is no feature {quoted(name)}{hint}"
        raise InvalidArgument(message, option="batch_by_length", feature=name)
    is_list, key = keys[name]
    own = [each for each in columns if (each.is_list, each.keys) == (is_list, (key,))]
    changed = [each for each in own if _measured(each).is_assembled or each.length]
    counted = [Column(name, key, INT64, "ragged", is_list)]
    return changed + (counted if len(changed) < len(own) or not own else [])


def _check_tokenizers(
    contents: Contents, options: StreamOptions, resumed: Mapping[str, str]
) -> None:
    """The cursor would refuse a changed tokenizer too, but could not name its file."""
    was, now = resumed.get("decode.tokenizer"), contents.settings(options).get("decode.tokenizer")
    if was and now and contents.lengths and was != shortened(now):
        paths = sorted({tokenizer.path for tokenizer in contents.lengths.tokenizers})
        message = (
            f"the cursor belongs to another stream: the tokenizer "
            f"{' or '.join(map(quoted, paths))} is not the file that it was made with"
        )
        raise Conflict(message, option="cursor", file=paths[0])


def check_added_names(options: StreamOptions, contents: Contents) -> None:
    """Refuse a feature whose name an option such as `extras` or `pack` gives to an output."""
    added = dict.fromkeys(segment_names(options.pack) if options.pack else (), "pack")
    added |= {f"_{name}": "extras" for name in options.extras}
    added |= {"_valid": "pad_remainder"} if options.pad_remainder else {}
    added |= dict.fromkeys(contents.clips.pad_names if contents.clips else (), "clips")
    for name in contents.parser.parse(Records.of([]), lambda _: None)[0] if added else ():
        if option := added.get(name.removesuffix(":sizes").removesuffix(":bytes")):
            message = (
                f"{option} adds an output that collides with the feature {quoted(name)}; "
                "rename that and give it a `key`"
            )
            raise InvalidArgument(message, option=option, feature=name)
