"""Builds one feature of a batch from its cells: first the raw items, then the finished tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.native.jit import Bytes, Ints
from pipeline.parsing import column_kernels
from pipeline.parsing.columns import KIND_TAGS, Column
from pipeline.parsing.convert import BadValues, convert
from pipeline.parsing.explain import misfit
from pipeline.parsing.protobuf_kernels import BAD
from pipeline.tensors.dtypes import FLOAT32, STRING
from pipeline.tensors.records import Admit, Records, Unparsable
from pipeline.tensors.types import (
    NO_BYTES,
    Array,
    Feature,
    Padded,
    Ragged,
    Shape,
    Sparse,
    Strings,
    Tensor,
    raw_bytes,
)

_NO_CELLS = np.empty(0, np.int64)


def _item_type(column: Column) -> type[np.float32 | np.int64]:
    return np.float32 if column.dtype is FLOAT32 else np.int64


class Fillers:
    """Each column's default as raw items, or zeros. A string's item is a span of `texts`."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self._items: dict[str, Array] = {}
        texts = bytearray()
        for column in columns:
            if isinstance(default := column.default, Strings):
                self._items[column.name] = ~(default.starts + len(texts)) << 32 | default.sizes
                texts += default.data.tobytes()
            elif default is not None:
                self._items[column.name] = default
            elif not column.is_fixed:
                self._items[column.name] = np.zeros(column.width, _item_type(column))
        self.texts = np.frombuffer(bytes(texts), np.uint8)

    def __getitem__(self, column: Column) -> Bytes:
        return raw_bytes(self._items[column.name])


@dataclass(slots=True)
class Rows:
    """A column's items as the kernels left them."""

    column: Column
    items: Array
    leading: Shape  # the dimensions before the column's own shape
    splits: tuple[Ints, ...] = ()  # outermost first, if the rows lie end to end
    lengths: Ints | None = None  # if they are padded


