"""Reads one feature of a batch from its cells, as raw items."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from recordfeed_engine.batch.parsing import column_kernels
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors.dtypes import FLOAT32
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import NO_BYTES, Array, Shape, Strings, raw_bytes

_NO_CELLS = np.empty(0, np.int64)


def _item_type(column: Column) -> type[np.float32 | np.int64]:
    return np.float32 if column.dtype is FLOAT32 else np.int64


class Fillers:
    """Each column's default as raw items, or zeros. A string's item is a span of `texts`."""

    def __init__(self, columns: Iterable[Column]) -> None:
        items: dict[int, Array] = {}  # by the column's identity
        texts = bytearray()
        for column in columns:
            if isinstance(default := column.default, Strings):
                items[id(column)] = ~(default.starts + len(texts)) << 32 | default.sizes
                texts += default.data.tobytes()
            elif default is not None:
                items[id(column)] = default
            elif not column.is_fixed:
                items[id(column)] = np.zeros(column.width, _item_type(column))
        self._bytes = {identity: raw_bytes(own) for identity, own in items.items()}
        self.texts = np.frombuffer(bytes(texts), np.uint8)

    def __getitem__(self, column: Column) -> Bytes:
        return self._bytes[id(column)]


@dataclass(slots=True)
class Rows:
    """A column's items as the kernels left them."""

    column: Column
    items: Array
    leading: Shape  # the dimensions before the column's own shape
    splits: tuple[Ints, ...] = ()  # outermost first, if the rows lie end to end
    lengths: Ints | None = None  # if they are padded
    uncut: Ints | None = None  # those lengths before `length` cut them
    companions: tuple["Rows", ...] = ()

    def owners(self, chosen: Ints | None) -> Ints:
        """Return the record that each chosen item belongs to. None chooses all the items."""
        items = np.arange(self.items.size) if chosen is None else chosen
        return owners_of(items // (self.column.width * math.prod(self.leading[1:])), self.splits)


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
        self.suspects.update((indexes if splits is None else owners_of(indexes, [splits])).tolist())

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
        length = column.padded_length(lengths)
        rows, out = self._allocate(column, (self._count, length))
        rows.lengths, rows.uncut = np.minimum(lengths, length), lengths
        return rows, out

    def _allocate(self, column: Column, leading: Shape) -> tuple[Rows, Bytes]:
        size = math.prod(leading) * len(self._fillers[column])
        self._admit(size)
        out = np.empty(size, np.uint8)
        return Rows(column, out.view(_item_type(column)), leading), out


def owners_of(indexes: Ints, levels: Sequence[Ints]) -> Ints:
    """The outermost row that holds each index, given the splits of each level."""
    for splits in reversed(levels):
        indexes = np.searchsorted(splits, indexes, side="right") - 1
    return indexes
