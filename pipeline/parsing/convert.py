"""`decode` and `cast`, applied to all of a batch's values at once."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
from google.protobuf.message import DecodeError

from pipeline.parsing.columns import MOST_DECODED_DIMENSIONS, Column, Decode
from pipeline.runtime.errors import InvalidArgument, quoted
from pipeline.tensors import protos
from pipeline.tensors.dtypes import BOOL, DType, dtype_named
from pipeline.tensors.proto import declared_bytes, shape_from_proto, tensor_from_proto
from pipeline.tensors.records import Admit
from pipeline.tensors.types import Array, Shape, Strings, Tensor, dtype_of, raw_bytes


class BadValues(Exception):
    """`where` marks the values that cannot be converted; `why` describes one, by flat index."""

    def __init__(self, where: Array, why: Callable[[int], str]) -> None:
        self.where = where
        self.why = why


def convert(column: Column, values: Tensor, admit: Admit) -> Tensor:
    """`values` is flat. The result has one row for each of them."""
    if column.decode and isinstance(values, Strings):
        decode = _decode_raw if column.decode.form == "raw" else _decode_tensors
        values = decode(values, column.decode, admit)
    if column.cast and not isinstance(values, Strings):
        admit(values.size * column.cast.numpy.itemsize)
        values = _cast(values, column.cast)
    return values


def _resolved(shape: Shape | None, count: int) -> Shape:
    if shape is None:
        return (count,)
    known = abs(math.prod(shape)) or 1
    return tuple(count // known if size < 0 else size for size in shape)


def _typical(strings: Strings) -> int:
    """The first string of the commonest size, so that an odd one is blamed wherever it stands."""
    if (strings.sizes == strings.sizes[0]).all():
        return 0
    _, firsts, counts = np.unique(strings.sizes, return_index=True, return_counts=True)
    return int(firsts[counts == counts.max()].min())


def _view(data: Array, dtype: DType, shape: Shape) -> Array:
    return (data != 0 if dtype is BOOL else data.view(dtype.numpy)).reshape(shape)


def _decode_raw(strings: Strings, decode: Decode, admit: Admit) -> Array:
    item_size = decode.dtype.numpy.itemsize
    shape = decode.shape
    if shape is None or -1 in shape:
        typical_size = int(strings.sizes[_typical(strings)]) if strings.size else 0
        shape = _resolved(shape, typical_size // item_size)
    size = math.prod(shape) * item_size
    if (wrong := strings.sizes != size).any():
        wanted = f"{decode.dtype.name}{list(shape)} needs {size}"
        raise BadValues(wrong, lambda at: f"has {strings.sizes[at]} bytes, but {wanted}")
    return _view(strings.data, decode.dtype, (strings.size, *shape))


def _decode_tensors(strings: Strings, decode: Decode, admit: Admit) -> Array:
    """TensorFlow writes the same header before every tensor of one type and shape, so a
    comparison finds the contents. Only a tensor that is spelled otherwise goes to protobuf."""
    starts, dtype = strings.starts, decode.dtype

    def read(index: int) -> tuple[Any, Shape]:
        serialized = strings.data[starts[index] :][: strings.sizes[index]].tobytes()
        proto = protos.TensorProto.FromString(serialized)
        return proto, shape_from_proto(proto.tensor_shape)

    shape = decode.shape
    if shape is None or -1 in shape:
        found: Shape = (0,)
        with suppress(DecodeError, InvalidArgument):
            stored = read(_typical(strings))[1] if strings.size else found
            if min(stored, default=0) >= 0 and len(stored) <= MOST_DECODED_DIMENSIONS:
                found = stored
        shape = found if shape is None else _resolved(shape, math.prod(found))
    size = math.prod(shape) * dtype.numpy.itemsize
    admit(2 * strings.size * declared_bytes(shape, dtype.numpy.itemsize))
    model = protos.TensorProto(dtype=dtype.number, tensor_content=bytes(size))
    model.tensor_shape.SetInParent()
    for dim in shape:
        model.tensor_shape.dim.add(size=dim)
    header = np.frombuffer(model.SerializeToString()[: model.ByteSize() - size], np.uint8)

    usual = strings.sizes == len(header) + size
    rows = (strings if usual.all() else strings[usual]).data.reshape(-1, len(header) + size)
    out = np.empty((strings.size, size), np.uint8)
    out[usual] = rows[:, len(header) :]
    usual[usual.copy()] = (rows[:, : len(header)] == header).all(axis=1)
    problems = {}
    for index in np.flatnonzero(~usual).tolist():
        try:
            proto, stored = read(index)
            # Compared first, since a few bytes can declare a tensor of any size.
            if (proto.dtype, stored) == (dtype.number, shape):
                out[index] = raw_bytes(cast(Array, tensor_from_proto(proto, admit)))
            else:
                held = dtype_named(proto.dtype).name + quoted(list(stored))
                problems[index] = f"holds a tensor of {held}, not {dtype.name}{list(shape)}"
        except (DecodeError, InvalidArgument) as error:
            problems[index] = f"is not a serialized tensor: {error}"
    if problems:
        raise BadValues(np.isin(np.arange(strings.size), list(problems)), problems.__getitem__)
    return _view(out.reshape(-1), dtype, (strings.size, *shape))


def _cast(values: Array, dtype: DType) -> Array:
    """As tf.cast, except that a value which the type cannot hold is an error."""
    source = dtype_of(values)
    with np.errstate(all="ignore"):
        result = values.astype(dtype.numpy)
        if dtype is BOOL or source is BOOL:
            return result
        if dtype.is_float:
            fits = np.isfinite(result) | ~np.isfinite(values)
        else:
            limits = np.iinfo(dtype.numpy)
            whole = np.trunc(values.astype(np.float64)) if source.is_float else values
            fits = (whole >= limits.min) & (whole < limits.max + 1)
    if not fits.all():
        rows, fitting = values.reshape(len(values), -1), fits.reshape(len(values), -1)
        raise BadValues(
            ~fitting.all(axis=1),
            lambda at: f"has the value {rows[at][~fitting[at]][0]}, out of range for {dtype.name}",
        )
    return result
