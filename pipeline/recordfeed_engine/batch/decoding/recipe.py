"""Which part of an image is delivered, and at what size. recipe_kernels.py does the sums."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from recordfeed_engine.batch.decoding import recipe_kernels
from recordfeed_engine.batch.decoding.recipe_kernels import COLUMNS, CROPS, CUT_FIELDS, FLIP
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.types import Array

Crop = Literal["center", "random", "fit"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]


class Axis(NamedTuple):
    """Along one axis, `length` stored pixels from `start` are resized to `scaled`, and `size` of
    those are delivered, from `offset`. Whatever lies beyond the resized pixels is black."""

    start: int
    length: int
    scaled: int
    offset: int
    size: int

    @property
    def scale(self) -> float:
        return self.length / self.scaled

    def without_black(self) -> "Axis":
        return self if self.size <= self.scaled else self.uncropped()

    def uncropped(self) -> "Axis":
        return self._replace(offset=0, size=self.scaled)

    def shared_with(self, other: "Axis", mirrored: bool = False) -> slice:
        """Return which of this axis's delivered pixels `other` delivers too."""
        start = max(other.offset - self.offset, 0)
        stop = min(other.offset + other.size - self.offset, self.size)
        return slice(self.size - stop, self.size - start) if mirrored else slice(start, stop)


class Cut(NamedTuple):
    """How one image is cropped, resized and mirrored. Kernels take it as a row of numbers."""

    rows: Axis
    columns: Axis
    flip: bool

    @classmethod
    def from_row(cls, row: Ints) -> "Cut":
        fields = row.tolist()
        return cls(Axis(*fields[:COLUMNS]), Axis(*fields[COLUMNS:FLIP]), bool(fields[FLIP]))

    def as_row(self) -> Ints:
        return np.array([*self.rows, *self.columns, self.flip], np.int64)

    def needed(self, interpolation: Interpolation) -> tuple[slice, slice]:
        """Return the stored rows and columns from which the delivered pixels are made."""
        rows, columns = recipe_kernels.needed_part(self.as_row(), interpolation == "bicubic")
        return slice(*rows), slice(*columns)


@dataclass(frozen=True)
class Recipe:
    size: tuple[int, int] | None = None
    crop: Crop | None = None
    resize: int | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    view: int = 0

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def cuts(self, heights: Ints, widths: Ints, seeds: Ints | None) -> Table:
        """Return a row for each image. Only a random recipe needs seeds."""
        cuts = np.empty((len(heights), CUT_FIELDS), np.int64)
        seeds = np.zeros_like(heights) if seeds is None else seeds
        recipe_kernels.plan_cuts(self._fields, heights, widths, seeds, cuts)
        return cuts

    @cached_property
    def _fields(self) -> Ints:
        floats = np.array([*self.scale, *self.ratio], np.float64).view(np.int64)
        size, crop = self.size or (0, 0), CROPS.index(self.crop)
        return np.array([*size, crop, self.resize or 0, self.flip, self.view, *floats], np.int64)


def boxes_of(cuts: Table) -> Array:
    """Return each cut's top, left, height and width in stored pixels, and its flip."""
    start, length, scaled, offset, size = cuts[:, :FLIP].reshape(-1, 2, COLUMNS).transpose(2, 0, 1)
    scale = length / scaled
    return np.hstack([start + offset * scale, size * scale, cuts[:, FLIP:]], dtype=np.float32)
