"""The one parser, for streams and for /v1/parse."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from recordfeed_engine.batch.parsing import column_kernels
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column
from recordfeed_engine.batch.parsing.explain import Explainer
from recordfeed_engine.batch.parsing.finishing import Finisher
from recordfeed_engine.batch.parsing.index import KeyIndex, malformed, read_message
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD, MISSING
from recordfeed_engine.batch.parsing.reader import ColumnReader, Fillers, Rows
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING
from recordfeed_engine.core.tensors.records import Admit, Records, Unparsable
from recordfeed_engine.core.tensors.types import Features, Slab, SlabLayout


class _Suspects(Exception):
    """Records that the kernels did not accept: unusual, malformed, or unlike their specs."""

    def __init__(self, indexes: set[int], absent: set[tuple[bool, bytes]]) -> None:
        self.indexes = indexes
        self.absent = absent  # the keys that no record has, in a form that was accepted


class ExampleParser:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = [each for column in columns for each in (column, *column.companions)]
        self._names = tuple(name for column in columns for name in column.output_names)
        lists = any(column.is_list for column in columns)
        self._index = KeyIndex(((column.is_list, column.key) for column in self._columns), lists)
        self._fillers = Fillers(self._columns)

        # All fixed columns are read by one call into one array, 8-byte items first. Those that
        # need nothing further lie side by side, as a slab for each type.
        groups = [
            [
                column
                for column in columns
                if column.is_fixed and (column.dtype, column.is_converted) == (dtype, converted)
            ]
            for dtype in (STRING, INT64, FLOAT32)
            for converted in (False, True)
        ]
        self._slabs: list[tuple[SlabLayout, int]] = []
        self._fixed_starts: dict[str, int] = {}
        table, defaults, self._fixed_bytes = [], bytearray(), 0
        for group in filter(None, groups):
            if group[0].dtype is not STRING and not group[0].is_converted:
                layout = SlabLayout(group[0].dtype, {column.name: column.shape for column in group})
                self._slabs.append((layout, self._fixed_bytes))
            for column in group:
                default = MISSING if column.default is None else len(defaults)
                defaults += b"" if column.default is None else self._fillers[column].tobytes()
                where = self._index.columns[False, column.key], KIND_TAGS[column.dtype]
                table.append(
                    (*where, column.width, self._fixed_bytes, default, column.no_kind_is_missing)
                )
                self._fixed_starts[column.name] = self._fixed_bytes
                self._fixed_bytes += column.width * (4 if column.dtype is FLOAT32 else 8)
        self._fixed_table = np.array(table, np.int64).reshape(-1, column_kernels.DENSE_FIELDS)
        self._defaults = np.frombuffer(bytes(defaults), np.uint8)
        in_slabs = {name for layout, _ in self._slabs for name in layout.shapes}
        self._loose = [column for column in columns if column.name not in in_slabs]

    def parse(self, records: Records, admit: Admit) -> tuple[Features, int]:
        rewritten: dict[int, bytes] = {}  # each as it was stored
        while True:
            spent = _Spending(admit)
            try:
                return self._read(records, spent), len(records)
            except _Suspects as suspects:
                admit(-spent.total)
                records = self._rewrite(records, suspects, rewritten)
            except Unparsable:
                admit(-spent.total)  # the caller may try again without those records
                raise

    def _rewrite(
        self, records: Records, suspects: _Suspects, rewritten: dict[int, bytes]
    ) -> Records:
        """Put suspects in canonical form. One that is still suspect after that is at fault."""
        faults: dict[int, Error] = {}
        replacements, explainer = {}, Explainer(self._columns, suspects.absent)
        for index in sorted(suspects.indexes):
            if (message := read_message(records[index], self._index.lists)) is None:
                faults[index] = malformed(self._index.lists)
            elif index in rewritten:
                faults[index] = explainer.explain(message, rewritten[index])
            else:
                replacements[index] = message.SerializeToString()
        # Go again while any record's verdict is open, so that the earliest fault is known.
        if not replacements:
            raise Unparsable(faults)
        rewritten.update((index, records[index]) for index in replacements)
        return records.replacing(replacements)

    def _read(self, records: Records, admit: Admit) -> Features:
        count = len(records)
        cells, notes, unusual = self._index.locate(records, admit)
        reader = ColumnReader(records, self._fillers, admit)
        if unusual:
            reader.suspect(notes == BAD)
        admit(count * self._fixed_bytes)
        fixed = np.empty(count * self._fixed_bytes, np.uint8)
        table = self._fixed_table
        if len(table) and column_kernels.read_dense(
            records.data, cells, table, self._defaults, fixed
        ):
            reader.suspect((cells == BAD).any(axis=1))

        pending = []
        for column in self._loose:
            if column.is_fixed:
                rows = reader.fixed(column, fixed[count * self._fixed_starts[column.name] :])
            else:
                rows = self._variable(reader, column, cells)
            if column.companions:
                rows.companions = tuple(self._variable(reader, c, cells) for c in column.companions)
            pending.append(rows)
        if reader.suspects:
            absent = set(compress(self._index.columns, cells.max(axis=0) < 0))
            raise _Suspects(reader.suspects, absent)
        finisher = Finisher(records, self._fillers.texts, admit)
        for rows in pending:
            finisher.add(rows)
        slabs = [
            Slab(
                layout,
                count,
                np.frombuffer(fixed, layout.dtype.numpy, count * layout.width, count * start),
            )
            for layout, start in self._slabs
        ]
        return Features(finisher.outputs, slabs, self._names)

    def _variable(self, reader: ColumnReader, column: Column, cells: Table) -> Rows:
        key = self._index.columns[column.is_list, column.key]
        return reader.variable(column, cells[:, key].copy())


class _Spending:
    """Remembers what one attempt was admitted, so that it can be given back."""

    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self.total = 0

    def __call__(self, size: int) -> None:
        self._admit(size)
        self.total += size
