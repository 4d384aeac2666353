"""A batch."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from recordfeed._arrays import Rows, chosen_rows
from recordfeed._parts import Padded, Parts, Ragged, Sparse

__all__ = ["Batch", "Padded", "Ragged", "Sparse"]  # stored pickles look for the parts here


class Batch(dict[str, Any]):
    """Features by name. `cursor` resumes the stream just after this batch."""

    index: int
    epoch: int
    size: int
    cursor: str
    skipped: int  # so far in this response
    _edition: str  # of the files, for a reconnection

    def take(self, rows: Any) -> Self:
        """The rows that a slice, a mask or indices choose. Of the attributes, `size` changes."""
        chosen = chosen_rows(rows, self.size)
        taken = self._with({name: _rows_of(feature, chosen) for name, feature in self.items()})
        taken.size = len(np.arange(self.size)[chosen])
        return taken

    def to_arrow(self) -> Any:
        """A `pyarrow.RecordBatch`, with lists for the features that have several values."""
        from recordfeed._arrow import record_batch

        return record_batch(self)

    def _with(self, features: Mapping[str, Any]) -> Self:
        twin = type(self)()
        twin.update(features)
        vars(twin).update(vars(self))
        return twin


def _rows_of(feature: Any, rows: Rows) -> Any:
    """A transform may have added lists, maps, and values that are not by row."""
    if isinstance(feature, Parts):
        return feature._taken(rows)
    if isinstance(feature, Mapping):
        return {name: _rows_of(each, rows) for name, each in feature.items()}
    if isinstance(feature, list):
        return feature[rows] if isinstance(rows, slice) else [feature[row] for row in rows]
    return feature[rows] if getattr(feature, "ndim", 0) else feature
