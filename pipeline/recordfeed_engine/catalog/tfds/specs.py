"""Writes a TFDS feature as a feature spec that undoes the way TFDS stores it."""

from typing import Any

import numpy as np

from recordfeed_engine.catalog.tfds.features import UNKNOWN, Leaf
from recordfeed_engine.core.tensors.dtypes import BOOL, DTYPES, FLOAT32, INT64, STRING, DType
from recordfeed_engine.core.tensors.types import Shape

Spec = dict[str, Any]

_TYPES = {dtype.name: dtype for dtype in DTYPES} | dict.fromkeys(["object", "str"], STRING)
# TFDS parses every float as float32 first, in which the least float64 becomes -inf.
_LEAST_FLOATS: dict[str, float | str] = {
    "float16": -65504.0,
    "bfloat16": -(2.0**128 - 2.0**120),
    "float64": "-Infinity",  # as the JSON of /v1/schema must spell it
}
_IMAGE_MODES = {
    ("uint8", 1): "gray",
    ("uint8", 3): "rgb",
    ("uint8", 4): "rgba",
    ("uint16", 1): "gray16",
    ("float32", 1): "float32",
}


def spec_of(leaf: Leaf) -> Spec | None:
    """Return its spec, or None if its class or type is unknown, or no spec gives its shape."""
    if (dtype := _TYPES.get(leaf.dtype or "")) is None or 0 in leaf.shape or not leaf.path:
        return None
    if leaf.encoding == "image":
        return _laid_out(leaf, leaf.name, (), STRING, _image(leaf, dtype))
    # With several unknown sizes, each value's shape is stored beside it.
    has_own_shape = leaf.shape.count(UNKNOWN) > 1
    key = f"{leaf.name}/value" if has_own_shape else leaf.name
    if leaf.encoding == "opaque":
        return _laid_out(leaf, key, (), STRING, {})
    if leaf.encoding in ("bytes", "zlib"):
        decode: Spec = {"raw": dtype.name, "shape": list(leaf.shape)}
        if leaf.encoding == "zlib":
            decode["inflate"] = True
        if has_own_shape:
            decode["shape_key"] = _values_key(leaf, f"{leaf.name}/shape")
        if UNKNOWN in leaf.shape:
            decode["pad"] = True
        return _laid_out(leaf, key, (), STRING, {"decode": decode})
    if leaf.encoding != "none" or UNKNOWN in (leaf.shape if leaf.lengths else leaf.shape[1:]):
        return None
    stored = STRING if dtype is STRING else FLOAT32 if dtype.is_float else INT64
    more: Spec = {}
    if dtype is not stored:
        more["bitcast" if dtype.name == "uint64" else "cast"] = dtype.name
    if leaf.is_optional and UNKNOWN not in (*leaf.lengths, *leaf.shape):
        more["default"] = _missing_value(dtype)
    return _laid_out(leaf, key, leaf.shape, stored, more)


def _image(leaf: Leaf, dtype: DType) -> Spec:
    is_fixed = len(leaf.shape) == 3 and UNKNOWN not in leaf.shape
    if is_fixed and (mode := _IMAGE_MODES.get((dtype.name, leaf.shape[2]))):
        return {"decode": {"image": mode, "shape": list(leaf.shape)}}
    return {}


def _values_key(leaf: Leaf, key: str) -> str:
    return f"{key}/ragged_flat_values" if len(leaf.lengths) > 1 else key


def _laid_out(leaf: Leaf, key: str, shape: Shape, stored: DType, more: Spec) -> Spec:
    """Each size up to the last unknown one is a ragged level, and the rest are the shape."""
    sizes = (*leaf.lengths, *shape)
    levels = max((at + 1 for at, size in enumerate(sizes) if size == UNKNOWN), default=0)
    spec: Spec = {"dtype": stored.name, "kind": "ragged" if levels else "dense"}
    if sizes[levels:] or not levels:
        spec["shape"] = list(sizes[levels:])
    if (values_key := _values_key(leaf, key)) != leaf.name:
        spec["key"] = values_key
    if levels > 1:
        spec["row_lengths"] = [f"{key}/ragged_row_lengths_{level}" for level in range(levels - 1)]
    return spec | more


def _missing_value(dtype: DType) -> str | float:
    """What TFDS gives for an optional feature that a record lacks: the type's least value."""
    if dtype is STRING:
        return ""
    if dtype.is_float:
        return _LEAST_FLOATS.get(dtype.name, float(np.finfo(np.float32).min))
    return 0 if dtype is BOOL else int(np.iinfo(dtype.numpy).min)
