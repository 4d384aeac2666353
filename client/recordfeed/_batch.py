"""A batch, and the features in it that are more than one array."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Batch(dict[str, Any]):
    """Features by name. `cursor` resumes the stream just after this batch."""

    index: int
    epoch: int
    size: int
    cursor: str
    skipped: int  # so far in this response
    _edition: str  # of the files, for a reconnection


def _filled(shape: tuple[int, ...], like: Array, fill: Any) -> Array:
    if fill is None:
        fill = b"" if like.dtype == object else 0
    out = np.empty(shape, like.dtype)
    out.fill(fill)
    return out


def _same_library(array: Array, like: Any) -> Array:
    """The torch adapter fills these classes with tensors, and should get tensors back."""
    return like.new_tensor(array) if hasattr(like, "new_tensor") else array


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of differing length, laid end to end. `row_splits` is outermost first."""

    values: Array
    row_splits: tuple[Array, ...]

    def __len__(self) -> int:
        return len(self.row_splits[0]) - 1

    def __getitem__(self, row: int) -> "Array | Ragged":
        row = range(len(self))[row]
        start, stop = self.row_splits[0][row : row + 2]
        inner = []
        for splits in self.row_splits[1:]:
            inner.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return Ragged(self.values[start:stop], tuple(inner)) if inner else self.values[start:stop]

    def __iter__(self) -> "Iterator[Array | Ragged]":
        return map(self.__getitem__, range(len(self)))

    def to_padded(self, fill: Any = None) -> Array:
        """Pad every row to the longest, by default with 0 or b""."""
        padded = np.asarray(self.values)
        for splits in reversed(self.row_splits):
            lengths = np.diff(np.asarray(splits))
            real = np.arange(lengths.max(initial=0)) < lengths[:, None]
            rows, padded = padded, _filled((*real.shape, *padded.shape[1:]), padded, fill)
            padded[real] = rows
        return _same_library(padded, self.values)


@dataclass(frozen=True, eq=False)
class Sparse:
    indices: Array
    values: Array
    dense_shape: Array

    def to_padded(self, fill: Any = None) -> Array:
        """The dense array, by default with 0 or b"" where there is no value."""
        values = np.asarray(self.values)
        padded = _filled(tuple(self.dense_shape.tolist()), values, fill)
        padded[tuple(np.asarray(self.indices).T)] = values
        return _same_library(padded, self.values)


@dataclass(frozen=True, eq=False)
class Padded:
    values: Array
    lengths: Array
