"""From a column's raw items to its finished tensors."""

import math
from collections.abc import Callable

import numpy as np

from pipeline.decoding.arrays import MOST_DIMENSIONS
from pipeline.decoding.conversion import Conversion
from pipeline.decoding.values import BadValues, Decoded, Spans, typical
from pipeline.native.jit import Bytes, Ints, Table
from pipeline.parsing.columns import Column
from pipeline.parsing.explain import key_text, misfit
from pipeline.parsing.reader import Rows, owners_of
from pipeline.tensors.dtypes import STRING
from pipeline.tensors.records import Admit, Records, Unparsable
from pipeline.tensors.types import (
    Array,
    Feature,
    Padded,
    Ragged,
    Sparse,
    Strings,
    Tensor,
    splits_of,
)


class Finisher:
    def __init__(self, records: Records, default_texts: Bytes, admit: Admit) -> None:
        self._records = records
        self._default_texts = default_texts
        self._admit = admit
        self.outputs: dict[str, Feature] = {}

    def add(self, rows: Rows) -> None:
        column = rows.column
        splits = _nested_splits(rows) if column.row_lengths else rows.splits
        if column.conversion is None:
            values = self._strings(rows.items) if column.dtype is STRING else rows.items
            self.outputs[column.name] = self._feature(rows, values, splits)
            return
        decoded = self._converted(rows, column.conversion)
        for suffix, values in (("", decoded.values), *decoded.extras.items()):
            self.outputs[column.name + suffix] = self._feature(rows, values, splits)

    def _feature(self, rows: Rows, flat: Tensor, splits: tuple[Ints, ...]) -> Feature:
        column = rows.column
        values = flat.reshape((*rows.leading, *column.shape, *flat.shape[1:]))
        if rows.lengths is not None:
            return Padded(values, rows.lengths)
        if column.kind == "sparse":
            return self._sparse(values, splits)
        if column.kind == "ragged":
            dtype = column.splits_dtype.numpy
            return Ragged(values, tuple(level.astype(dtype, copy=False) for level in splits))
        return values

    def _strings(self, items: Ints) -> Strings:
        sizes = items & 0xFFFFFFFF
        self._admit(int(sizes.sum()))
        return Strings.gathered(self._records.data, items >> 32, sizes, self._default_texts)

    def _spans(self, column: Column, items: Ints) -> Spans:
        if column.default is not None and items.min(initial=0) < 0:  # some lie among the defaults
            return Spans.of(self._strings(items))
        return Spans(self._records.data, items >> 32, items & 0xFFFFFFFF)

    def _converted(self, rows: Rows, conversion: Conversion) -> Decoded:
        column, items, real = rows.column, rows.items, None
        # Padding is not converted, unless a default says what it holds.
        if rows.lengths is not None and column.default is None and not conversion.keeps_zeros:
            steps = np.arange(rows.leading[1]) < rows.lengths[:, None]
            real = np.flatnonzero(np.repeat(steps, column.width))
            items = items[real]
        shapes = seeds = None
        if column.shape_key is not None:
            shapes = _stored_shapes(rows, conversion, _owners(rows, real))
        if conversion.is_random:
            owners = _owners(rows, real)
            seeds = owners if self._records.seeds is None else self._records.seeds[owners]
        values = self._spans(column, items) if column.dtype is STRING else items
        try:
            decoded = conversion.apply(values, shapes, seeds, self._admit)
        except BadValues as bad:
            raise _blamed(column, bad.where, _owners(rows, real), bad.why) from None
        if real is None:
            return decoded
        size, extras = rows.items.size, decoded.extras.items()
        spread = {suffix: self._among_zeros(extra, real, size) for suffix, extra in extras}
        if isinstance(found := decoded.values, Strings):
            return Decoded(Strings(self._among_zeros(found.sizes, real, size), found.data))
        return Decoded(self._among_zeros(found, real, size), spread)

    def _among_zeros(self, values: Array, places: Ints, count: int) -> Array:
        if len(places) == count:
            return values
        self._admit(count * math.prod(values.shape[1:]) * values.itemsize)
        spread = np.zeros((count, *values.shape[1:]), values.dtype)
        spread[places] = values
        return spread

    def _sparse(self, values: Tensor, nested_splits: tuple[Ints, ...]) -> Sparse:
        self._admit(8 * values.size * (len(nested_splits) + 1))
        indices, dense_shape = np.arange(len(self._records))[:, None], [len(self._records)]
        for splits in nested_splits:
            lengths = np.diff(splits)
            within = np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)
            indices = np.column_stack([np.repeat(indices, lengths, axis=0), within])
            dense_shape.append(int(lengths.max(initial=0)))
        return Sparse(indices, values, np.array(dense_shape, np.int64))


