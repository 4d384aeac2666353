"""Batches as Arrow data. Importing this module imports pyarrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordfeed._arrays import Array, splits_of, to_numpy
from recordfeed._errors import missing_extra
from recordfeed._parts import Padded, Ragged, Sparse

try:
    import pyarrow as pa
    import pyarrow.compute as pc
except ImportError as absent:
    raise missing_extra("arrow", absent) from absent


def record_batch(batch: Mapping[str, Any]) -> Any:
    return pa.record_batch({name: _column(feature) for name, feature in batch.items()})


def table(batches: Sequence[Mapping[str, Any]], limit: int | None) -> Any:
    if not batches:
        return pa.table({})
    # Arrays of one feature may differ in shape from batch to batch.
    tables = [pa.table(record_batch(batch)) for batch in batches]
    whole = pa.concat_tables(tables, promote_options="permissive").slice(0, limit)
    return pa.table({name: _scalars_if_single(whole[name]) for name in whole.column_names})


def _scalars_if_single(column: Any) -> Any:
    is_list = pa.types.is_list(column.type) or pa.types.is_fixed_size_list(column.type)
    if not is_list or pa.types.is_nested(column.type.value_type):
        return column
    lengths = pc.list_value_length(column).to_numpy()
    if lengths.max(initial=0) > 1:
        return column
    return pc.list_flatten(column).take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))


def _column(feature: Any) -> Any:
    if isinstance(feature, Padded):
        values = to_numpy(feature.values)
        is_real = np.arange(values.shape[1]) < to_numpy(feature.lengths)[:, None]
        feature = Ragged(values[is_real], (splits_of(is_real.sum(1)),))
    elif isinstance(feature, Sparse):
        feature = Ragged(feature.values, _row_splits(feature))
    if not isinstance(feature, Ragged):
        return _dense(to_numpy(feature))
    column = _dense(to_numpy(feature.values))
    for splits in reversed(feature.row_splits):
        column = pa.ListArray.from_arrays(pa.array(to_numpy(splits), pa.int32()), column)
    return column


def _dense(array: Array) -> Any:
    column = pa.array(array.ravel(), pa.binary() if array.dtype == object else None)
    for axis in reversed(range(1, array.ndim)):
        rows, kind = int(np.prod(array.shape[:axis])), pa.list_(column.type, array.shape[axis])
        column = pa.Array.from_buffers(kind, rows, [None], children=[column])
    return column


def _row_splits(sparse: Sparse) -> tuple[Array, ...]:
    """A list ends with its last value, since nothing else tells where."""
    indices = to_numpy(sparse.indices)
    levels, lists, owners = [], int(sparse.dense_shape[0]), indices[:, 0]
    for places in indices.T[1:]:
        lengths = np.zeros(lists, np.int64)
        np.maximum.at(lengths, owners, places + 1)
        levels.append(splits := splits_of(lengths))
        lists, owners = int(splits[-1]), splits[owners] + places
    return tuple(levels)
