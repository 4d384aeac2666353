"""The few operations that differ between numpy's arrays, torch's and JAX's, with no import."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = slice | Array


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_tensor")


def to_numpy(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if is_tensor(value) else value)


def like(model: Any, array: Array) -> Any:
    """The array in the library, and on the device, of the model."""
    if is_tensor(model):
        return model.new_tensor(array)
    return array if isinstance(model, np.ndarray) else model.__array_namespace__().asarray(array)


def chosen_rows(rows: Any, count: int) -> Rows:
    """A slice that runs forwards by ones, or else indices that are not negative."""
    if isinstance(rows, slice):
        span = range(count)[rows]
        return slice(span.start, span.start + len(span)) if span.step == 1 else np.array(span, int)
    chosen = to_numpy(rows)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise IndexError("rows are chosen by a slice, a mask or a list of indices")
    return np.arange(count)[chosen if chosen.dtype == bool else chosen.astype(int)]


def spans(splits: Array, rows: Rows) -> tuple[Array, Rows]:
    """The splits of the chosen rows, and where their contents are in the next level."""
    if isinstance(rows, slice):
        kept = splits[rows.start : rows.stop + 1]
        return kept - kept[0], slice(int(kept[0]), int(kept[-1]))
    starts, lengths = splits[rows], splits[rows + 1] - splits[rows]
    kept = splits_of(lengths).astype(splits.dtype)
    return kept, np.repeat(starts - kept[:-1], lengths) + np.arange(kept[-1])


def splits_of(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def filled(shape: tuple[int, ...], model: Any, fill: Any) -> Any:
    if isinstance(model, np.ndarray):
        out = np.empty(shape, model.dtype)
        out.fill((b"" if model.dtype == object else 0) if fill is None else fill)
        return out
    if is_tensor(model):
        return model.new_full(shape, fill or 0)
    return model.__array_namespace__().full(shape, 0 if fill is None else fill, dtype=model.dtype)


def padded_rows(values: Any, splits: Any, fill: Any, length: int | None) -> Any:
    """One ragged level as a dimension. Given a length, no shape depends on data, as `jit` needs."""
    if isinstance(values, np.ndarray):
        splits = to_numpy(splits)
    starts, stops = splits[:-1, None], splits[1:, None]
    if length is None:
        length = int((stops - starts).max()) if len(starts) else 0
    places = starts + like(splits, np.arange(length))
    is_real = places < stops
    if isinstance(values, np.ndarray):
        padded = filled((*is_real.shape, *values.shape[1:]), values, fill)
        padded[is_real] = values[places[is_real]]
        return padded
    if is_tensor(values):
        source = filled((len(values) + 1, *values.shape[1:]), values, fill)
        source[:-1] = values
        return source[places.where(is_real, len(values))]
    library = values.__array_namespace__()
    source = library.concat([values, filled((1, *values.shape[1:]), values, fill)])
    return source[library.where(is_real, places, len(values))]
