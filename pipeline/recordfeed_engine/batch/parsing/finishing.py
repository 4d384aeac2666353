"""From a column's raw items to its finished tensors."""

import math
from collections.abc import Sequence

import numpy as np

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.decoding.values import BadValues, Decoded, Spans
from recordfeed_engine.batch.parsing.columns import PART_SUFFIX, Column
from recordfeed_engine.batch.parsing.companions import nested_splits, stored_shapes
from recordfeed_engine.batch.parsing.explain import blamed
from recordfeed_engine.batch.parsing.reader import Rows, owners_of
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors.dtypes import STRING
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.shortened import is_shortened
from recordfeed_engine.core.tensors.types import (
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
        self.damaged: dict[int, Error] = {}  # by record, damage that was decoded anyway

    def add(self, rows: Rows) -> None:
        column = rows.column
        splits = nested_splits(rows) if column.row_lengths else rows.splits
        if column.conversion is None or is_shortened(rows.items):
            values = self._strings(rows.items) if column.dtype is STRING else rows.items
            self.outputs[column.name] = self._feature(rows, values, splits)
            return
        decoded = self._converted(rows, column.conversion)
        for suffix, values in (("", decoded.values), *decoded.extras.items()):
            self.outputs[column.name + suffix] = self._feature(rows, values, splits)

    def assemble(self, column: Column, parts: Sequence[Rows]) -> None:
        """Lay each record's parts end to end, convert them, and make one row of the result."""
        items, part_numbers, splits = self._joined(parts)
        if column.conversion is None:
            values = self._strings(items) if column.dtype is STRING else items
        else:
            stored = self._spans(parts[0].column, items) if column.dtype is STRING else items
            try:
                decoded = column.conversion.apply(stored, None, None, self._admit, part_numbers)
            except BadValues as bad:
                owners = owners_of(np.arange(len(items)), [splits])
                raise blamed(column, bad.where, owners, bad.why) from None
            values = decoded.values
            if decoded.splits is not None:  # each string has become several tokens
                splits = decoded.splits[splits]
                part_numbers = np.repeat(part_numbers, np.diff(decoded.splits))
        self.outputs[column.name] = self._rows(column, values, splits, column.default)
        if column.join:
            self.outputs[column.name + PART_SUFFIX] = self._rows(column, part_numbers, splits, None)

    def _joined(self, parts: Sequence[Rows]) -> tuple[Array, Array, Ints]:
        """Return all the items in their records' order, each one's part, and the row splits."""
        total = sum(len(part.items) for part in parts)
        self._admit(total * (1 + parts[0].items.itemsize))
        counts = np.stack([np.diff(part.splits[0]) for part in parts], axis=1)
        numbers = np.arange(1, len(parts) + 1, dtype=np.uint8)
        part_numbers = np.repeat(np.tile(numbers, len(counts)), counts.ravel())
        items = np.empty(total, parts[0].items.dtype)
        for number, part in enumerate(parts, 1):
            items[part_numbers == number] = part.items
        return items, part_numbers, splits_of(counts.sum(axis=1))

    def _rows(
        self, column: Column, values: Tensor, splits: Ints, padding: Tensor | None
    ) -> Ragged | Padded:
        """Make the column's kind of feature from flat values. Padding is zeros by default."""
        if column.kind == "ragged":
            return Ragged(values, (splits,))
        lengths = np.diff(splits)
        length = column.padded_length(lengths)
        self._admit(16 * len(lengths) * length)
        # Each cell takes one of the values, or else the padding, which is put after them.
        places = splits[:-1, None] + np.arange(length)
        places[places >= splits[1:, None]] = values.size
        return Padded(_with_padding(values, padding)[places], np.minimum(lengths, length))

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
        data, own_bytes = self._records.data, self._records.nbytes
        return Strings.gathered(data, items >> 32, sizes, self._default_texts, own_bytes)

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
        if column.shape_keys:
            shapes = stored_shapes(rows, conversion, rows.owners(real))
        if conversion.is_random:
            owners = rows.owners(real)
            # Records that come in a request have no seeds, so their places stand in.
            seeds = owners if self._records.seeds is None else self._records.seeds[owners]
        values = self._spans(column, items) if column.dtype is STRING else items
        try:
            decoded = conversion.apply(values, shapes, seeds, self._admit)
        except BadValues as bad:
            raise blamed(column, bad.where, rows.owners(real), bad.why) from None
        if damaged := decoded.damaged:
            self.damaged |= blamed(column, damaged.where, rows.owners(real), damaged.why).faults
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

    def _sparse(self, values: Tensor, levels: tuple[Ints, ...]) -> Sparse:
        self._admit(8 * values.size * (len(levels) + 1))
        indices, dense_shape = np.arange(len(self._records))[:, None], [len(self._records)]
        for splits in levels:
            lengths = np.diff(splits)
            within = np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)
            indices = np.column_stack([np.repeat(indices, lengths, axis=0), within])
            dense_shape.append(int(lengths.max(initial=0)))
        return Sparse(indices, values, np.array(dense_shape, np.int64))


def _with_padding(values: Tensor, padding: Tensor | None) -> Tensor:
    """Append one value to flat values."""
    if isinstance(values, Strings):
        last = padding if isinstance(padding, Strings) else Strings.of([b""])
        return Strings(np.append(values.sizes, last.sizes), np.append(values.data, last.data))
    return np.append(values, padding if isinstance(padding, np.ndarray) else values.dtype.type(0))
