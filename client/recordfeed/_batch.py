"""A batch."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from recordfeed._arrays import Rows, chosen_rows, to_numpy
from recordfeed._parts import Padded, Parts, Ragged, Sparse

__all__ = ["Batch", "Padded", "Ragged", "Sparse"]  # stored pickles look for the parts here


class Batch(dict[str, Any]):
    """Features by name. `cursor` resumes the stream just after this batch."""

    index: int
    epoch: int
    size: int  # the real rows; any copies that pad the batch come after them
    cursor: str
    skipped: int  # so far in this response
    _edition: str  # identifies the files' versions, so that a reconnection notices a change
    _step_size: int = 0  # the real rows of all ranks together, if the server pads the step
    _copies: int = 0  # the rows that pad a batch which has no `_valid` to mark them

    def take(self, rows: Any) -> Self:
        """The rows that a slice, a mask or indices choose. Of the attributes, `size` changes."""
        if "_valid" in self:
            is_real = to_numpy(self["_valid"])
        else:
            is_real = np.arange(self.size + self._copies) < self.size
        chosen = chosen_rows(rows, len(is_real))
        taken = self._with({name: _rows_of(feature, chosen) for name, feature in self.items()})
        taken.size = int(is_real[chosen].sum())
        if self._copies:
            taken._copies = len(is_real[chosen]) - taken.size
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