def _owners(rows: Rows, real: Ints | None) -> Ints:
    """The record of each item, or of each that is not padding."""
    items = np.arange(rows.items.size) if real is None else real
    return _records_of(items // (rows.column.width * math.prod(rows.leading[1:])), rows.splits)


def _records_of(indexes: Ints, nested_splits: tuple[Ints, ...]) -> Ints:
    for splits in reversed(nested_splits):
        indexes = owners_of(splits, indexes)
    return indexes


def _blamed(column: Column, where: Array, owners: Ints, why: Callable[[int], str]) -> Unparsable:
    wrong = np.flatnonzero(where)
    records, firsts = np.unique(owners[wrong], return_index=True)
    faults = zip(records.tolist(), wrong[firsts].tolist(), strict=True)
    return Unparsable({record: misfit(column, why(at)) for record, at in faults})


def _nested_splits(rows: Rows) -> tuple[Ints, ...]:
    """Each record, or each step of a list, holds lengths that add up to its rows a level down."""
    levels = rows.companions[: len(rows.column.row_lengths)]
    inner = list(zip(levels, (*levels[1:], rows), strict=True))
    if rows.column.is_list:
        for lengths, below in inner:
            _check_steps(lengths, below)
    return (*levels[0].splits, *(_splits_from(lengths, below) for lengths, below in inner))


def _check_steps(lengths: Rows, below: Rows) -> None:
    steps, needed = np.diff(lengths.splits[0]), np.diff(below.splits[0])
    if (wrong := steps != needed).any():
        key = key_text(lengths.column.key)
        raise _blamed(
            below.column,
            wrong,
            np.arange(len(steps)),
            lambda at: f"has {needed[at]} steps, but the lengths under {key} have {steps[at]}",
        )


def _splits_from(lengths: Rows, below: Rows) -> Ints:
    held = np.diff(below.splits[-1])
    # Clipped, so that a sum cannot wrap around to the right answer.
    usable = np.where((lengths.items < 0) | (lengths.items > 1 << 31), 1 << 31, lengths.items)
    splits, bounds = splits_of(usable), lengths.splits[-1]
    if (wrong := np.diff(splits[bounds]) != held).any():
        key = key_text(lengths.column.key)
        raise _blamed(
            below.column,
            wrong,
            _records_of(np.arange(len(held)), below.splits[:-1]),
            lambda at: f"has {held[at]} rows, which the lengths under {key} do not add up to",
        )
    return splits


def _stored_shapes(rows: Rows, conversion: Conversion, owners: Ints) -> Table:
    """A record holds its arrays' shapes end to end. `owners` gives each array's record."""
    stored = rows.companions[-1]
    starts = _record_starts(stored)
    sizes = np.diff(starts)
    if rows.uncut is not None:
        arrays = rows.uncut * rows.column.width
    else:
        arrays = np.bincount(owners, minlength=len(sizes))
    rank = 1
    if conversion.raw and conversion.raw.shape is not None:
        rank = len(conversion.raw.shape)
    elif len(ranks := sizes[arrays > 0] // arrays[arrays > 0]):
        rank = min(max(int(ranks[typical(ranks)]), 1), MOST_DIMENSIONS)
    if (wrong := sizes != rank * arrays).any():
        key = key_text(stored.column.key)
        raise _blamed(
            rows.column,
            wrong,
            np.arange(len(sizes)),
            lambda at: f"needs {rank * arrays[at]} sizes under {key}, which has {sizes[at]}",
        )
    within = np.arange(len(owners)) - np.searchsorted(owners, owners)
    shapes: Table = stored.items[(starts[owners] + rank * within)[:, None] + np.arange(rank)]
    return shapes


def _record_starts(rows: Rows) -> Ints:
    outer, *inner = rows.splits
    return inner[0][outer] if inner else outer
