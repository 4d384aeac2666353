"""Parses Examples and SequenceExamples into batches, for streams and for /v1/parse."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing import column_kernels
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column, Renames
from recordfeed_engine.batch.parsing.explain import Explainer
from recordfeed_engine.batch.parsing.finishing import Finisher
from recordfeed_engine.batch.parsing.index import KeyIndex, in_canonical_form
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD, MISSING
from recordfeed_engine.batch.parsing.reader import ColumnReader, Fillers, Rows, Shortening
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING
from recordfeed_engine.core.tensors.records import Admit, Parser, Records, Unparsable
from recordfeed_engine.core.tensors.types import Features, Slab, SlabLayout


class _Reading(NamedTuple):
    """What the kernels made of some batches."""

    fixed: Bytes  # the values of all the fixed columns
    # For each column outside the slabs, and for each of its parts, the rows of each batch.
    rows: list[list[list[Rows]]]
    suspects: set[int]  # records that are unusual, malformed, or unlike their specs


_NO_SHORTENING = Shortening([])


class ExampleParser(Parser):
    def __init__(self, columns: Sequence[Column], renames: Sequence[Renames] = ()) -> None:
        """`renames` has an entry for each source of a mix, if they store keys differently."""
        self._columns = [each for column in columns for each in (*column.parts, *column.companions)]
        self._names = tuple(name for column in columns for name in column.output_names)
        self._renames = renames
        self._examples_only = any(column.examples_only for column in columns)
        keys = [(column.is_list, column.key) for column in self._columns]
        self._index = KeyIndex(keys, any(column.is_list for column in columns), renames)
        self._fillers = Fillers(self._columns)
        self._shortening = Shortening(columns)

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
        # Each of the other columns gets cells of its own, since its kernels mark the misfits there.
        variable = [column for column in self._columns if not column.is_fixed]
        self._variable_places = {id(column): place for place, column in enumerate(variable)}
        self._variable_keys = np.array(
            [self._index.columns[column.is_list, column.key] for column in variable], np.int64
        )

    def parse(self, records: Records, admit: Admit) -> tuple[Features, int]:
        return self.parse_batches(records, [0, len(records)], admit)[0]

    def parse_batches(
        self, records: Records, batch_splits: Sequence[int], admit: Admit, may_shorten: bool = False
    ) -> list[tuple[Features, int]]:
        """The parsing kernels run once for all the batches, since a call gives up the GIL."""
        spent = _Refundable(admit)
        shortening = self._shortening if may_shorten else _NO_SHORTENING
        read = partial(self._read, batch_splits=batch_splits, shortening=shortening, admit=spent)
        try:
            records, reading = self._read_and_check(records, read, spent)
            return [
                (
                    self._finish(records.between(start, stop), reading, batch, start, spent),
                    stop - start,
                )
                for batch, (start, stop) in enumerate(pairwise(batch_splits))
            ]
        except Unparsable:
            spent.refund()  # the caller may try again without those records
            raise

    def _read_and_check(
        self, stored: Records, read: Callable[[Records], _Reading], spent: "_Refundable"
    ) -> tuple[Records, _Reading]:
        """Put suspects in canonical form. A record that is still suspect after that is at fault."""
        records, rewritten, faults = stored, set[int](), dict[int, Error]()
        reading = read(records)
        while unusual := reading.suspects - rewritten:
            spent.refund()
            rewritten |= unusual
            records, unreadable = in_canonical_form(
                records, unusual, self._index.lists, self._examples_only
            )
            faults |= unreadable
            reading = read(records)
        if misfits := reading.suspects - faults.keys():
            cells, _, _ = self._index.locate(records, spent)
            absent = set(compress(self._index.columns, cells.max(axis=0) < 0))
            explainer = Explainer(self._columns, absent, self._renames)
            faults |= {index: explainer.explain(stored, index) for index in sorted(misfits)}
        if faults:
            raise Unparsable(faults)
        return records, reading

    def _read(
        self, records: Records, batch_splits: Sequence[int], shortening: Shortening, admit: Admit
    ) -> _Reading:
        count, width = len(records), self._index.width
        admit(count * (self._fixed_bytes + 8 * len(self._variable_keys)))
        fixed = np.empty(count * self._fixed_bytes, np.uint8)
        cells = np.empty((len(self._variable_keys), count), np.int64)
        notes = np.empty(count, np.int64)
        reader = ColumnReader(records, batch_splits, self._fillers, shortening, admit)
        if column_kernels.index_and_read_dense(
            *self._index.arguments(records),
            np.array(batch_splits),
            self._fixed_table,
            self._defaults,
            self._variable_keys,
            np.empty((column_kernels.TILE, width), np.int64),
            fixed,
            cells,
            notes,
        ):
            reader.suspect(notes == BAD)

        def variable(column: Column) -> list[Rows]:
            return reader.variable(column, cells[self._variable_places[id(column)]])

        rows = []
        for column in self._loose:
            if column.is_fixed:
                before = self._fixed_starts[column.name]
                parts = [reader.fixed(column, fixed, before, self._fixed_bytes)]
            else:
                parts = list(map(variable, column.parts))
            if column.companions:
                for own, *companions in zip(
                    parts[0], *map(variable, column.companions), strict=True
                ):
                    own.companions = tuple(companions)
            rows.append(parts)
        return _Reading(fixed, rows, reader.suspects)

    def _finish(
        self, records: Records, reading: _Reading, batch: int, start: int, admit: Admit
    ) -> Features:
        """`records` are this batch's, and `start` is how many the batches before it have."""
        count, finisher = len(records), Finisher(records, self._fillers.texts, admit)
        for column, parts in zip(self._loose, reading.rows, strict=True):
            if column.is_assembled:
                finisher.assemble(column, [part[batch] for part in parts])
            else:
                finisher.add(parts[0][batch])
        slabs = []
        for layout, before in self._slabs:
            at = start * self._fixed_bytes + count * before
            values = np.frombuffer(reading.fixed, layout.dtype.numpy, count * layout.width, at)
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
