"""Ragged and sparse values, which are stored as variant tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from recordfeed_engine.core.errors import DataLoss, InvalidArgument
from recordfeed_engine.core.tensors.dtypes import INT32, INT64, DType
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.tensor_proto import tensor_fields, tensor_from_proto
from recordfeed_engine.core.tensors.types import (
    Array,
    Ragged,
    Shape,
    Sparse,
    Strings,
    Tensor,
    dtype_of,
)
from recordfeed_engine.formats.snapshots.members import (
    VARIANT,
    Keys,
    Value,
    dtype_numbered,
    unsupported,
)
from recordfeed_engine.formats.snapshots.messages import Variant, parsed
from recordfeed_engine.formats.snapshots.stacking import stack_ragged, stack_sparse

Row = TypeVar("Row")
_RAGGED, _TENSOR = "RaggedTensorVariant", "tensorflow::Tensor"


def variant_fields(value: Ragged | Sparse) -> dict[str, Any]:
    """Return the fields of the variant TensorProto that stores this value."""
    if isinstance(value, Ragged):
        items = Strings.of([_item(_RAGGED, *value.row_splits, value.values)], ())
    else:
        parts = value.indices, value.values, value.dense_shape
        items = Strings.of([_item(_TENSOR, part) for part in parts])
    return tensor_fields(items) | {"dtype": VARIANT}


def _item(type_name: str, *tensors: Tensor) -> bytes:
    item = Variant(type_name=type_name, tensors=list(map(tensor_fields, tensors)))
    return bytes(item.SerializeToString())


def value_from_variants(
    items: Sequence[bytes], shape: Shape, keys: Keys, splits: DType | None, admit: Admit
) -> Value:
    """Decode a ragged or sparse value from the serialized items of a variant tensor.

    `shape` is that tensor's. It has an axis for each time that the dataset was batched.
    """
    variants = [parsed(Variant, item, "a variant") for item in items]
    names = {variant.type_name for variant in variants}
    if strange := names - {_RAGGED, _TENSOR}:
        raise unsupported(keys, min(strange))
    for variant in variants:
        for proto in variant.tensors:
            dtype_numbered(keys, proto.dtype)
    try:
        parts = [[tensor_from_proto(each, admit) for each in v.tensors] for v in variants]
    except InvalidArgument as error:
        raise DataLoss(error.message) from None
    if names == {_RAGGED} and all(parts):
        _check_one_dtype([tensors[-1] for tensors in parts])
        splits = splits or (dtype_of(parts[0][0]) if len(parts[0]) > 1 else INT64)
        rows = [_ragged(tensors, splits) for tensors in parts]
        return _nested(rows, shape, lambda group: stack_ragged(group, splits))
    if names == {_TENSOR} and shape[-1:] == (3,) and all(len(tensors) == 1 for tensors in parts):
        flat = [tensor for (tensor,) in parts]
        _check_one_dtype(flat[1::3])
        triples = zip(flat[::3], flat[1::3], flat[2::3], strict=True)
        return _nested([_sparse(*triple) for triple in triples], shape[:-1], stack_sparse)
    raise DataLoss("it is neither a ragged nor a sparse tensor")


def _nested(rows: list[Row], shape: Shape, stack: Callable[[list[Row]], Row]) -> Row:
    for size in reversed(shape):
        rows = [stack(rows[start : start + size]) for start in range(0, len(rows), size)]
    return rows[0]


def _check_one_dtype(tensors: Sequence[Tensor]) -> None:
    if len(set(map(dtype_of, tensors))) > 1:
        raise DataLoss("its rows differ in dtype")


def _integers(tensor: Tensor, rank: int) -> Array:
    if isinstance(tensor, Strings) or dtype_of(tensor) not in (INT32, INT64) or tensor.ndim != rank:
        raise DataLoss("its row splits or indices have the wrong dtype or rank")
    return tensor


def _ragged(tensors: Sequence[Tensor], dtype: DType) -> Tensor | Ragged:
    values, levels = tensors[-1], [_integers(tensor, 1) for tensor in tensors[:-1]]
    rows = values.shape[0] if values.shape else -1
    for splits in reversed(levels):
        if not len(splits) or splits[0] or splits[-1] != rows or (splits[1:] < splits[:-1]).any():
            raise DataLoss("its row splits do not fit its values")
        rows = len(splits) - 1
    if not levels:
        return values
    return Ragged(values, tuple(splits.astype(dtype.numpy, copy=False) for splits in levels))


def _sparse(indices: Tensor, values: Tensor, dense_shape: Tensor) -> Sparse:
    indices, dense_shape = _integers(indices, 2), _integers(dense_shape, 1)
    if indices.shape != (*values.shape, len(dense_shape)):
        raise DataLoss("its indices do not fit its values")
    if (dense_shape < 0).any() or ((indices < 0) | (indices >= dense_shape)).any():
        raise DataLoss("its indices lie outside its dense_shape")
    return Sparse(indices.astype(np.int64), values, dense_shape.astype(np.int64))
