"""The features that are more than one array. The adapters fill them with tensors."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recordfeed._arrays import (
    Array,
    Rows,
    chosen_rows,
    filled,
    is_tensor,
    like,
    padded_rows,
    spans,
    splits_of,
    to_numpy,
)


class Parts:
    """`values`, and the arrays that say where they belong."""

    values: Array

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As a torch tensor's `to`. Only `values` takes a new dtype."""

        def move(part: Any) -> Any:
            if not is_tensor(part):
                return part
            if id(part) == id(self.values):
                return part.to(*args, **kwargs)
            device = part.new_empty(0).to(*args, **kwargs).device
            return part.to(device, non_blocking=kwargs.get("non_blocking", False))

        return self._mapped(move)

    def pin_memory(self) -> Self:
        return self._mapped(lambda part: part.pin_memory() if is_tensor(part) else part)

    def _mapped(self, convert: Callable[[Any], Any]) -> Self:
        parts = (
            tuple(map(convert, part)) if isinstance(part, tuple) else convert(part)
            for part in vars(self).values()
        )
        return type(self)(*parts)

    def _taken(self, rows: Rows) -> Self:
        raise NotImplementedError


@dataclass(eq=False)
class Ragged(Parts):
    """Rows of differing length, laid end to end. `row_splits` is outermost first."""

    values: Array
    row_splits: tuple[Array, ...]

    def __len__(self) -> int:
        return len(self.row_splits[0]) - 1

    def __getitem__(self, rows: Any) -> Any:
        """One row or, for a slice, a mask or indices, a `Ragged` of those rows."""
        if isinstance(rows, slice | list) or getattr(rows, "shape", ()) != ():
            return self._taken(chosen_rows(rows, len(self)))
        row = range(len(self))[operator.index(rows)]
        start, stop = self.row_splits[0][row : row + 2]
        if len(self.row_splits) == 1:
            return self.values[start:stop]
        return Ragged(self.values, self.row_splits[1:])._taken(slice(int(start), int(stop)))

    def __iter__(self) -> "Iterator[Array | Ragged]":
        return map(self.__getitem__, range(len(self)))

    def to_padded(
        self, fill: Any = None, length: int | Sequence[int | None] | None = None
    ) -> Array:
        """Pad every row to the longest, by default with 0 or b"", or pad or cut it to `length`.

        With several ragged levels, one length is for the outermost, and a list is for each.
        """
        lengths = list(length) if isinstance(length, Sequence) else [length]
        if len(lengths) > len(self.row_splits) or any((each or 0) < 0 for each in lengths):
            raise ValueError(f"{length} is no length for {len(self.row_splits)} ragged level(s)")
        lengths += [None] * (len(self.row_splits) - len(lengths))
        padded = self.values
        for splits, width in zip(self.row_splits[::-1], lengths[::-1], strict=True):
            padded = padded_rows(padded, splits, fill, width)
        return padded

    def _taken(self, rows: Rows) -> Self:
        levels = []
        for splits in self.row_splits:
            kept, rows = spans(to_numpy(splits), rows)
            levels.append(like(splits, kept))
        return type(self)(self.values[rows], tuple(levels))


@dataclass(eq=False)
class Sparse(Parts):
    indices: Array
    values: Array
    dense_shape: Array

    def to_padded(self, fill: Any = None, length: int | None = None) -> Array:
        """The dense array, by default with 0 or b"" where there is no value.

        `length` pads or cuts its second dimension.
        """
        shape, indices, values = self.dense_shape.tolist(), to_numpy(self.indices), self.values
        if length is not None:
            shape[1], kept = length, np.flatnonzero(indices[:, 1] < length)
            indices, values = indices[kept], values[kept]
        padded = filled(tuple(shape), to_numpy(values), fill)
        padded[tuple(indices.T)] = to_numpy(values)
        result: Array = like(values, padded)
        return result

    def _taken(self, rows: Rows) -> Self:
        indices, shape = to_numpy(self.indices), to_numpy(self.dense_shape).copy()
        splits, places = spans(splits_of(np.bincount(indices[:, 0], minlength=shape[0])), rows)
        places = np.argsort(indices[:, 0], kind="stable")[places]
        indices, shape[0] = indices[places], len(splits) - 1
        indices[:, 0] = np.repeat(np.arange(shape[0]), np.diff(splits))
        return type(self)(
            like(self.indices, indices), self.values[places], like(self.dense_shape, shape)
        )


@dataclass(eq=False)
class Padded(Parts):
    values: Array
    lengths: Array

    def _taken(self, rows: Rows) -> Self:
        return type(self)(self.values[rows], self.lengths[rows])
