"""Takes Arrow's tables and arrays apart into columns. Importing this module imports pyarrow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.writing.columns import Column, Kind, Rows, cannot_hold
from recordfeed_engine.files.writing.pieces import Pieces, read_only

_STRING_TYPES = (
    pa.BinaryArray,
    pa.BinaryViewArray,
    pa.FixedSizeBinaryArray,
    pa.LargeBinaryArray,
    pa.LargeStringArray,
    pa.StringArray,
    pa.StringViewArray,
)
_LIST_TYPES = (
    pa.FixedSizeListArray,
    pa.LargeListArray,
    pa.LargeListViewArray,
    pa.ListArray,
    pa.ListViewArray,
)


def named_columns(table: Any) -> Iterator[tuple[str, Any]]:
    """The table may be any library's that can export Arrow, such as a Polars DataFrame."""
    table = pa.table(table)
    return zip(table.column_names, table.columns, strict=True)


def take_arrow_apart(rows: Rows, array: Any) -> Iterator[Column]:
    if not isinstance(array, pa.Array):
        is_whole = hasattr(array, "__arrow_c_array__")
        array = pa.array(array) if is_whole else pa.chunked_array(array).combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        values = array.dictionary
        values = values.cast(pa.large_binary()) if isinstance(values, _STRING_TYPES) else values
        array = values.take(array.indices)
    if isinstance(array, _STRING_TYPES):
        array = array.cast(pa.large_binary())
    if pa.types.is_null(array.type) and not len(array):
        yield Column.empty(rows)
    elif array.null_count and isinstance(array, pa.StructArray | pa.NullArray) and not rows.in_list:
        # A struct that is null makes its fields null, when it is flattened.
        yield from _from_struct(rows, array) if array.type.num_fields else ()
    else:
        if array.null_count:
            rows = rows.without_nulls(_validity(array))
        yield from _without_nulls(rows, array)


def _from_struct(rows: Rows, array: Any) -> Iterator[Column]:
    for field, values in zip(array.type, array.flatten(), strict=True):
        yield from take_arrow_apart(rows.field(field.name), values)


def _without_nulls(rows: Rows, array: Any) -> Iterator[Column]:
    """`rows` counts only the items that are not null."""
    if isinstance(array, pa.StructArray):
        yield from _from_struct(rows, array)
    elif isinstance(array, _LIST_TYPES) and not isinstance(array, pa.MapArray):
        lengths = pc.list_value_length(array).drop_null().to_numpy()
        yield from take_arrow_apart(rows.flattened(lengths), array.flatten())
    elif isinstance(array, pa.LargeBinaryArray):
        yield Column(rows, Kind.string, _pieces_of(array.drop_null()))
    elif isinstance(array, pa.IntegerArray | pa.FloatingPointArray | pa.BooleanArray):
        yield Column.of_numbers(rows, _numbers_of(array))
    elif array.null_count == len(array):
        yield Column.empty(rows)
    else:
        raise cannot_hold(rows, 0, array.type)


def _validity(array: Any) -> Array:
    """Unpacking the bitmap ourselves is several times as fast as pyarrow's functions."""
    if (bitmap := array.buffers()[0]) is None:
        return np.zeros(len(array), bool)  # it has nulls and no bitmap, as the null type does
    first, skipped = divmod(array.offset, 8)
    bits = np.unpackbits(read_only(bitmap)[first:], count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(bool)


def _numbers_of(array: Any) -> Array:
    """Return the numbers that are not null."""
    slots = pa.Array.from_buffers(
        array.type, len(array), [None, array.buffers()[1]], 0, array.offset
    )
    numbers: Array = slots.to_numpy(zero_copy_only=False)
    return numbers[_validity(array)] if array.null_count else numbers


def _pieces_of(strings: Any) -> Pieces:
    """View an array of the type `large_binary`, which has no nulls."""
    if not len(strings):
        return Pieces.of([])
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return Pieces(read_only(data or b""), bounds.copy())
