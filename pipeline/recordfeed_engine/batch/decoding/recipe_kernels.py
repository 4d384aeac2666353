"""Works out, for a whole batch, which part of each image is delivered and at what size.

Resumed runs must see the same pixels in every release, so docs/decoding.md gives all these sums.
"""

from __future__ import annotations

import math

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    cast_int,
    shift_right,
    signed,
    wrapping_add,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Ints, Table, brief_kernel, inline, outline

# An axis: LENGTH stored pixels from START are resized to SCALED, and SIZE of those are delivered,
# from OFFSET. If SIZE is more than SCALED, what lies beyond the resized pixels is black.
START, LENGTH, SCALED, OFFSET, SIZE, AXIS_FIELDS = range(6)
# A cut is the axis of the rows, the axis of the columns, and whether the image is mirrored.
ROWS, COLUMNS, FLIP, CUT_FIELDS = 0, AXIS_FIELDS, 2 * AXIS_FIELDS, 2 * AXIS_FIELDS + 1

# A recipe's fields. An unset size or `resize` is 0, and the last four are the bits of floats.
_HEIGHT, _WIDTH, _CROP, _RESIZE, _FLIPS, _VIEW, _SCALES, _RATIOS = 0, 1, 2, 3, 4, 5, 6, 8
CROPS = (None, "center", "random", "fit")
_CENTER, _RANDOM, _FIT = 1, 2, 3

_ATTEMPTS = 10
# The draws, in order: the flip, the top, the left, then an area and a ratio for each attempt.
_FLIP_DRAW, _TOP_DRAW, _LEFT_DRAW, _FIRST_ATTEMPT_DRAW = range(4)
_GAMMA = signed(0x9E3779B97F4A7C15)
_FIRST_MIXER, _SECOND_MIXER = signed(0xBF58476D1CE4E5B9), signed(0x94D049BB133111EB)


@inline
def _mix(word: int) -> int:
    """SplitMix64's finaliser."""
    word = wrapping_multiply(word ^ shift_right(word, 30), _FIRST_MIXER)
    word = wrapping_multiply(word ^ shift_right(word, 27), _SECOND_MIXER)
    return word ^ shift_right(word, 31)


@inline
def _draw(key: int, number: int) -> float:
    """Return one of SplitMix64's numbers as a float from 0 up to 1."""
    return (
        shift_right(_mix(wrapping_add(key, wrapping_multiply(number + 1, _GAMMA))), 11) * 2.0**-53
    )


@inline
def _range(recipe: Ints, at: int) -> tuple[float, float]:
    least, most = np.int64(recipe[at]), np.int64(recipe[at + 1])
    return float(least.view(np.float64)), float(most.view(np.float64))


@inline
def _random_box(recipe: Ints, key: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the top, left, height and width, as torchvision's RandomResizedCrop chooses them."""
    (least, most), (narrowest, widest) = _range(recipe, _SCALES), _range(recipe, _RATIOS)
    for attempt in range(_ATTEMPTS):
        draw = _FIRST_ATTEMPT_DRAW + 2 * attempt
        area = height * width * (least + (most - least) * _draw(key, draw))
        ratio = narrowest * math.pow(widest / narrowest, _draw(key, draw + 1))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(_draw(key, _TOP_DRAW) * (height - rows + 1))
            return top, int(_draw(key, _LEFT_DRAW) * (width - columns + 1)), rows, columns
    rows = max(round(width / narrowest), 1) if width / height < narrowest else height
    columns = max(round(height * widest), 1) if width / height > widest else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@inline
def _scaled_to_cover(recipe: Ints, height: int, width: int) -> tuple[int, int]:
    """The shorter side becomes `resize`, or just covers the size. The longer is rounded down."""
    if width < height:
        shorter = recipe[_RESIZE] or max(recipe[_WIDTH], -(-recipe[_HEIGHT] * width // height))
        return shorter * height // width, shorter
    shorter = recipe[_RESIZE] or max(recipe[_HEIGHT], -(-recipe[_WIDTH] * height // width))
    return shorter, shorter * width // height


@inline
def _scaled_to_fit(rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
    """Return the size that Pillow's `ImageOps.contain` gives."""
    if width / height > columns / rows:
        return max(round(height / width * columns), 1), columns
    return rows, max(round(width / height * rows), 1)


@outline
def _set_axis(axis: Ints, start: int, length: int, scaled: int, size: int, crop: int) -> None:
    """The delivered pixels are centred. torchvision and Pillow each round in their own way."""
    axis[START], axis[LENGTH], axis[SCALED], axis[SIZE] = start, length, scaled, size
    is_padded_by_torchvision = crop == _CENTER and size > scaled
    axis[OFFSET] = (
        -((size - scaled) // 2) if is_padded_by_torchvision else round((scaled - size) / 2)
    )


@brief_kernel
def plan_cuts(recipe: Ints, heights: Ints, widths: Ints, seeds: Ints, cuts: Table) -> None:
    crop = recipe[_CROP]
    for index in range(len(cuts)):
        key = _mix(wrapping_add(_mix(wrapping_add(seeds[index], _GAMMA)), recipe[_VIEW]))
        top, left, height, width = 0, 0, heights[index], widths[index]
        rows, columns = recipe[_HEIGHT] or height, recipe[_WIDTH] or width
        scaled = rows, columns
        if crop == _RANDOM:
            top, left, height, width = _random_box(recipe, key, height, width)
        elif crop == _CENTER:
            scaled = _scaled_to_cover(recipe, height, width)
        elif crop == _FIT:
            scaled = _scaled_to_fit(rows, columns, height, width)
        cut = cuts[index]
        _set_axis(cut[ROWS:], top, height, scaled[0], rows, crop)
        _set_axis(cut[COLUMNS:], left, width, scaled[1], columns, crop)
        cut[FLIP] = recipe[_FLIPS] != 0 and _draw(key, _FLIP_DRAW) < 0.5


@inline
def scale_of(axis: Ints, shrink: int) -> float:
    """Return the decoded pixels for each delivered one, if decoding shrinks the image so much."""
    return float(axis[LENGTH] / (axis[SCALED] * shrink))


@outline
def needed_pixels(axis: Ints, shrink: int, is_bicubic: bool) -> tuple[int, int]:
    """Return the start and stop of the decoded pixels from which the delivered ones are made."""
    scale, (origin, remainder) = scale_of(axis, shrink), divmod(axis[START], shrink)
    reach = 0.0 if scale == 1 else (1 + is_bicubic) * max(scale, 1.0)
    start = cast_int(remainder / shrink + axis[OFFSET] * scale - reach)
    stop = math.ceil(remainder / shrink + (axis[OFFSET] + axis[SIZE]) * scale + reach)
    return origin + max(start, 0), min(origin + stop, -(-(axis[START] + axis[LENGTH]) // shrink))


@brief_kernel
def needed_part(cut: Ints, is_bicubic: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the needed rows and columns of an image that is decoded at its full size."""
    rows = needed_pixels(cut[ROWS:], cast_int(1), is_bicubic)
    return rows, needed_pixels(cut[COLUMNS:], cast_int(1), is_bicubic)
