"""Makes dense rows of parsed records, as an order has planned them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from recordfeed_engine.batch.parsing.columns import PART_SUFFIX, Column, Renames
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.selector import Lengths, length_method
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes, Ints, Table
from recordfeed_engine.core.tensors.literal import tensor_from_lists
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.shortened import is_shortened, widened
from recordfeed_engine.core.tensors.types import (
    Array,
    BySegment,
    Feature,
    Features,
    Padded,
    Ragged,
    Segments,
    dtype_of,
    raw_bytes,
)
from recordfeed_engine.options.grouping import PackOptions
from recordfeed_engine.order.lengths import greatest_length, separate_lengths
from recordfeed_engine.order.reference_kernels import LENGTH
from recordfeed_engine.stream import packing_kernels

# Each record of a window is tried in every open row, so the work grows with the window's square.
_LARGEST_WINDOW_OF_PAIRS = 1 << 14
_ZERO = np.zeros(8, np.uint8)  # of the widest type


class _Layout(NamedTuple):
    """Rows of one length, with their segments. All features share one, unless `length` is a map."""

    prefix: str  # of the names of its `segment_ids` and `positions`
    length: int


class _Plan(NamedTuple):
    """The rows of one layout, as the kernels take them."""

    pieces: Table
    owners: Ints
    splits: Ints
    length: int

    @property
    def rows(self) -> int:
        return len(self.splits) - 1


class Packer:
    def __init__(
        self, options: PackOptions, columns: Sequence[Column], renames: Sequence[Renames] = ()
    ) -> None:
        self._options = options
        self.columns = [_as_tokens(column) for column in columns]
        self.parser = ExampleParser(self.columns, renames)
        nothing, _ = self.parser.parse(Records.of([]), lambda _: None)
        empty = {name: _flat_values(name, feature) for name, feature in nothing.items()}
        self._feature_names, self._segment_names = set(empty), segment_names(options)
        ragged = [column for column in self.columns if not column.is_fixed]
        if not ragged:
            raise _refusal("it needs features, with several values a record in at least one")
        if options.max_segments and options.method != "best_fit":
            raise _refusal('max_segments needs the method "best_fit"')

        # A join's parts are numbered from 1, so their padding is always 0.
        joins = {column.name + PART_SUFFIX: column for column in ragged if column.join}
        padded = {name: values for name, values in empty.items() if name not in joins}
        self._pad = _items("pad", options.pad, padded, "an output")
        eos = {} if options.eos is None else options.eos
        self._eos = _items("eos", eos, {c.name: empty[c.name] for c in ragged}, "a ragged output")
        self._ended = [column for column in ragged if column.name in self._eos]
        for name, column in joins.items():
            if column.name in self._eos:
                self._eos[name] = np.array([len(column.join)], np.uint8)

        # The columns are put in an order that their names do not affect, since those may change.
        ragged.sort(key=length_method)
        self._layout_of: dict[str, int] = {}
        if isinstance(options.length, int):
            self._layouts = [_Layout("", options.length)]
            with_eos = [column.name for column in ragged] if self._eos else []
            self.lengths = Lengths(ragged, "equal", with_eos)
        else:
            lengths = options.length
            _check_length_map(options, lengths, [column.name for column in ragged])
            ragged.sort(key=lambda c: (length_method(c), lengths[c.name], c.name in self._eos))
            self._layouts = [_Layout(f"{c.name}_", lengths[c.name]) for c in ragged]
            self._layout_of = {
                name: place for place, column in enumerate(ragged) for name in column.output_names
            }
            self.lengths = Lengths(ragged, "separate" if len(ragged) > 1 else "equal", self._eos)
        # Scalars are repeated over the tokens of the feature whose name sorts first.
        self._scalars_layout = self._layout_of.get(min(column.name for column in ragged), 0)

    @property
    def settings(self) -> dict[str, Any]:
        """What of it decides the rows, for the cursor."""
        options, lengths = self._options, [layout.length for layout in self._layouts]
        settings: dict[str, Any] = {
            "pack.length": lengths if len(lengths) > 1 else lengths[0],
            "pack.method": options.method,
            "features": ascii(self.lengths.keys),
        }
        if options.method == "best_fit":
            settings |= {"pack.window": options.window, "pack.too_long": options.too_long}
        if self._ended and len(lengths) > 1:
            settings["pack.eos"] = [column.name in self._eos for column in self.lengths.columns]
        elif self._ended:
            settings["pack.eos"] = ascii(sorted({(each.is_list, each.key) for each in self._ended}))
        if options.max_segments:
            settings["pack.max_segments"] = options.max_segments
        return settings

    def feature_without_eos(self) -> str | None:
        """A feature that must be given a value where another has its EOS, yet names none."""
        if not self._eos or len(self._layouts) > 1:
            return None
        own_pads = self._options.pad if isinstance(self._options.pad, Mapping) else {}
        names = (column.name for column in self.lengths.columns)
        return next((name for name in names if name not in {*self._eos, *own_pads}), None)

    def pack(
        self, features: Features, pieces: Table, owners: Ints, splits: Ints, admit: Admit
    ) -> Features:
        """Row r is made of `pieces[splits[r] : splits[r + 1]]`.

        `owners` gives each piece's record among the features, or -1 if it could not be parsed.
        """
        plans = []
        lengths = separate_lengths(pieces[:, LENGTH], len(self._layouts))
        for layout, own_lengths in zip(self._layouts, lengths.T, strict=True):
            own_pieces = pieces.copy()
            own_pieces[:, LENGTH] = own_lengths
            plans.append(_Plan(own_pieces, owners, splits, layout.length))
        tokens, scalars = dict[str, Feature](), dict[str, Array]()
        for name, feature in features.items():
            if isinstance(feature, Ragged | Padded):
                tokens[name] = self._rows(name, feature, plans[self._layout_of.get(name, 0)], admit)
            else:
                scalars[name] = cast(Array, feature)
        segments = [
            self._segments(layout, plan, scalars if place == self._scalars_layout else {}, admit)
            for place, (layout, plan) in enumerate(zip(self._layouts, plans, strict=True))
        ]
        return Features(tokens, (), (*features, *self._segment_names), segments)

    def _rows(self, name: str, feature: Ragged | Padded, plan: _Plan, admit: Admit) -> Array:
        values, starts, counts = _spans(feature)
        pad = self._pad.get(name, _ZERO)
        eos = self._eos.get(name, pad)
        if is_shortened(values) and (any(pad[values.itemsize :]) or any(eos[values.itemsize :])):
            admit(8 * values.size)
            values = widened(values)
        admit(plan.rows * plan.length * values.itemsize)
        out = np.empty((plan.rows, plan.length), values.dtype)
        fillers = eos[: values.itemsize], pad[: values.itemsize]
        packing_kernels.fill_rows(
            raw_bytes(values), starts, counts, *plan, *fillers, raw_bytes(out)
        )
        return out

    def _segments(
        self, layout: _Layout, plan: _Plan, scalars: Mapping[str, Array], admit: Admit
    ) -> Segments:
        table = np.empty((3, len(plan.pieces) + plan.rows), np.int64)
        row_splits = np.empty(plan.rows + 1, np.int64)
        packing_kernels.list_segments(*plan, table, row_splits)
        lengths, ids, owners = table[:, : row_splits[-1]]
        outputs = {
            f"{layout.prefix}segment_ids": BySegment(ids.astype(np.int32)),
            f"{layout.prefix}positions": BySegment(ids > 0, are_positions=True),
        }
        for name, values in scalars.items():
            pad = self._pad.get(name, _ZERO)[: values.itemsize].view(values.dtype)
            outputs[name] = BySegment(np.append(values, pad)[owners])
        name = f"{layout.prefix}segment_ids:lengths"
        while name in self._feature_names:
            name += "_"
        segments = Segments(name, plan.length, row_splits, lengths, outputs)
        admit(segments.nbytes)  # the limits are the same for a client that gets them unspread
        return segments


def cut_into_batches(packed: Features, sizes: Sequence[int]) -> list[Features]:
    """`sizes` gives each batch's rows."""
    return [
        Features(
            {name: cast(Array, rows)[start:stop] for name, rows in packed.loose.items()},
            names=packed.names,
            segments=[segments.rows(start, stop) for segments in packed.segments],
        )
        for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


def segment_names(options: PackOptions) -> list[str]:
    """The outputs that packing adds."""
    prefixes = [""] if isinstance(options.length, int) else [f"{name}_" for name in options.length]
    return [prefix + name for prefix in prefixes for name in ("segment_ids", "positions")]


def _refusal(problem: str, feature: str | None = None) -> InvalidArgument:
    return InvalidArgument(f"pack: {problem}", option="pack", feature=feature)


def _as_tokens(column: Column) -> Column:
    """All of a record's values are its tokens, even where each record happens to have as many."""
    if column.row_lengths:
        raise _refusal(f"the feature {quoted(column.name)} has `row_lengths`", column.name)
    column = column.with_raw_tokens()
    if column.width == 1:  # a shape such as [1] adds nothing
        default = None if column.default is None else column.default.reshape(())
        column = replace(column, shape=(), default=default)
    if column.is_list:  # each step is a token
        return replace(column, kind="padded", length=None)
    if column.is_fixed and column.width == 1:  # a scalar is repeated over its record's tokens
        return column
    shape = () if column.is_fixed and len(column.shape) == 1 else column.shape
    return replace(column, kind="ragged", shape=shape, default=None, length=None)


def _check_length_map(options: PackOptions, lengths: Mapping[str, int], names: list[str]) -> None:
    if options.method != "best_fit":
        raise _refusal('a map of lengths needs the method "best_fit"')
    for name in lengths:
        if name not in names:
            problem = (
                f"length names {quoted(name)}, which is not a ragged output of {quoted(names)}"
            )
            raise _refusal(problem, name)
    most = greatest_length(len(names)) - 1  # so that a record which is too long can be told
    for name in names:
        if name not in lengths:
            raise _refusal(f"length is a map, but gives none for the feature {quoted(name)}", name)
        if lengths[name] > most:
            raise _refusal(
                f"with {len(names)} features, a length is at most {max(most, 0):,}", name
            )
    if len(names) > 1 and options.too_long == "split":
        raise _refusal('too_long: "split" cannot go with several lengths; use truncate or skip')
    if len(names) > 1 and options.window > _LARGEST_WINDOW_OF_PAIRS:
        raise _refusal(f"with several lengths, window is at most {_LARGEST_WINDOW_OF_PAIRS:,}")


def _flat_values(name: str, feature: Feature) -> Array:
    values = feature.values if isinstance(feature, Ragged | Padded) else feature
    if not isinstance(values, np.ndarray):
        spec = '{"dtype": "string", "kind": "ragged", "decode": {"tokenizer": "tokenizer.json"}}'
        problem = (
            f"the feature {quoted(name)} holds strings; to pack it as text, give it the spec "
            f"{spec}, with a tokenizer's file under ROOT; otherwise leave it out of features"
        )
        raise _refusal(problem, name)
    levels = len(feature.row_splits) if isinstance(feature, Ragged) else 1
    if levels > 1 or values.ndim != 1 + isinstance(feature, Padded):
        problem = (
            "has more than one number for each token; of decoded arrays, only raw ones with the "
            "shape [-1] can be packed"
        )
        raise _refusal(f"the feature {quoted(name)} {problem}", name)
    return values


def _items(
    field: str, given: Mapping[str, float] | float, outputs: Mapping[str, Array], kind: str
) -> dict[str, Bytes]:
    """Return the `eos` or `pad` of each output that has one, as bytes of that output's type."""
    items = {}
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(outputs, given)
    for name, value in by_name.items():
        if name not in outputs:
            names = quoted(list(outputs))
            raise _refusal(f"{field} names {quoted(name)}, which is not {kind} of {names}", name)
        dtype = dtype_of(outputs[name])
        try:
            plain = bool(value) if dtype.numpy == np.bool_ else value
            items[name] = raw_bytes(cast(Array, tensor_from_lists(plain, dtype)))
        except Error as error:
            raise _refusal(f"{field} of {quoted(name)}: {error.message}", name) from None
    return items


def _spans(feature: Ragged | Padded) -> tuple[Array, Ints, Ints]:
    """Return the values, each record's start among them, and its count."""
    values = cast(Array, feature.values)
    if isinstance(feature, Padded):
        return values, np.arange(len(values)) * values.shape[1], feature.lengths
    splits = feature.row_splits[0].astype(np.int64, copy=False)
    return values, splits, splits[1:] - splits[:-1]
