"""Reads one feature of some batches from its cells, as raw items."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import mul
from typing import NamedTuple, cast

import numpy as np

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.parsing import column_kernels
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT32, INT64
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.shortened import shortened_type
from recordfeed_engine.core.tensors.types import NO_BYTES, Array, Shape, Strings, raw_bytes

_NO_INTS = np.empty(0, np.int64)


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


class Shortening:
    """Remembers, for each list of integers, the fewest bytes that its values have needed so far."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self._types: dict[int, list[np.dtype[np.void]]] = {}  # by the column's identity
        for column in filter(self._is_plain_list, columns):
            wide = column.output_dtype.numpy
            padding = cast(Array, np.zeros(1) if column.default is None else column.default)
            self._types[id(column)] = [
                shortened_type(wide, size)
                for size in (2, 4)
                if size < wide.itemsize and ((padding >= 0) & (padding < 256**size)).all()
            ]

    def types_to_try(self, column: Column) -> Iterator[np.dtype[np.void]]:
        """Asking for the next type says that the last one failed, so it is not tried again.

        A type fails if it is too narrow, and every type does if a list is not one packed run.
        """
        types = self._types.get(id(column), [])
        for place, dtype in enumerate(types, 1):
            yield dtype
            self._types[id(column)] = types[place:]

    @staticmethod
    def _is_plain_list(column: Column) -> bool:
        is_plain = column.conversion in (None, Conversion(cast=INT32)) and not column.is_assembled
        return is_plain and column.dtype is INT64 and column.kind in ("ragged", "padded")


class ColumnReader:
    """Reads a column of several batches at once, and returns its rows for each of them."""

    def __init__(
        self,
        records: Records,
        batches: Sequence[int],
        fillers: Fillers,
        shortening: Shortening,
        admit: Admit,
    ) -> None:
        self._data = records.data
        self._batches = list(pairwise(batches))  # each one's first record, and the next one's
        self._fillers = fillers
        self._shortening = shortening
        self._admit = admit
        self.suspects: set[int] = set()

    def suspect(self, marked: Array, levels: Sequence[Ints] = ()) -> None:
        """Note the marked records or, given their splits, those that hold the marked steps."""
        self.suspects.update(owners_of(np.flatnonzero(marked), levels).tolist())

    def fixed(self, column: Column, out: Bytes, before: int, record_bytes: int) -> list[Rows]:
        """`out` has all the fixed columns. `before` is a record's bytes in earlier ones."""
        each = []
        for start, stop in self._batches:
            count = stop - start
            at = start * record_bytes + count * before
            items = np.frombuffer(out, _item_type(column), count * column.width, at)
            each.append(Rows(column, items, (count,)))
        return each

    def variable(self, column: Column, cells: Ints) -> list[Rows]:
        if not column.is_list:
            return self._values(column, cells)
        splits = np.empty(len(cells) + 1, np.int64)
        required = column.kind == "dense" and column.default is None
        if column_kernels.split_steps(self._data, cells, required, splits, _NO_INTS):
            self.suspect(cells == BAD)
        if column.kind in ("ragged", "sparse"):
            self._admit(16 * int(splits[-1]))
            steps = np.empty(splits[-1], np.int64)
            column_kernels.split_steps(self._data, cells, False, splits, steps)
            return self._values(column, steps, (splits,))
        padding = self._padding(column, splits)
        fill_gaps = column.default is not None and column.no_kind_is_missing
        kind, filler = KIND_TAGS[column.dtype], self._fillers[column]
        self._admit(size := padding.rows * len(filler))
        out = np.empty(size, np.uint8)
        if column_kernels.read_steps(
            self._data, cells, kind, padding.rooms, filler, fill_gaps, out
        ):
            self.suspect(cells == BAD)
        return self._padded_rows(column, out.view(_item_type(column)), padding)

    def _values(self, column: Column, cells: Ints, outer: tuple[Ints, ...] = ()) -> list[Rows]:
        kind, splits = KIND_TAGS[column.dtype], np.empty(len(cells) + 1, np.int64)
        if column_kernels.count_values(self._data, cells, kind, column.width, splits, NO_BYTES):
            self.suspect(cells == BAD, outer)
        if column.kind == "padded":
            padding = self._padding(column, splits)
            items = self._items(column, cells, splits, padding.rooms, padding.rows, outer)
            return self._padded_rows(column, items, padding)
        items = self._items(column, cells, splits, _NO_INTS, splits.item(-1), outer)
        return self._ragged_rows(column, items, (*outer, splits))

    def _items(
        self,
        column: Column,
        cells: Ints,
        splits: Ints,
        rooms: Ints,
        rows: int,
        outer: Sequence[Ints],
    ) -> Array:
        kind, filler = KIND_TAGS[column.dtype], self._fillers[column]
        # Shortened values count in full, so that the limits are the same for every client.
        self._admit(rows * len(filler))
        own_type = np.dtype(_item_type(column))
        for dtype in chain(self._shortening.types_to_try(column), [own_type]):
            # A small number's first bytes are the same number in a shorter type.
            padding = filler.reshape(-1, own_type.itemsize)[:, : dtype.itemsize].flatten()
            out = np.empty(rows * len(padding), np.uint8)
            bad = column_kernels.read_rows(
                self._data, cells, kind, dtype.itemsize, splits, rooms, padding, out
            )
            if bad != column_kernels.TOO_SHORT:
                break
        if bad:
            self.suspect(cells == BAD, outer)
        return out.view(dtype)

    def _ragged_rows(self, column: Column, items: Array, levels: Sequence[Ints]) -> list[Rows]:
        each = []
        for start, stop in self._batches:
            own_levels = []
            for splits in levels:
                own = splits[start : stop + 1]
                start, stop = own.item(0), own.item(-1)
                own_levels.append(own - start if start else own)
            own_items = items[start * column.width : stop * column.width]
            each.append(Rows(column, own_items, (stop - start,), tuple(own_levels)))
        return each

    def _padding(self, column: Column, splits: Ints) -> "_Padding":
        uncut = splits[1:] - splits[:-1]
        lengths = [column.padded_length(uncut[start:stop]) for start, stop in self._batches]
        counts = [stop - start for start, stop in self._batches]
        rows = sum(map(mul, lengths, counts))
        return _Padding(uncut, lengths, np.array(lengths).repeat(counts), rows)

    def _padded_rows(self, column: Column, items: Array, padding: "_Padding") -> list[Rows]:
        cut = padding.uncut if column.length is None else np.minimum(padding.uncut, column.length)
        each, at = [], 0
        for (start, stop), length in zip(self._batches, padding.lengths, strict=True):
            own_items = items[at : (at := at + (stop - start) * length * column.width)]
            lengths, uncut = cut[start:stop], padding.uncut[start:stop]
            each.append(Rows(column, own_items, (stop - start, length), (), lengths, uncut))
        return each


class _Padding(NamedTuple):
    uncut: Ints  # how many rows each record has
    lengths: list[int]  # what each batch is padded or cut to
    rooms: Ints  # the same, for each record
    rows: int  # of all the batches together


def owners_of(indexes: Ints, levels: Sequence[Ints]) -> Ints:
    """The outermost row that holds each index, given the splits of each level."""
    for splits in reversed(levels):
        indexes = np.searchsorted(splits, indexes, side="right") - 1
    return indexes
