"""As tf.cast, except that a value which the type cannot hold is an error."""

import numpy as np

from recordfeed_engine.batch.decoding import kernels
from recordfeed_engine.batch.decoding.values import BadValues
from recordfeed_engine.core.tensors.dtypes import BOOL, DTYPES, INT64, DType
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, dtype_of, raw_bytes

_LOWEST_OF_NARROW = {
    dtype: int(np.iinfo(dtype.numpy).min)
    for dtype in DTYPES
    if dtype.numpy.kind in "iu" and dtype.numpy.itemsize < 8
}


def cast(values: Array, dtype: DType, admit: Admit) -> Array:
    source = dtype_of(values)
    if source is dtype:
        return values
    admit(values.size * dtype.numpy.itemsize)
    if source is INT64 and dtype in _LOWEST_OF_NARROW:
        result, lowest = np.empty(values.shape, dtype.numpy), _LOWEST_OF_NARROW[dtype]
        if kernels.narrow(raw_bytes(values), result.itemsize, lowest, raw_bytes(result)):
            return result
    with np.errstate(all="ignore"):
        result = values.astype(dtype.numpy)
        if dtype is BOOL or np.can_cast(source.numpy, dtype.numpy):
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
