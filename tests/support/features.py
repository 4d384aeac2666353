"""Compares features, whichever library's classes hold them."""

import numpy as np

import recordfeed


def exact(value):
    """Plain data that is equal only for the same kind, type, shape and values."""
    if isinstance(value, dict):
        return {name: exact(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [exact(each) for each in value]
    if isinstance(value, recordfeed.Ragged | recordfeed.Sparse | recordfeed.Padded):
        return exact(vars(value))
    if hasattr(value, "nested_row_splits"):
        return exact({"values": value.flat_values, "row_splits": value.nested_row_splits})
    if hasattr(value, "dense_shape"):
        return exact(recordfeed.Sparse(value.indices, value.values, value.dense_shape))
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.name == "bfloat16":  # the client widens it
        array = array.astype(np.float32)
    return array.dtype.name, array.shape, repr(array.tolist())  # tells -0.0 from 0.0; NaN is NaN
