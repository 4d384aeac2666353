"""Which part of an image is delivered, and at what size.

Resumed runs must see the same pixels in every release, so docs/images.md gives these sums in full.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.types import Array

_ATTEMPTS = 10
# The draws, in order: the flip, the top, the left, then an area and a ratio for each attempt.
_FLIP, _TOP, _LEFT, _FIRST_ATTEMPT = range(4)
_DRAWS = _FIRST_ATTEMPT + 2 * _ATTEMPTS
_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Axis(NamedTuple):
    """Along one axis: `length` stored pixels from `start` are resized to `scaled`, and `size` of
    those are delivered, from `offset`. Whatever lies outside them is black."""

    start: int
    length: int
    scaled: int
    offset: int
    size: int

    @property
    def scale(self) -> float:
        return self.length / self.scaled

    def clipped(self) -> "Axis":
        """The same without the black."""
        return self if self.size <= self.scaled else self.uncropped()

    def uncropped(self) -> "Axis":
        return self._replace(offset=0, size=self.scaled)

    def shared_with(self, other: "Axis", mirrored: bool = False) -> slice:
        """Those of its delivered pixels that another window on the same resized ones has too."""
        start = max(other.offset - self.offset, 0)
        stop = min(other.offset + other.size - self.offset, self.size)
        return slice(self.size - stop, self.size - start) if mirrored else slice(start, stop)

    def needed(self) -> slice:
        """The stored pixels that those delivered are made from."""
        scale = self.scale
        reach = 0 if scale == 1 else max(scale, 1)
        first = max(int(self.offset * scale - reach), 0)
        last = min(math.ceil((self.offset + self.size) * scale + reach), self.length)
        return slice(self.start + first, self.start + last)


class Cut(NamedTuple):
    rows: Axis
    columns: Axis
    flip: bool

    def box(self) -> tuple[float, ...]:
        """Top, left, height and width in stored pixels, and the flip."""
        corner = (axis.start + axis.offset * axis.scale for axis in (self.rows, self.columns))
        sides = (axis.size * axis.scale for axis in (self.rows, self.columns))
        return (*corner, *sides, self.flip)


@dataclass(frozen=True)
class Recipe:
    size: tuple[int, int] | None = None
    crop: Literal["center", "random"] | None = None
    resize: int | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    view: int = 0

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def draws(self, seeds: Ints) -> Array:
        """For each seed, SplitMix64's numbers as floats from 0 up to 1."""
        keys = _mix(_mix(seeds.astype(np.uint64) + _GAMMA) + np.uint64(self.view))
        steps = np.arange(1, _DRAWS + 1, dtype=np.uint64) * _GAMMA
        return (_mix(keys[:, None] + steps) >> np.uint64(11)) * 2.0**-53

    def cut(self, height: int, width: int, draws: list[float]) -> Cut:
        flip = self.flip and draws[_FLIP] < 0.5
        rows, columns = self.size or (height, width)
        if self.crop == "center":
            scaled_rows, scaled_columns = self._resized(height, width, rows, columns)
            down = Axis(0, height, scaled_rows, _centered(scaled_rows, rows), rows)
            across = Axis(0, width, scaled_columns, _centered(scaled_columns, columns), columns)
            return Cut(down, across, flip)
        top = left = 0
        if self.crop == "random":
            top, left, height, width = self._random_box(height, width, draws)
        return Cut(Axis(top, height, rows, 0, rows), Axis(left, width, columns, 0, columns), flip)

    def _resized(self, height: int, width: int, rows: int, columns: int) -> tuple[int, int]:
        """The shorter side becomes `resize`, and the longer is rounded down."""
        if width < height:
            columns, rows = self._resized(width, height, columns, rows)
            return rows, columns
        shorter = self.resize or max(rows, -(-columns * height // width))
        return shorter, shorter * width // height

    def _random_box(self, height: int, width: int, draws: list[float]) -> tuple[int, int, int, int]:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(_FIRST_ATTEMPT, _DRAWS, 2):
            area = height * width * (least + (most - least) * draws[attempt])
            ratio = narrowest * (widest / narrowest) ** draws[attempt + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(draws[_TOP] * (height - rows + 1))
                return top, int(draws[_LEFT] * (width - columns + 1)), rows, columns
        rows = max(round(width / narrowest), 1) if width / height < narrowest else height
        columns = max(round(height * widest), 1) if width / height > widest else width
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _centered(scaled: int, size: int) -> int:
    return round((scaled - size) / 2) if scaled >= size else -((size - scaled) // 2)


def _mix(words: Array) -> Array:
    """SplitMix64's finaliser, over an array."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = words ^ words >> np.uint64(31)
    return mixed
