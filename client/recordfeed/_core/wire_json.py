"""Options and tensors to JSON, and tensors back from it."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from recordfeed._arrays import Array
from recordfeed._errors import Error
from recordfeed._parts import Padded, Ragged, Sparse

_NUMPY_NAMES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "float32"}


def base64_of(data: object) -> str:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise Error(f"a record is bytes, not {type(data).__name__}", "invalid_argument")
    return base64.b64encode(data).decode()


def _spell(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return {"b64": base64_of(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if hasattr(value, "as_numpy_dtype"):  # one of TensorFlow's types
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise Error(f"a {type(value).__name__} cannot be sent as an option", "invalid_argument")


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_spell).encode()


def given_options(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def plain_option(options: Mapping[str, Any], name: str, default: int) -> int:
    """A whole number or flag that the client itself needs, whichever way it was spelled."""
    value = options.get(name)
    if isinstance(value, Mapping) and "placeholder" in value:
        value = options.get("bindings", {}).get(value["placeholder"], value)
    if isinstance(value, Mapping):
        value = value.get("i", value.get("b", value))
    try:
        number = (
            default if value is None else json.loads(value) if isinstance(value, str) else value
        )
        if number == int(number):
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Error(f"{name}: {value!r} is not a whole number", "invalid_argument", {"option": name})


def tensor_json(array: Array) -> dict[str, Any]:
    dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
    return {"dtype": dtype, "tensor_shape": array.shape, "values": array.ravel()}


def tensor_from(tensor: Mapping[str, Any]) -> Array:
    name, shape = tensor["dtype"].removeprefix("DT_").lower(), tensor["tensor_shape"]
    if name != "string":
        values = np.array(tensor["values"], object)  # "NaN" and its like are among the numbers
        return values.astype(_NUMPY_NAMES.get(name, name)).reshape(shape)
    strings = [
        each.encode() if isinstance(each, str) else base64.b64decode(each["b64"])
        for each in np.array(tensor["values"], object).ravel()
    ]
    return np.array(strings, object).reshape(shape)


def feature_from(feature: Mapping[str, Any]) -> Any:
    if "dtype" in feature:
        return tensor_from(feature)
    if "row_splits" in feature:
        return Ragged(
            tensor_from(feature["values"]), tuple(map(tensor_from, feature["row_splits"]))
        )
    kind = Sparse if "indices" in feature else Padded
    return kind(**{part: tensor_from(feature[part]) for part in kind.__annotations__})
