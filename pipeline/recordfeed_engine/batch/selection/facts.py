"""What some records hold under the keys that a condition names, and their faults so far."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing.columns import KIND_TAGS
from recordfeed_engine.batch.parsing.index import KeyIndex, in_canonical_form
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.batch.selection.strings import PackedSpans
from recordfeed_engine.batch.selection.where_kernels import (
    COUNT,
    FACTS,
    FIRST,
    KIND,
    read_all_values,
    read_facts,
)
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import FLOAT32, STRING, DType
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array, splits_of

Key = tuple[bool, bytes]
"""Whether it is a feature list, and its name."""

_WORKING_BYTES_PER_VALUE = 32  # the value, and the arrays that searching among the values takes
_TYPE_NAMES = {tag: dtype.name for dtype, tag in KIND_TAGS.items()}


class Values(NamedTuple):
    """One value for each record, or a single one for a constant. A missing value is arbitrary."""

    items: Array | PackedSpans
    present: Array


class Lists(NamedTuple):
    """All the records' values under one key, end to end, followed by one spare value."""

    items: Array | PackedSpans
    splits: Ints  # record i has the items from splits[i] to splits[i + 1]


class Facts:
    """Reads the indexed keys of some records, and collects the first fault of each record."""

    def __init__(self, index: KeyIndex, records: Records, admit: Admit) -> None:
        self.faults: dict[int, Error] = {}
        self.failed = np.zeros(len(records), bool)
        self._index = index
        self._admit = admit
        self._lists: dict[Key, tuple[Lists, Array]] = {}  # each with the records of another type
        if len(unusual := self._read(records, admit)):
            self._read(self._rewritten(records, unusual), admit)

    def counts(self, key: Key) -> Ints:
        """Return each record's number of values or, for a feature list, of steps."""
        counts: Ints = self._tables[self._index.columns[key], COUNT]
        return counts

    def values(self, key: Key, dtype: DType, reached: Array) -> Values:
        """A feature's one value. A record that is `reached` and has something else is at fault."""
        table = self._tables[self._index.columns[key]]
        counts, kinds = table[COUNT], table[KIND]
        present = (counts == 1) & (kinds == KIND_TAGS[dtype])

        def explain(record: int) -> Error:
            name = key[1].decode(errors="backslashreplace")
            if kinds[record] == KIND_TAGS[dtype]:
                problem = f"has {counts[record]:,} values, not one; test its len() first"
            else:
                problem = f"holds {_TYPE_NAMES[kinds[record]]}, not {dtype.name}"
            message = f"where: feature {quoted(name)} {problem}"
            return InvalidArgument(message, option="where", feature=name)

        self.fail(reached & (counts > 0) & ~present, explain)
        items = table[FIRST] * present
        if dtype is STRING:
            return Values(PackedSpans(self._records.data, items), present)
        if dtype is FLOAT32:
            with np.errstate(invalid="ignore"):  # a signalling NaN
                return Values(items.astype(np.uint32).view(np.float32).astype(np.float64), present)
        return Values(items, present)

    def lists(self, key: Key, dtype: DType, reached: Array) -> Lists:
        """All of a feature's values. A record that is `reached` with another type is at fault."""
        if key not in self._lists:
            self._lists[key] = self._read_lists(key, dtype)
        lists, is_other_type = self._lists[key]
        name = key[1].decode(errors="backslashreplace")
        message = f"where: feature {quoted(name)} holds values that are not {dtype.name}"
        self.fail(
            reached & is_other_type & (self.counts(key) > 0),
            lambda _: InvalidArgument(message, option="where", feature=name),
        )
        return lists

    def fail(self, marked: Array, explain: Callable[[int], Error]) -> None:
        """A record keeps its first fault, where Python would have stopped."""
        if marked.any():
            records = np.flatnonzero(marked & ~self.failed)
            self.faults |= {record: explain(record) for record in records.tolist()}
            self.failed[records] = True

    def _read(self, records: Records, admit: Admit) -> Ints:
        """Fill the tables, and return the records that are not in the form the kernels read."""
        cells, notes, _ = self._index.locate(records, admit)
        admit(8 * FACTS * len(records) * len(self._index.columns))
        self._records, self._cells = records, cells
        self._tables = np.zeros((len(self._index.columns), FACTS, len(records)), np.int64)
        item = np.empty(8, np.uint8)
        for (is_list, _), column in self._index.columns.items():
            read_facts(records.data, cells, column, is_list, self._tables[column], notes, item)
        return np.flatnonzero(notes == BAD)

    def _read_lists(self, key: Key, dtype: DType) -> tuple[Lists, Array]:
        """Return the values, and which records hold another type."""

        def read(counts: Ints, out: Array) -> Ints:
            column, kind = self._index.columns[key], KIND_TAGS[dtype]
            data = self._records.data
            read_all_values(data, self._cells, column, key[0], kind, counts, out.view(np.uint8))
            return counts

        counts = read(np.zeros(len(self.failed), np.int64), np.empty(0))
        if key[0] and len(unusual := np.flatnonzero(counts == BAD)):
            # Nothing has looked inside a feature list's steps yet, so these may only be unusual.
            self._read(self._rewritten(self._records, unusual), self._admit)
            counts = read(np.zeros_like(counts), np.empty(0))
        splits = splits_of(counts.clip(min=0))
        self._admit(_WORKING_BYTES_PER_VALUE * int(splits[-1]))
        values = np.zeros(splits[-1] + 1, np.float32 if dtype is FLOAT32 else np.int64)
        read(counts, values)
        items: Array | PackedSpans = values
        if dtype is STRING:
            items = PackedSpans(self._records.data, values.view(np.int64))
        elif dtype is FLOAT32:
            with np.errstate(invalid="ignore"):  # a signalling NaN
                items = values.astype(np.float64)
        return Lists(items, splits), counts == BAD

    def _rewritten(self, records: Records, unusual: Ints) -> Records:
        """Have protobuf write these records again in canonical form; unreadable ones are faults."""
        self._admit(records.nbytes)
        records, faults = in_canonical_form(records, unusual.tolist(), self._index.lists)
        self.faults = faults | self.faults
        self.failed[list(faults)] = True
        return records
