"""Restores the arrays that the server has sent in its compact form."""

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

    def widened(self, name: str, narrow: Array, dtype: np.dtype[Any], offset: int) -> Array:
        memory = self._buffers[name].take(narrow.size * dtype.itemsize)
        wide: Array = np.ndarray(narrow.shape, dtype, memory)
        wide[...] = narrow
        if offset:
            wide -= -offset  # an unsigned type takes no negative operand
        return wide

    def repeated(self, values: Array, lengths: Array, dtype: np.dtype[Any]) -> Array:
        """Each segment's value, as many times as the segment is long."""
        return np.repeat(values.astype(dtype), lengths)

    def counted(self, counts: Array, lengths: Array, dtype: np.dtype[Any]) -> Array:
        """0, 1, 2 and so on in each segment that `counts`, and zeros in the others."""
        ends = np.cumsum(lengths, dtype=dtype)
        total = int(ends[-1])
        if len(self._counting) < total:
            self._counting = np.arange(total, dtype=dtype)
        positions = np.repeat(ends - lengths.astype(dtype), lengths)
        np.subtract(self._counting[:total], positions, out=positions)
        for end, length in zip(ends[~counts].tolist(), lengths[~counts].tolist(), strict=True):
            positions[end - length : end] = 0
        return positions
