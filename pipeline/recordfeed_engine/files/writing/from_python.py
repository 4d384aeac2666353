"""Takes lists, arrays, maps and tables apart into columns.

Each step handles all the items at once, so a column of numbers runs no Python for each row.
"""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.writing.columns import (
    Column,
    Kind,
    Locate,
    Rows,
    cannot_hold,
    past_int64,
)
from recordfeed_engine.files.writing.pieces import Pieces

_STRINGS = str | bytes | bytearray | memoryview
_WHOLE_NUMBERS = numbers.Integral | np.bool_


@dataclass(frozen=True)
class RaggedColumn:
    """Rows of differing length, laid end to end. `row_splits` is outermost first."""

    values: Array
    row_splits: Sequence[Array]

    def __len__(self) -> int:
        return len(self.row_splits[0]) - 1


def columns_of(table: Any, locate: Locate) -> tuple[list[Column], int]:
    """Return a table's columns, and the number of its rows."""
    named = list(_named_columns(table))
    counts = {len(values) for _, values in named}
    if len(counts) > 1:
        (first, most), *others = named
        name, fewer = next(each for each in others if len(each[1]) != len(most))
        lengths = f"{quoted(first)} has {len(most):,} rows and {quoted(name)} has {len(fewer):,}"
        raise InvalidArgument(f"the columns differ in length: {lengths}", feature=name)
    count = max(counts, default=0)
    columns = [
        column
        for name, values in named
        for column in take_apart(Rows.top(name, count, locate), values)
    ]
    return columns, count


def _named_columns(table: Any, outer: str = "") -> Iterator[tuple[Any, Any]]:
    if _is_pandas(table, "DataFrame"):
        table = table.reset_index() if any(table.index.names) else table
        yield from table.items()
    elif isinstance(table, Mapping):
        for name, values in table.items():
            name = f"{outer}{name}" if outer else name
            if isinstance(values, Mapping):
                yield from _named_columns(values, f"{name}/")
            elif isinstance(values, RaggedColumn) or is_column(values):
                yield name, values
            else:
                message = f"the column {quoted(name)} is no list of rows; `write` takes one record"
                raise InvalidArgument(message, feature=name)
    elif hasattr(table, "__arrow_c_stream__"):
        from recordfeed_engine.files.writing.from_arrow import named_columns

        yield from named_columns(table)
    else:
        what = type(table).__name__
        raise InvalidArgument(f"a batch is a dict of columns, a table or a DataFrame, not {what}")


def is_column(values: Any) -> bool:
    if hasattr(values, "__array__"):
        return bool(getattr(values, "ndim", 1))
    return isinstance(values, Sequence) and not isinstance(values, _STRINGS)


def _is_pandas(value: object, name: str) -> bool:
    # pyarrow imports pandas when it needs it, so another thread may be halfway through that.
    return isinstance(value, getattr(sys.modules.get("pandas"), name, ()))


def take_apart(rows: Rows, items: Any) -> Iterator[Column]:
    """Yield the feature's column or, if its items are maps, a column for each of their keys."""
    if isinstance(items, Sequence):
        yield from _from_list(rows, items)
    elif isinstance(items, RaggedColumn):
        start, stop = 0, len(items)
        for splits in items.row_splits:
            rows = rows.flattened(np.diff(splits[start : stop + 1]))
            start, stop = splits[start], splits[stop]
        yield from take_apart(rows, items.values[start:stop])
    elif _is_pandas(items, "Series") and not hasattr(items.dtype, "pyarrow_dtype"):
        if (is_missing := items.isna().to_numpy()).any():  # in pandas, NaN means missing too
            rows, items = rows.without_nulls(~is_missing), items[~is_missing]
        yield from _from_array(rows, items.to_numpy())
    elif hasattr(items, "__arrow_c_array__") or hasattr(items, "__arrow_c_stream__"):
        from recordfeed_engine.files.writing.from_arrow import take_arrow_apart

        yield from take_arrow_apart(rows, items)
    else:
        yield from _from_array(rows, _as_array(items))


