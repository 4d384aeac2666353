"""Makes dense rows of parsed records, as an order has planned them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.selector import Lengths
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes, Ints, Table
from recordfeed_engine.core.tensors.literal import tensor_from_lists
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import (
    Array,
    Feature,
    Features,
    Padded,
    Ragged,
    dtype_of,
    raw_bytes,
)
from recordfeed_engine.options.grouping import PackOptions
from recordfeed_engine.stream import packing_kernels

SEGMENT_NAMES = ("segment_ids", "positions")
_NONE = np.empty(0, np.int64)


def _refusal(problem: str, feature: str | None = None) -> InvalidArgument:
    return InvalidArgument(f"pack: {problem}", option="pack", feature=feature)


def _as_tokens(column: Column) -> Column:
    """All of a record's values are its tokens, even where each record happens to have as many."""
    if column.row_lengths:
        raise _refusal(f"the feature {quoted(column.name)} has `row_lengths`", column.name)
    if column.width == 1:  # a shape such as [1] adds nothing
        default = None if column.default is None else column.default.reshape(())
        column = replace(column, shape=(), default=default)
    if column.is_list:  # each step is a token
        return replace(column, kind="padded", length=None)
    if column.is_fixed and column.width == 1:  # a scalar is repeated over its record's tokens
        return column
    shape = () if column.is_fixed and len(column.shape) == 1 else column.shape
    return replace(column, kind="ragged", shape=shape, default=None, length=None)


class Packer:
    def __init__(self, options: PackOptions, columns: Sequence[Column]) -> None:
        self._length = options.length
        self.columns = [_as_tokens(column) for column in columns]
        self.parser = ExampleParser(self.columns)
        nothing, _ = self.parser.parse(Records.of([]), lambda _: None)
        empty = {name: _flat_values(name, feature) for name, feature in nothing.items()}
        tokens = {column.name: column for column in self.columns if not column.is_fixed}
        if not tokens:
            raise _refusal("it needs features, with several values a record in at least one")
        self._pad = _items("pad", options.pad, empty, "an output")
        self._eos = _items(
            "eos",
            {} if options.eos is None else options.eos,
            {name: empty[name] for name in tokens},
            "a ragged output",
        )
        keys = {name: (column.is_list, column.key) for name, column in tokens.items()}
        self.lengths = Lengths(list(keys.values()), aligned=True, added=int(bool(self._eos)))
        self.keys_with_eos = sorted({keys[name] for name in self._eos})

    def pack(
        self, features: Features, pieces: Table, owners: Ints, splits: Ints, admit: Admit
    ) -> Features:
        """`owners` gives each piece's record among the features, or -1."""
        shape, packed = (len(splits) - 1, self._length), dict[str, Feature]()

        def allocate(dtype: np.dtype[np.generic]) -> tuple[Array, Bytes]:
            admit(shape[0] * shape[1] * dtype.itemsize)
            return (out := np.empty(shape, dtype)), raw_bytes(out)

        for name, feature in features.items():
            values, starts, counts = _spans(feature)
            pad = self._pad.get(name, np.zeros(values.itemsize, np.uint8))
            packed[name], out = allocate(values.dtype)
            plan = pieces, owners, splits, self._length
            packing_kernels.fill_rows(
                raw_bytes(values), starts, counts, *plan, self._eos.get(name, pad), pad, out
            )
        packed["segment_ids"], segment_ids = allocate(np.dtype(np.int32))
        packed["positions"], positions = allocate(np.dtype(np.int32))
        packing_kernels.number_segments(
            pieces, owners, splits, self._length, segment_ids, positions
        )
        return Features(packed)


def _flat_values(name: str, feature: Feature) -> Array:
    values = feature.values if isinstance(feature, Ragged | Padded) else feature
    if not isinstance(values, np.ndarray):
        raise _refusal(f"the feature {quoted(name)} holds strings; leave it out, or hash it", name)
    levels = len(feature.row_splits) if isinstance(feature, Ragged) else 1
    if levels > 1 or values.ndim != 1 + isinstance(feature, Padded):
        problem = "has more than one number for each token, which is one stored value or step"
        raise _refusal(f"the feature {quoted(name)} {problem}", name)
    return values


def _items(
    field: str, given: Mapping[str, float] | float, outputs: Mapping[str, Array], kind: str
) -> dict[str, Bytes]:
    """By output, the value as that output's own bytes."""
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


def _spans(feature: Feature) -> tuple[Array, Ints, Ints]:
    """The values, and where each record's start and how many they are; neither for a scalar."""
    if isinstance(feature, Ragged):
        splits = feature.row_splits[0].astype(np.int64, copy=False)
        return cast(Array, feature.values), splits, np.diff(splits)
    if isinstance(feature, Padded):
        values = cast(Array, feature.values)
        return values, np.arange(len(values)) * values.shape[1], feature.lengths
    return cast(Array, feature), _NONE, _NONE
