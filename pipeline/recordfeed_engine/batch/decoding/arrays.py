"""Arrays from strings that hold raw numbers or serialized tensors."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from recordfeed_engine.batch.decoding.values import (
    BadValue,
    BadValues,
    Decoded,
    Spans,
    batch_shape,
    typical,
)
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes, Table
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.dtypes import BOOL, DType, dtype_named
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.tensor_proto import (
    declared_bytes,
    shape_from_proto,
    tensor_from_proto,
)
from recordfeed_engine.core.tensors.types import Array, Shape, raw_bytes, splits_of

# With a spec's own shape and the batch's axes, these stay within numpy's 64.
MOST_DIMENSIONS = 16
_REMEDY = "decode.pad takes any shape"


@dataclass(frozen=True)
class ArrayType:
    dtype: DType
    shape: Shape | None  # without `pad`, None or a -1 follows most of the batch's values
    pad: bool
    most_bytes: int  # that a stored shape may declare beyond the bytes that come with it


def decode_raw(spans: Spans, wanted: ArrayType, shapes: Table | None, admit: Admit) -> Decoded:
    """`shapes` are the arrays' own, if the records hold them."""
    if shapes is not None:
        _check_stored_shapes(spans, wanted, shapes)
        shape = batch_shape(shapes, wanted.shape, wanted.pad, _REMEDY)
    elif wanted.pad:
        shapes = _shapes_by_size(spans, wanted)
        shape = batch_shape(shapes, wanted.shape, wanted.pad, _REMEDY)
    else:
        shape = _shape_by_size(spans, wanted)
    if shapes is not None and wanted.pad:
        arrays = (_view(spans[n], wanted.dtype, own) for n, own in enumerate(shapes.tolist()))
        return _padded(arrays, shapes, shape, wanted.dtype, admit)
    return Decoded(_view(spans.gathered(admit).data, wanted.dtype, (len(spans), *shape)))


def decode_raw_tokens(spans: Spans, dtype: DType, admit: Admit) -> Decoded:
    """Return the values of all the strings end to end, however many each one holds."""
    counts, leftover = np.divmod(spans.sizes, dtype.numpy.itemsize)
    if leftover.any():
        raise BadValues(
            leftover > 0, lambda at: f"has {spans.sizes[at]} bytes, which fill no {dtype.name}[-1]"
        )
    return Decoded(_view(spans.gathered(admit).data, dtype, (-1,)), splits=splits_of(counts))


def decode_tensors(spans: Spans, wanted: ArrayType, admit: Admit) -> Decoded:
    if wanted.pad:
        return _unlike_tensors(spans, wanted, admit)
    shape = wanted.shape
    if shape is None or -1 in shape:
        found: Shape = (0,)
        with suppress(BadValue):
            stored = _read(spans[typical(spans.sizes)])[1] if len(spans) else found
            if min(stored, default=0) >= 0 and len(stored) <= MOST_DIMENSIONS:
                found = stored
        shape = found if shape is None else _resolved(shape, math.prod(found))
    return Decoded(_like_tensors(spans, wanted.dtype, shape, admit))


