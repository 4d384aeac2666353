"""What some records hold under the keys that a condition names, and their faults so far."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing.columns import KIND_TAGS
from recordfeed_engine.batch.parsing.index import KeyIndex, malformed, read_message
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.batch.selection.strings import PackedSpans
from recordfeed_engine.batch.selection.where_kernels import COUNT, FACTS, FIRST, KIND, read_facts
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import FLOAT32, STRING, DType
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array

Key = tuple[bool, bytes]
"""Whether it is a feature list, and its name."""

_TYPE_NAMES = {tag: dtype.name for dtype, tag in KIND_TAGS.items()}


class Values(NamedTuple):
    """One for each record or, for a constant, one for all. A missing one holds anything."""

    items: Array | PackedSpans
    present: Array


class Facts:
    def __init__(self, index: KeyIndex, records: Records, admit: Admit) -> None:
        self.faults: dict[int, Error] = {}
        self.failed = np.zeros(len(records), bool)
        self._index = index
        if len(unusual := self._read(records, admit)):
            admit(int(records.bounds[-1] - records.bounds[0]))
            self._read(self._rewritten(records, unusual), admit)

    def counts(self, key: Key) -> Ints:
        """Of a feature's values, or a feature list's steps."""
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
            return Values(PackedSpans(self._data, items), present)
        if dtype is FLOAT32:
            with np.errstate(invalid="ignore"):  # a signalling NaN
                return Values(items.astype(np.uint32).view(np.float32).astype(np.float64), present)
        return Values(items, present)

    def fail(self, marked: Array, explain: Callable[[int], Error]) -> None:
        """A record keeps its first fault, where Python would have stopped."""
        if marked.any():
            records = np.flatnonzero(marked & ~self.failed)
            self.faults |= {record: explain(record) for record in records.tolist()}
            self.failed[records] = True

    def _read(self, records: Records, admit: Admit) -> Ints:
        """Returns the records that the kernels would not vouch for."""
        cells, notes, _ = self._index.locate(records, admit)
        admit(FACTS * cells.nbytes)
        self._data = records.data
        self._tables = np.zeros((len(self._index.columns), FACTS, len(records)), np.int64)
        item = np.empty(8, np.uint8)
        for (is_list, _), column in self._index.columns.items():
            read_facts(records.data, cells, column, is_list, self._tables[column], notes, item)
        return np.flatnonzero(notes == BAD)

    def _rewritten(self, records: Records, unusual: Ints) -> Records:
        replacements = {}
        for record in unusual.tolist():
            message = read_message(records[record], self._index.lists)
            replacements[record] = b"" if message is None else message.SerializeToString()
            if message is None:
                self.faults[record] = malformed(self._index.lists)
                self.failed[record] = True
        return records.replacing(replacements)
