"""Joins values into a batch, along a new first axis."""

from collections.abc import Sequence

import numpy as np

from recordfeed_engine.core.errors import DataLoss, TooLarge
from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.core.tensors.dtypes import DType
from recordfeed_engine.core.tensors.types import Array, Ragged, Sparse, Strings, Tensor, splits_of
from recordfeed_engine.formats.snapshots.members import Member, Value


def stack_flat(values: Tensor, shapes: Table, batch: Member) -> Value:
    """Stack tensors of these `shapes`, whose `values` are given flat and end to end."""
    assert batch.shape is not None
    rows, lengths = np.ones(len(shapes), np.int64), []
    for axis in range(batch.ragged_rank):
        lengths.append(np.repeat(shapes[:, axis], rows))
        rows = rows * shapes[:, axis]
    values = values.reshape((int(rows.sum()), *batch.shape[batch.ragged_rank + 1 :]))
    splits = tuple(_splits(each, batch.splits) for each in lengths)
    return Ragged(values, splits) if splits else values


def stack_ragged(rows: Sequence[Tensor | Ragged], splits: DType) -> Ragged:
    """Make each value one row of a ragged tensor, whose ragged rank is one higher."""
    levels = [row.row_splits if isinstance(row, Ragged) else () for row in rows]
    values = [row.values if isinstance(row, Ragged) else row for row in rows]
    kinds = {(len(own), each.shape[1:]) for own, each in zip(levels, values, strict=True)}
    if len(kinds) > 1 or not all(each.shape for each in values):
        raise DataLoss("its rows differ in rank or in their inner sizes")
    outer = [len(own[0]) - 1 if own else v.shape[0] for own, v in zip(levels, values, strict=True)]
    inner = [np.concatenate(list(map(np.diff, level))) for level in zip(*levels, strict=True)]
    return Ragged(
        joined(values), tuple(_splits(each, splits) for each in [np.array(outer), *inner])
    )


def stack_sparse(rows: Sequence[Sparse]) -> Sparse:
    if len({len(row.dense_shape) for row in rows}) > 1:
        raise DataLoss("its rows differ in rank")
    owners = np.repeat(np.arange(len(rows)), [len(row.indices) for row in rows])
    indices = np.column_stack([owners, np.concatenate([row.indices for row in rows])])
    largest = np.max([row.dense_shape for row in rows], axis=0)
    return Sparse(indices, joined([row.values for row in rows]), np.insert(largest, 0, len(rows)))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors along their first axis."""
    if strings := [tensor for tensor in tensors if isinstance(tensor, Strings)]:
        sizes = np.concatenate([each.sizes for each in strings])
        return Strings(sizes, np.concatenate([each.data for each in strings]))
    return np.concatenate([np.asarray(tensor) for tensor in tensors])


def _splits(lengths: Array, dtype: DType) -> Array:
    splits = splits_of(lengths)
    if splits[-1] > np.iinfo(dtype.numpy).max:
        raise TooLarge(f"the batch has too many rows for {dtype.name} row splits")
    return splits.astype(dtype.numpy, copy=False)
