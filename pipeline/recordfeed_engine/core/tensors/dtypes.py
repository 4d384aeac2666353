"""The element types, under TensorFlow's, numpy's and safetensors' names."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted

# All of TensorFlow's common types, so that an unsupported one can be named.
_ENUM = """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8
    QINT32 BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"""
DTYPE_NUMBERS = {f"DT_{name}": number for number, name in enumerate(_ENUM.split())}


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    tensorflow: str
    safetensors: str
    numpy: np.dtype[Any]
    proto_field: str

    @property
    def number(self) -> int:
        return DTYPE_NUMBERS[self.tensorflow]

    @property
    def is_float(self) -> bool:
        return "float" in self.name


FLOAT32 = DType("float32", "DT_FLOAT", "F32", np.dtype("float32"), "float_val")
INT64 = DType("int64", "DT_INT64", "I64", np.dtype("int64"), "int64_val")
INT32 = DType("int32", "DT_INT32", "I32", np.dtype("int32"), "int_val")
BOOL = DType("bool", "DT_BOOL", "BOOL", np.dtype("bool"), "bool_val")
STRING = DType("string", "DT_STRING", "", np.dtype("object"), "string_val")
DTYPES = (
    FLOAT32,
    INT64,
    INT32,
    BOOL,
    STRING,
    DType("float64", "DT_DOUBLE", "F64", np.dtype("float64"), "double_val"),
    DType("float16", "DT_HALF", "F16", np.dtype("float16"), "half_val"),
    DType("bfloat16", "DT_BFLOAT16", "BF16", np.dtype(ml_dtypes.bfloat16), "half_val"),
    DType("int8", "DT_INT8", "I8", np.dtype("int8"), "int_val"),
    DType("int16", "DT_INT16", "I16", np.dtype("int16"), "int_val"),
    DType("uint8", "DT_UINT8", "U8", np.dtype("uint8"), "int_val"),
    DType("uint16", "DT_UINT16", "U16", np.dtype("uint16"), "int_val"),
    DType("uint32", "DT_UINT32", "U32", np.dtype("uint32"), "uint32_val"),
    DType("uint64", "DT_UINT64", "U64", np.dtype("uint64"), "uint64_val"),
)
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}
_BY_SPELLING: dict[str | int, DType] = {"bytes": STRING} | {
    spelling: dtype
    for dtype in DTYPES
    for spelling in (
        dtype.name,
        dtype.tensorflow.lower(),
        dtype.tensorflow[3:].lower(),
        dtype.number,
    )
}


def dtype_named(spelling: object) -> DType:
    """Takes `float32`, `float`, `DT_FLOAT`, `tf.float32` or the enum's number."""
    key = spelling.strip().lower().removeprefix("tf.") if isinstance(spelling, str) else spelling
    if isinstance(key, str | int) and not isinstance(key, bool) and key in _BY_SPELLING:
        return _BY_SPELLING[key]
    label = next((name for name, number in DTYPE_NUMBERS.items() if number == key), spelling)
    known = ", ".join(dtype.name for dtype in DTYPES)
    raise InvalidArgument(f"{quoted(label)} is not a supported type; the types are {known}")
