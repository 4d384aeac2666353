"""Tensors from JSON: nested lists, or the TENSOR object that responses use."""

import base64
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import BOOL, FLOAT32, INT64, STRING, DType, dtype_named
from recordfeed_engine.core.tensors.tensor_proto import declared_bytes
from recordfeed_engine.core.tensors.types import Shape, Strings, Tensor


def bytes_from_base64(text: object) -> bytes:
    """As protobuf's JSON reads it: either alphabet, with or without padding or line breaks."""
    if isinstance(text, str):
        bare = "".join(text.split()).rstrip("=")
        try:
            return base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True)
        except ValueError:
            pass
    raise InvalidArgument(f"{quoted(text, 60)} is not base64")


def tensor_from_object(given: dict[str, Any], admit: Callable[[int], None]) -> Tensor:
    fields = {"dtype", "tensor_shape", "tensor_size_bytes", "values"}
    if "values" not in given or not given.keys() <= fields:
        raise InvalidArgument("a tensor has `values`, and may have `dtype` and `tensor_shape`")
    dtype = dtype_named(given["dtype"]) if "dtype" in given else None
    tensor = tensor_from_lists(given["values"], dtype)
    shape = given.get("tensor_shape", list(tensor.shape))
    if not isinstance(shape, list) or any(type(size) is not int or size < 0 for size in shape):
        raise InvalidArgument(f"tensor_shape {quoted(shape)} is not a list of sizes")
    admit(declared_bytes(tuple(shape), dtype.numpy.itemsize if dtype else 8))
    # Values may be flat, and nested lists cannot show the sizes that follow a 0.
    fits = len(tensor.shape) <= 1 or list(tensor.shape) == shape[: len(tensor.shape)]
    if not fits or math.prod(shape) != tensor.size:
        raise InvalidArgument(f"the values have the shape {list(tensor.shape)}, not {shape}")
    return tensor.reshape(tuple(shape))


def tensor_from_lists(values: Any, dtype: DType | None = None) -> Tensor:
    """Without a dtype, the values choose among bool, int64, float32 and string."""
    shape, flat = _flatten(values)
    kinds = set(map(type, flat))
    if dtype is None:
        numeric = BOOL if kinds == {bool} else INT64 if kinds == {int} else FLOAT32
        dtype = STRING if kinds and not kinds & {bool, int, float} else numeric
    if dtype is STRING:
        return Strings.of([_string(value) for value in flat], shape)
    if not kinds <= ({bool} if dtype is BOOL else {int, float} if dtype.is_float else {int}):
        flat = [_number(value, dtype) for value in flat]
    try:
        exact = np.array(flat, np.float64 if dtype.is_float else dtype.numpy)
        with np.errstate(over="ignore"):  # not every float type would report it
            rounded = exact.astype(dtype.numpy)
        if (np.isfinite(rounded) == np.isfinite(exact)).all():
            return rounded.reshape(shape)
    except OverflowError:
        pass
    raise InvalidArgument(f"a value is out of range for {dtype.name}")


def _flatten(values: Any) -> tuple[Shape, list[Any]]:
    shape, level = [], [values]
    while list in (kinds := set(map(type, level))):
        if kinds != {list} or len(set(map(len, level))) > 1:
            raise InvalidArgument("the nested lists differ in length or depth")
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    declared_bytes(tuple(shape))
    return tuple(shape), level


def _string(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, dict) and value.keys() == {"b64"}:
        return bytes_from_base64(value["b64"])
    raise InvalidArgument(f'{quoted(value)} is neither a string nor {{"b64": ...}}')


def _number(value: object, dtype: DType) -> float:
    try:
        if dtype is BOOL:
            if value in (0, 1):
                return bool(value)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            if dtype.is_float:
                return float(value)
            # Past 2**53 a float has already lost digits.
            if not isinstance(value, float) or (value.is_integer() and abs(value) <= 2**53):
                return int(value)
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{quoted(value)} is not a value of type {dtype.name}")
