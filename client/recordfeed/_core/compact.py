"""Restores the arrays that the server has sent in its compact form."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from recordfeed._arrays import Array
from recordfeed._core.buffers import Buffers


class Restorer:
    """Keeps memory from one batch to the next, apart for each tensor's name."""

    def __init__(self) -> None:
        self._buffers: defaultdict[str, Buffers] = defaultdict(Buffers)
        self._counting = np.arange(0, dtype=np.int32)

    def widened(self, name: str, narrow: Array, dtype: np.dtype[Any], offset: int = 0) -> Array:
        wide = self._empty(name, narrow.shape, dtype)
        wide[...] = narrow
        if offset:
            wide -= -offset  # an unsigned type takes no negative operand
        return wide

    def repeated(self, name: str, values: Array, lengths: Array, dtype: np.dtype[Any]) -> Array:
        """Each segment's value, as many times as the segment is long."""
        return self.widened(name, values.repeat(lengths), dtype)

    def counted(self, name: str, counts: Array, lengths: Array, dtype: np.dtype[Any]) -> Array:
        """0, 1, 2 and so on in each segment that `counts`, and zeros in the others."""
        ends = lengths.cumsum(dtype=dtype)
        starts = (ends - lengths.astype(dtype)).repeat(lengths)
        if len(self._counting) < len(starts):
            self._counting = np.arange(len(starts), dtype=dtype)
        positions = self._empty(name, starts.shape, dtype)
        np.subtract(self._counting[: len(starts)], starts, out=positions)
        for end, length in zip(ends[~counts].tolist(), lengths[~counts].tolist(), strict=True):
            positions[end - length : end] = 0
        return positions

    def _empty(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, self._buffers[name].take(math.prod(shape) * dtype.itemsize))
