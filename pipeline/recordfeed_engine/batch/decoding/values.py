"""What the decoders take and give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from recordfeed_engine.core.native.jit import Bytes, Ints, Table
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, Shape, Strings, Tensor


class BadValues(Exception):
    """`where` marks the values that cannot be converted; `why` describes one, by flat index."""

    def __init__(self, where: Array, why: Callable[[int], str]) -> None:
        self.where = where
        self.why = why

    @classmethod
    def of(cls, problems: Mapping[int, str], count: int) -> Self:
        return cls(np.isin(np.arange(count), list(problems)), problems.__getitem__)


class BadValue(Exception):
    """One value cannot be converted. The message follows the feature's name."""


@dataclass(frozen=True, slots=True)
class Spans:
    """Strings where they lie, among other bytes."""

    data: Bytes
    starts: Ints
    sizes: Ints

    @classmethod
    def of(cls, strings: Strings) -> Self:
        return cls(strings.data, strings.starts, strings.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Bytes:
        return self.data[self.starts[index] :][: self.sizes[index]]

    def gathered(self, admit: Admit) -> Strings:
        admit(int(self.sizes.sum()))
        return Strings.gathered(self.data, self.starts, self.sizes)


@dataclass(slots=True)
class Decoded:
    """Each tensor has one row for each stored value, unless `splits` is set."""

    values: Tensor
    extras: dict[str, Array] = field(default_factory=dict)  # by the suffix of the output's name
    # Marks the values that were decoded although they are damaged, and says what is wrong.
    damaged: BadValues | None = None
    splits: Ints | None = None  # where each string's tokens begin, if strings became tokens


def typical(rows: Array) -> int:
    """Return the index of the commonest row, so that an odd one is blamed wherever it stands."""
    if (rows == rows[0]).all():
        return 0
    _, firsts, counts = np.unique(rows, axis=0, return_index=True, return_counts=True)
    return int(firsts[counts == counts.max()].min())


def batch_shape(shapes: Table, declared: Shape | None, pad: bool, remedy: str) -> Shape:
    """The one shape that holds all these. Without `pad`, any that differs from it is refused."""
    known = np.array([-1] * shapes.shape[1] if declared is None else declared, np.int64)
    if (wrong := ((shapes != known) & (known >= 0)).any(axis=1)).any():
        raise BadValues(
            wrong, lambda at: f"has the shape {shapes[at].tolist()}, not {known.tolist()}"
        )
    if pad or not len(shapes):
        return tuple(np.maximum(shapes.max(axis=0, initial=0), known).tolist())
    usual = shapes[typical(shapes)].tolist()
    if (wrong := (shapes != usual).any(axis=1)).any():
        others = f"but others in its batch have {usual}; {remedy}"
        raise BadValues(wrong, lambda at: f"has the shape {shapes[at].tolist()}, {others}")
    return tuple(usual)
