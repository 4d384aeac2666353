"""Integers that are kept in a narrower type than their own, on their way to a compact message.

Such an array has a structured dtype, whose one field is named after the type that it stands for.
So arithmetic on one fails, and so does looking up its type to deliver it as it is.
"""

import numpy as np

from recordfeed_engine.core.tensors.types import Array


def shortened_type(wide: np.dtype[np.generic], size: int) -> np.dtype[np.void]:
    return np.dtype([(wide.name, f"u{size}")])


def is_shortened(array: Array) -> bool:
    return array.dtype.kind == "V" and array.dtype.names is not None


def unwrapped(array: Array) -> tuple[Array, str]:
    """Return a shortened array's unsigned integers, and the name of the type they stand for."""
    [wide] = array.dtype.names or ()
    return array[wide], wide


def widened(array: Array) -> Array:
    """Return any array in its own type."""
    if not is_shortened(array):
        return array
    short, wide = unwrapped(array)
    return short.astype(wide)
