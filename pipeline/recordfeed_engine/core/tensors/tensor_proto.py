"""TensorProto to tensor, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.tensors.dtypes import BOOL, STRING, dtype_named
from recordfeed_engine.core.tensors.types import Shape, Strings, Tensor, dtype_of, raw_bytes

MAX_RANK = 32


def shape_from_proto(proto: Any) -> Shape:
    if proto.unknown_rank:
        raise InvalidArgument("the shape has an unknown rank")
    return tuple(dim.size for dim in proto.dim)


def declared_bytes(shape: Shape, item_size: int = 8) -> int:
    """A shape's cost, with 0 counted as 1: `[10**12, 0]` is empty but has 10**12 rows."""
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"the shape has more than {MAX_RANK} dimensions")
    return item_size * math.prod(max(size, 1) for size in shape)


def tensor_from_proto(proto: Any, admit: Callable[[int], None]) -> Tensor:
    """`admit` is told the bytes about to be allocated, and raises if they are too many."""
    dtype, shape = dtype_named(proto.dtype), shape_from_proto(proto.tensor_shape)
    if any(size < 0 for size in shape):
        raise InvalidArgument(f"the tensor's shape {list(shape)} is not fully known")
    admit(declared_bytes(shape, dtype.numpy.itemsize))
    count, content = math.prod(shape), proto.tensor_content
    if content and dtype is STRING:
        return _strings_from_content(content, count).reshape(shape)
    if content:
        if len(content) != count * dtype.numpy.itemsize:
            raise InvalidArgument(
                f"tensor_content has {len(content)} bytes, which is not {dtype.name}{list(shape)}"
            )
        array = np.frombuffer(content, dtype.numpy)
        return (raw_bytes(array) != 0 if dtype is BOOL else array).reshape(shape)

    given = list(getattr(proto, dtype.proto_field))
    if len(given) > count:
        raise InvalidArgument(f"the tensor has {len(given)} values but the shape {list(shape)}")
    if not given and any(field.name.endswith("_val") for field, _ in proto.ListFields()):
        raise InvalidArgument(f"a {dtype.name} tensor keeps its values in {dtype.proto_field}")
    # The short form: the last value repeats, and no value at all means zero or "".
    last: Any = given[-1] if given else b"" if dtype is STRING else 0
    if dtype is STRING:
        admit(len(last) * (count - len(given)))
        return Strings.of(given + [last] * (count - len(given)), shape)
    stored = np.dtype(np.uint16) if dtype.proto_field == "half_val" else dtype.numpy
    try:
        values = np.full(count, np.array(last, stored))
        values[: len(given)] = np.array(given, stored)
    except OverflowError as error:
        raise InvalidArgument(f"a value does not fit {dtype.name}: {error}") from None
    return values.view(dtype.numpy).reshape(shape)


def shape_fields(shape: Sequence[int]) -> dict[str, Any]:
    return {"dim": [{"size": size} for size in shape]}


def tensor_fields(tensor: Tensor) -> dict[str, Any]:
    """The fields of its TensorProto, with the values in `tensor_content`."""
    return {
        "dtype": dtype_of(tensor).number,
        "tensor_shape": shape_fields(tensor.shape),
        "tensor_content": _content_of(tensor) if isinstance(tensor, Strings) else tensor.tobytes(),
    }


def _content_of(strings: Strings) -> bytes:
    rest = strings.sizes.reshape(-1, 1) >> np.arange(0, 35, 7)
    groups = (rest & 0x7F | (rest > 0x7F) << 7).astype(np.uint8)
    used = rest > 0
    used[:, 0] = True
    return groups[used].tobytes() + strings.data.data


def _strings_from_content(content: bytes, count: int) -> Strings:
    """String content is all the lengths, as varints, then all the bytes."""
    data = np.frombuffer(content, np.uint8)
    head = data[: 5 * count]
    ends = np.flatnonzero(head < 0x80)[:count] + 1
    if count and len(ends) == count:
        widths = np.diff(ends, prepend=0)
        shifts = 7 * (np.arange(ends[-1]) - np.repeat(ends - widths, widths))
        sizes = np.add.reduceat((head[: ends[-1]] & 0x7F).astype(np.int64) << shifts, ends - widths)
        if widths.max() <= 5 and sizes.sum() == len(data) - ends[-1]:
            return Strings(sizes, data[ends[-1] :])
    raise InvalidArgument(f"tensor_content does not hold {count} strings")