def _resolved(shape: Shape | None, count: int) -> Shape:
    if shape is None:
        return (count,)
    known = abs(math.prod(shape)) or 1
    return tuple(count // known if size < 0 else size for size in shape)


def _view(data: Array, dtype: DType, shape: Shape) -> Array:
    return (data != 0 if dtype is BOOL else data.view(dtype.numpy)).reshape(shape)


def _shape_by_size(spans: Spans, wanted: ArrayType) -> Shape:
    item_size, shape = wanted.dtype.numpy.itemsize, wanted.shape
    if shape is None or -1 in shape:
        typical_size = int(spans.sizes[typical(spans.sizes)]) if len(spans) else 0
        shape = _resolved(shape, typical_size // item_size)
    size = math.prod(shape) * item_size
    if (wrong := spans.sizes != size).any():
        needs = f"{wanted.dtype.name}{list(shape)} needs {size}"
        raise BadValues(wrong, lambda at: f"has {spans.sizes[at]} bytes, but {needs}")
    return shape


def _shapes_by_size(spans: Spans, wanted: ArrayType) -> Table:
    declared = np.array((-1,) if wanted.shape is None else wanted.shape, np.int64)
    row_size = max(abs(int(declared.prod())) * wanted.dtype.numpy.itemsize, 1)
    shapes = np.where(declared < 0, spans.sizes[:, None] // row_size, declared)
    if (wrong := shapes.prod(axis=1) * wanted.dtype.numpy.itemsize != spans.sizes).any():
        array = f"{wanted.dtype.name}{declared.tolist()}"
        raise BadValues(wrong, lambda at: f"has {spans.sizes[at]} bytes, which fill no {array}")
    return shapes


def _check_stored_shapes(spans: Spans, wanted: ArrayType, shapes: Table) -> None:
    item_size = wanted.dtype.numpy.itemsize
    with np.errstate(over="ignore", invalid="ignore"):  # in floats, a product cannot wrap around
        held = shapes.prod(axis=1, dtype=np.float64) * item_size
        declared = np.maximum(shapes, 1).prod(axis=1, dtype=np.float64) * item_size
    hollow = (spans.sizes == 0) & (declared > wanted.most_bytes)
    if (wrong := (shapes < 0).any(axis=1) | (held != spans.sizes) | hollow).any():
        raise BadValues(
            wrong,
            lambda at: (
                f"has {spans.sizes[at]} bytes, which are no {wanted.dtype.name} array of its "
                f"stored shape {shapes[at].tolist()}"
            ),
        )


def _padded(
    arrays: Iterable[Array], shapes: Table, shape: Shape, dtype: DType, admit: Admit
) -> Decoded:
    admit(len(shapes) * declared_bytes(shape, dtype.numpy.itemsize))
    out = np.zeros((len(shapes), *shape), dtype.numpy)
    for index, array in enumerate(arrays):
        corner: list[Any] = [index, *map(slice, array.shape)]
        out[tuple(corner)] = array
    return Decoded(out, {"_shape": shapes})


def _read(serialized: Bytes) -> tuple[Any, Shape]:
    try:
        proto = protobuf_messages.TensorProto.FromString(serialized.tobytes())
        return proto, shape_from_proto(proto.tensor_shape)
    except (*protobuf_messages.MALFORMED, InvalidArgument) as error:
        raise BadValue(f"is not a serialized tensor: {error}") from None


def _tensor(serialized: Bytes, dtype: DType, shape: Shape, most_bytes: int, admit: Admit) -> Array:
    """A -1 in `shape` takes any size. Compared first, since a few bytes can declare any shape."""
    proto, stored = _read(serialized)
    fits = len(stored) == len(shape) and all(
        size in (-1, found) for size, found in zip(shape, stored, strict=True)
    )
    try:
        held = dtype_named(proto.dtype).name + quoted(list(stored))
        if proto.dtype != dtype.number or not fits:
            raise BadValue(f"holds a tensor of {held}, not {dtype.name}{list(shape)}")
        if declared_bytes(stored, dtype.numpy.itemsize) > max(most_bytes, len(serialized)):
            raise BadValue(f"declares a tensor of {held}, which is past --max-tensor-bytes")
        return cast(Array, tensor_from_proto(proto, admit))
    except InvalidArgument as error:
        raise BadValue(f"is not a serialized tensor: {error}") from None


def _like_tensors(spans: Spans, dtype: DType, shape: Shape, admit: Admit) -> Array:
    """TensorFlow writes the same header before every tensor of one type and shape, so a
    comparison finds the contents. Only a tensor that is spelled otherwise goes to protobuf."""
    strings, size = spans.gathered(admit), math.prod(shape) * dtype.numpy.itemsize
    declared = declared_bytes(shape, dtype.numpy.itemsize)
    admit(2 * strings.size * declared)
    model = protobuf_messages.TensorProto(dtype=dtype.number, tensor_content=bytes(size))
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
            out[index] = raw_bytes(_tensor(spans[index], dtype, shape, declared, admit))
        except BadValue as problem:
            problems[index] = str(problem)
    if problems:
        raise BadValues.of(problems, len(spans))
    return _view(out.reshape(-1), dtype, (strings.size, *shape))


def _unlike_tensors(spans: Spans, wanted: ArrayType, admit: Admit) -> Decoded:
    declared = (-1,) * _typical_rank(spans) if wanted.shape is None else wanted.shape
    arrays, problems = [], {}
    for index in range(len(spans)):
        try:
            arrays.append(_tensor(spans[index], wanted.dtype, declared, wanted.most_bytes, admit))
        except BadValue as problem:
            problems[index] = str(problem)
    if problems:
        raise BadValues.of(problems, len(spans))
    shapes = np.array([each.shape for each in arrays], np.int64).reshape(len(spans), len(declared))
    shape = batch_shape(shapes, declared, True, _REMEDY)
    return _padded(arrays, shapes, shape, wanted.dtype, admit)


def _typical_rank(spans: Spans) -> int:
    ranks = Counter[int]()
    for index in range(len(spans)):
        with suppress(BadValue):
            ranks[min(len(_read(spans[index])[1]), MOST_DIMENSIONS)] += 1
    return max(ranks, key=ranks.__getitem__, default=1)