class ColumnReader:
    def __init__(self, records: Records, fillers: Fillers, admit: Admit) -> None:
        self._data = records.data
        self._count = len(records)
        self._fillers = fillers
        self._admit = admit
        self.suspects: set[int] = set()

    def suspect(self, marked: Array, splits: Ints | None = None) -> None:
        """Note the marked records or, given `splits`, the records that hold the marked steps."""
        indexes = np.flatnonzero(marked)
        self.suspects.update((indexes if splits is None else _owners(splits, indexes)).tolist())

    def fixed(self, column: Column, out: Bytes) -> Rows:
        items = np.frombuffer(out, _item_type(column), self._count * column.width)
        return Rows(column, items, (self._count,))

    def variable(self, column: Column, cells: Ints) -> Rows:
        if not column.is_list:
            return self._values(column, cells)
        splits = np.empty(self._count + 1, np.int64)
        required = column.kind == "dense" and column.default is None
        if column_kernels.split_steps(self._data, cells, required, splits, _NO_CELLS):
            self.suspect(cells == BAD)
        if column.kind in ("ragged", "sparse"):
            self._admit(16 * int(splits[-1]))
            steps = np.empty(splits[-1], np.int64)
            column_kernels.split_steps(self._data, cells, False, splits, steps)
            return self._values(column, steps, splits)
        rows, out = self._padded(column, splits)
        fill_gaps = column.default is not None and column.no_kind_is_missing
        kind, filler = KIND_TAGS[column.dtype], self._fillers[column]
        if column_kernels.read_steps(
            self._data, cells, kind, rows.leading[1], filler, fill_gaps, out
        ):
            self.suspect(cells == BAD)
        return rows

    def finish(self, rows: Rows) -> Feature:
        column, values = rows.column, self._tensor(rows)
        if rows.lengths is not None:
            return Padded(values, rows.lengths)
        if column.kind == "sparse":
            return self._sparse(values, rows.splits)
        if column.kind == "ragged":
            dtype = column.splits_dtype.numpy
            return Ragged(values, tuple(splits.astype(dtype, copy=False) for splits in rows.splits))
        return values

    def _values(self, column: Column, cells: Ints, outer: Ints | None = None) -> Rows:
        kind, splits = KIND_TAGS[column.dtype], np.empty(len(cells) + 1, np.int64)
        bad = column_kernels.count_values(self._data, cells, kind, column.width, splits, NO_BYTES)
        if column.kind == "padded":
            rows, out = self._padded(column, splits)
            length = rows.leading[1]
        else:
            rows, out = self._allocate(column, (int(splits[-1]),))
            rows.splits, length = (splits,) if outer is None else (outer, splits), -1
        filler = self._fillers[column]
        if bad + column_kernels.read_rows(self._data, cells, kind, splits, length, filler, out):
            self.suspect(cells == BAD, outer)
        return rows

    def _padded(self, column: Column, splits: Ints) -> tuple[Rows, Bytes]:
        lengths = splits[1:] - splits[:-1]
        length = int(lengths.max(initial=0)) if column.length is None else column.length
        rows, out = self._allocate(column, (self._count, length))
        rows.lengths = np.minimum(lengths, length)
        return rows, out

    def _allocate(self, column: Column, leading: Shape) -> tuple[Rows, Bytes]:
        size = math.prod(leading) * len(self._fillers[column])
        self._admit(size)
        out = np.empty(size, np.uint8)
        return Rows(column, out.view(_item_type(column)), leading), out

    def _tensor(self, rows: Rows) -> Tensor:
        column, items = rows.column, rows.items
        shape = (*rows.leading, *column.shape)
        # Padding is not decoded, unless a default says what it holds.
        real = None
        if column.decode and rows.lengths is not None and column.default is None:
            steps = np.arange(rows.leading[1]) < rows.lengths[:, None]
            real = np.flatnonzero(np.repeat(steps, column.width))
            items = items[real]
        values: Tensor = items
        if column.dtype is STRING:
            sizes = items & 0xFFFFFFFF
            self._admit(int(sizes.sum()))
            values = Strings.gathered(self._data, items >> 32, sizes, self._fillers.texts)
        if column.is_converted:
            values = self._converted(rows, values, real)
        if real is not None and not isinstance(values, Strings):
            self._admit(rows.items.size * math.prod(values.shape[1:]) * values.itemsize)
            decoded, values = values, np.zeros((rows.items.size, *values.shape[1:]), values.dtype)
            values[real] = decoded
        return values.reshape((*shape, *values.shape[1:]))

    def _converted(self, rows: Rows, values: Tensor, real: Ints | None) -> Tensor:
        try:
            return convert(rows.column, values, self._admit)
        except BadValues as bad:
            wrong = np.flatnonzero(bad.where)
            owners = wrong if real is None else real[wrong]
            owners = owners // (rows.column.width * math.prod(rows.leading[1:]))
            for splits in reversed(rows.splits):
                owners = _owners(splits, owners)
            records, firsts = np.unique(owners, return_index=True)
            raise Unparsable(
                {
                    record: misfit(rows.column, bad.why(at))
                    for record, at in zip(records.tolist(), wrong[firsts].tolist(), strict=True)
                }
            ) from None

    def _sparse(self, values: Tensor, nested_splits: tuple[Ints, ...]) -> Sparse:
        self._admit(8 * values.size * (len(nested_splits) + 1))
        indices, dense_shape = np.arange(self._count)[:, None], [self._count]
        for splits in nested_splits:
            lengths = np.diff(splits)
            within = np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)
            indices = np.column_stack([np.repeat(indices, lengths, axis=0), within])
            dense_shape.append(int(lengths.max(initial=0)))
        return Sparse(indices, values, np.array(dense_shape, np.int64))


def _owners(splits: Ints, indexes: Ints) -> Ints:
    return np.searchsorted(splits, indexes, side="right") - 1
