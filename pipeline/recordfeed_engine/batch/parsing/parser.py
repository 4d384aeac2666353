"""Parses Examples and SequenceExamples into batches, for streams and for /v1/parse."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing import column_kernels
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column, Renames
from recordfeed_engine.batch.parsing.explain import Explainer
from recordfeed_engine.batch.parsing.finishing import Finisher
from recordfeed_engine.batch.parsing.index import KeyIndex, in_canonical_form
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD, MISSING
from recordfeed_engine.batch.parsing.reader import ColumnReader, Fillers, Rows
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Bytes, Table
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING
from recordfeed_engine.core.tensors.records import Admit, Records, Unparsable
from recordfeed_engine.core.tensors.types import Features, Slab, SlabLayout


class _Reading(NamedTuple):
    """What the kernels made of a batch."""

    cells: Table  # where each record holds each key
    fixed: Bytes  # the values of all the fixed columns
    rows: list[list[Rows]]  # for each column outside the slabs, one for each of its parts
    suspects: set[int]  # records that are unusual, malformed, or unlike their specs


class ExampleParser:
    def __init__(self, columns: Sequence[Column], renames: Sequence[Renames] = ()) -> None:
        """`renames` has an entry for each source of a mix, if they store keys differently."""
        self._columns = [each for column in columns for each in (*column.parts, *column.companions)]
        self._names = tuple(name for column in columns for name in column.output_names)
        self._renames = renames
        self._examples_only = any(column.examples_only for column in columns)
        keys = [(column.is_list, column.key) for column in self._columns]
        self._index = KeyIndex(keys, any(column.is_list for column in columns), renames)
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
        spent = _Refundable(admit)
        try:
            return self._finish(*self._read_or_explain(records, spent), spent), len(records)
        except Unparsable:
            spent.refund()  # the caller may try again without those records
            raise

    def _read_or_explain(self, stored: Records, spent: "_Refundable") -> tuple[Records, _Reading]:
        """Put suspects in canonical form. A record that is still suspect after that is at fault."""
        records, rewritten, faults = stored, set[int](), dict[int, Error]()
        reading = self._read(records, spent)
        while unusual := reading.suspects - rewritten:
            spent.refund()
            rewritten |= unusual
            records, unreadable = in_canonical_form(
                records, unusual, self._index.lists, self._examples_only
            )
            faults |= unreadable
            reading = self._read(records, spent)
        if misfits := reading.suspects - faults.keys():
            absent = set(compress(self._index.columns, reading.cells.max(axis=0) < 0))
            explainer = Explainer(self._columns, absent, self._renames)
            faults |= {index: explainer.explain(stored, index) for index in sorted(misfits)}
        if faults:
            raise Unparsable(faults)
        return records, reading

    def _read(self, records: Records, admit: Admit) -> _Reading:
        count = len(records)
        cells, notes, unusual = self._index.locate(records, admit)
        reader = ColumnReader(records, self._fillers, admit)
        if unusual:
            reader.suspect(notes == BAD)
        admit(count * self._fixed_bytes)
        fixed = np.empty(count * self._fixed_bytes, np.uint8)
        table = self._fixed_table
        read = column_kernels.read_few_dense if records.is_small else column_kernels.read_dense
        if len(table) and read(records.data, cells, table, self._defaults, fixed):
            reader.suspect((cells == BAD).any(axis=1))

        def variable(column: Column) -> Rows:
            key = self._index.columns[column.is_list, column.key]
            return reader.variable(column, cells[:, key].copy())

        rows = []
        for column in self._loose:
            if column.is_fixed:
                parts = [reader.fixed(column, fixed[count * self._fixed_starts[column.name] :])]
            else:
                parts = list(map(variable, column.parts))
            if column.companions:
                parts[0].companions = tuple(map(variable, column.companions))
            rows.append(parts)
        return _Reading(cells, fixed, rows, reader.suspects)

    def _finish(self, records: Records, reading: _Reading, admit: Admit) -> Features:
        count, finisher = len(records), Finisher(records, self._fillers.texts, admit)
        for column, parts in zip(self._loose, reading.rows, strict=True):
            if column.is_assembled:
                finisher.assemble(column, parts)
            else:
                finisher.add(parts[0])
        slabs = []
        for layout, start in self._slabs:
            dtype = layout.dtype.numpy
            values = np.frombuffer(reading.fixed, dtype, count * layout.width, count * start)
            slabs.append(Slab(layout, count, values))
        features = Features(finisher.outputs, slabs, self._names)
        features.damaged = finisher.damaged
        return features


class _Refundable:
    """Remembers the bytes that one attempt was admitted, so that they can be given back."""

    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._total = 0

    def __call__(self, size: int) -> None:
        self._admit(size)
        self._total += size

    def refund(self) -> None:
        self(-self._total)