def _as_array(value: Any) -> Array:
    """A tensor of PyTorch's may be on a GPU, or be part of a graph."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    array: Array = np.asanyarray(value)
    return array


def _from_array(rows: Rows, array: Array) -> Iterator[Column]:
    if array.ndim > 1:
        rows = rows.flattened(np.full(len(array), np.prod(array.shape[1:])))
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        rows, array = rows.without_nulls(~array.mask.ravel()), array.compressed()
    array = np.asarray(array).ravel()
    if array.dtype.name.startswith(("bfloat", "float8")):
        array = array.astype(np.float32)
    if array.dtype.kind in "biuf":
        yield Column.of_numbers(rows, array)
    elif array.dtype.kind in "OSUT" or not array.size:
        yield from _from_list(rows, array.tolist())
    else:
        raise cannot_hold(rows, 0, array.dtype)


def _from_list(rows: Rows, items: Sequence[Any]) -> Iterator[Column]:
    types = set(map(type, items))
    if type(None) in types:
        types.remove(type(None))
        is_valid = np.fromiter(map(is_not, items, repeat(None)), bool, len(items))
        rows, items = rows.without_nulls(is_valid), list(compress(items, is_valid.tolist()))
    sorts = set(map(_sort_of, types))
    if not sorts:
        yield Column.empty(rows)
    elif sorts == {"a number"}:
        yield _from_numbers(rows, items, types)
    elif sorts == {"text"}:
        yield Column(rows, Kind.string, Pieces.of(_encoded(rows, items)))
    elif sorts == {"a map"}:
        for name in dict.fromkeys(chain.from_iterable(items)):
            yield from _from_list(rows.field(name), [item.get(name) for item in items])
    elif sorts == {"a list"}:
        yield from _from_lists(rows, items, types)
    else:
        found = [_sort_of(type(item)) for item in items]
        if None in found:
            raise cannot_hold(rows, index := found.index(None), type(items[index]).__name__)
        index = next(index for index, sort in enumerate(found) if sort != found[0])
        raise rows.error(index, f"has {found[index]} where it had {found[0]} before")


def _sort_of(kind: type) -> str | None:
    if issubclass(kind, _STRINGS):
        return "text"
    if issubclass(kind, np.timedelta64):  # numpy counts it among the integers
        return None
    if issubclass(kind, _WHOLE_NUMBERS | float | np.floating):
        return "a number"
    if issubclass(kind, np.generic):
        return "a number" if kind.__name__.startswith(("bfloat", "float8")) else None
    if issubclass(kind, Mapping):
        return "a map"
    return "a list" if issubclass(kind, Sequence) or hasattr(kind, "__array__") else None


def _from_numbers(rows: Rows, items: Sequence[Any], types: set[type]) -> Column:
    are_whole = all(issubclass(kind, _WHOLE_NUMBERS) for kind in types)
    try:
        values: Array = np.fromiter(items, np.int64 if are_whole else np.float64, len(items))
        # Among floats, an integer past int64 converts without a complaint.
        is_suspect = not are_whole and int in types and bool((abs(values) >= 2.0**63).any())
    except OverflowError:
        is_suspect = True
    if is_suspect:
        for index, item in enumerate(items):
            if isinstance(item, numbers.Integral) and not -(1 << 63) <= int(item) < 1 << 63:
                raise past_int64(rows, index, int(item))
    return Column.of_numbers(rows, values)


def _from_lists(rows: Rows, items: Sequence[Any], types: set[type]) -> Iterator[Column]:
    if not all(issubclass(kind, Sequence) for kind in types):
        if types != {np.ndarray}:
            items = [item if isinstance(item, Sequence) else _as_array(item) for item in items]
            types = set(map(type, items))
        if types == {np.ndarray} and len(set(map(attrgetter("dtype"), items))) == 1:
            sizes = np.fromiter(map(attrgetter("size"), items), np.int64, len(items))
            yield from _from_array(rows.flattened(sizes), np.concatenate(items, axis=None))
            return
        items = [item if isinstance(item, Sequence) else list(item.ravel()) for item in items]
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    yield from _from_list(rows.flattened(lengths), list(chain.from_iterable(items)))


def _encoded(rows: Rows, strings: Sequence[Any]) -> list[bytes]:
    encoded: list[bytes] = []
    try:
        for string in strings:
            encoded.append(string.encode() if isinstance(string, str) else bytes(string))
    except UnicodeEncodeError:
        reason = "holds a lone surrogate, which UTF-8 cannot encode"
        raise rows.error(len(encoded), reason) from None
    return encoded
