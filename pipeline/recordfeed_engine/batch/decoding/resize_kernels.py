"""Pillow's antialiased bilinear and bicubic filters, from pixels of four bytes to pixels of three.

Eight rows at a time are turned on their side, so that columns are blended as whole vectors, just as
rows are. An axis's `filters` hold, for each output, the first of the pixels that it is made from
and then their weights.
"""

from __future__ import annotations

import math

from recordfeed_engine.batch.decoding.recipe_kernels import (
    COLUMNS,
    FLIP,
    LENGTH,
    OFFSET,
    ROWS,
    SCALED,
    SIZE,
    START,
    needed_pixels,
    scale_of,
)
from recordfeed_engine.core.native.callbacks import ints_at
from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import cast_int, copy, load8, store8
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel, outline
from recordfeed_engine.core.native.vectors import (
    SIGNED_WHOLE,
    TILE,
    VECTOR,
    WHOLE,
    blend,
    transpose,
    transpose_to_rgb,
)

MOST_SCALE = 16  # past this, the 16-bit sums would drift from Pillow's
_TILE_BYTES = TILE * VECTOR


@inline
def room_to_resize(height: int, width: int, rows: int, columns: int, is_bicubic: bool) -> int:
    """Return the scratch bytes needed to make `rows` by `columns` from `height` by `width`."""
    filters = 64 * (height + width + rows + columns)
    tiles = 2 * (width // TILE + 2) * _TILE_BYTES
    return filters + tiles + is_bicubic * 3 * columns * (height + 1) + 2 * VECTOR


@inline
def _weight(distance: float, width: float, is_bicubic: bool) -> float:
    """Return the filter's height, at any scale. Its first zero lies `width` from its centre."""
    if not is_bicubic:
        return max(width - abs(distance), 0.0)
    x = min(abs(distance) / width, 2.0)
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2


@outline
def _make_filters(
    axis: Ints, shrink: int, is_bicubic: bool, scratch: MutableBytes
) -> tuple[Ints, int]:
    """Write an axis's filters at the start of `scratch`. Return them, and each one's length."""
    scale, (start, stop) = scale_of(axis, shrink), needed_pixels(axis, shrink, is_bicubic)
    origin, remainder = divmod(axis[START], shrink)
    width = max(scale, 1.0)
    reach = (1 + is_bicubic) * width
    taps = 1 if scale == 1 else min(math.ceil(2 * reach), stop - start)
    outputs = min(axis[SIZE], axis[SCALED])
    filters = ints_at(address_of(scratch), len(scratch) // 8)[: outputs * (1 + taps)]
    for output in range(outputs):
        centre = remainder / shrink + (max(axis[OFFSET], 0) + output + 0.5) * scale
        first = origin + cast_int(centre if scale == 1 else centre - reach + 0.5)
        first = max(min(first, stop - taps), start)
        distance, own = first - origin + 0.5 - centre, filters[output * (1 + taps) :]
        own[0], total = first - start, 0.0
        for tap in range(taps):
            total += _weight(distance + tap, width, is_bicubic)
        running, given, unit = 0.0, 0, (SIGNED_WHOLE if is_bicubic else WHOLE) / total
        for tap in range(taps):  # rounding the running sum makes the weights add up exactly
            running += _weight(distance + tap, width, is_bicubic)
            own[1 + tap] = math.floor(running * unit + 0.5) - given
            given += own[1 + tap]
    return filters, 1 + taps


@inline
def _filter(filters: tuple[Ints, int], output: int) -> tuple[int, Ints]:
    """Return the first pixel that this output is made from, and the weights."""
    table, length = filters
    return table[output * length], table[output * length + 1 :][: length - 1]


@inline
def _blend_rows(
    out: MutableBytes, source: Bytes, at: int, stride: int, weights: Ints, is_bicubic: bool
) -> None:
    """A last vector that is not full is moved back, so that it reads nothing past the row."""
    for start in range(0, len(out), VECTOR):
        start = min(start, len(out) - VECTOR)
        blend(out, start, source, at + start, stride, weights, is_bicubic)


@inline
def _blend_columns(
    out: MutableBytes,
    stride: int,
    height: int,
    columns: Bytes,
    filters: tuple[Ints, int],
    flip: bool,
    is_bicubic: bool,
    scratch: MutableBytes,
) -> None:
    """Write `height` rows, at most eight. `columns` has a vector of them for each source column."""
    width, tile, edge = len(filters[0]) // filters[1], scratch[:_TILE_BYTES], scratch[_TILE_BYTES:]
    for left in range(0, width, TILE):
        count = min(TILE, width - left)
        for step in range(count):
            first, weights = _filter(filters, width - 1 - left - step if flip else left + step)
            blend(tile, step * VECTOR, columns, first * VECTOR, VECTOR, weights, is_bicubic)
        if count == height == TILE:
            transpose_to_rgb(out, 3 * left, stride, tile, 0, VECTOR)
        else:
            transpose_to_rgb(edge, 0, VECTOR, tile, 0, VECTOR)
            for row in range(height):
                copy(out, row * stride + 3 * left, edge, row * VECTOR, 3 * count)


@inline
def _first_covered_byte(cut: Ints, stride: int) -> int:
    """Return where the image starts in its output, inside any black border."""
    down, across = cut[ROWS:], cut[COLUMNS:]
    top, left = max(-down[OFFSET], 0), max(-across[OFFSET], 0)
    if cut[FLIP]:
        left = across[SIZE] - left - min(across[SIZE], across[SCALED])
    return cast_int(top * stride + 3 * left)


@outline
def _drop_fourth_bytes(out: MutableBytes, source: Bytes, pixels: int) -> None:
    for pixel in range(pixels):
        for channel in range(3):
            store8(out, 3 * pixel + channel, load8(source, 4 * pixel + channel))


@outline
def resize_part(
    source: Bytes,
    stride: int,
    source_left: int,
    cut: Ints,
    shrink: int,
    is_bicubic: bool,
    scratch: MutableBytes,
    out: MutableBytes,
    out_stride: int,
) -> None:
    """Resize and mirror an image into `out`, and leave any black border as it is.

    `source` starts at the first row that the cut needs, and at the column `source_left`. Its rows
    are at least a vector long. `scratch` starts at a multiple of 8 bytes.
    """
    down, across = cut[ROWS:], cut[COLUMNS:]
    first_row, stop_row = needed_pixels(down, shrink, is_bicubic)
    first_column, stop_column = needed_pixels(across, shrink, is_bicubic)
    height, width = min(down[SIZE], down[SCALED]), min(across[SIZE], across[SCALED])
    out = out[_first_covered_byte(cut, out_stride) :]
    if shrink == scale_of(down, shrink) == scale_of(across, shrink) == 1 and not cut[FLIP]:
        for row in range(height):
            at = row * stride + 4 * (first_column - source_left)
            _drop_fourth_bytes(out[row * out_stride :], source[at:], width)
        return

    row_filters = _make_filters(down, shrink, is_bicubic, scratch)
    scratch = scratch[8 * len(row_filters[0]) :]
    column_filters = _make_filters(across, shrink, is_bicubic, scratch)
    scratch = scratch[8 * len(column_filters[0]) :]

    size = max(4 * (stop_column - first_column), VECTOR)  # the bytes that are taken from each row
    left = min(4 * (first_column - source_left), stride - size)
    line = ((stop_column - first_column) // TILE + 1) * VECTOR
    rows, columns, tiles = scratch, scratch[TILE * line :], scratch[2 * TILE * line :]
    needed_columns = columns[(4 * (first_column - source_left) - left) * TILE :]

    # Blending rows first is quicker, as it leaves fewer to turn over. But the bicubic filter
    # overshoots and is clipped after each pass, so its passes must come in Pillow's order.
    lost_rows, lost_columns = down[LENGTH] - down[SCALED], across[LENGTH] - across[SCALED]
    columns_first = is_bicubic and lost_rows <= max(2 * lost_columns, 0)
    target, target_stride, target_height = out, out_stride, height
    if columns_first:
        target, target_stride = tiles[2 * _TILE_BYTES :], 3 * width
        target_height = stop_row - first_row
    for top in range(0, target_height, TILE):
        count = min(TILE, target_height - top)
        for row in range(count):
            if columns_first:
                copy(rows, row * line, source, (top + row) * stride + left, size)
            else:
                first, weights = _filter(row_filters, top + row)
                at = first * stride + left
                _blend_rows(rows[row * line :][:size], source, at, stride, weights, is_bicubic)
        for at in range(0, size, VECTOR):
            transpose(columns, at * TILE, VECTOR, rows, at, line)
        band, flip = target[top * target_stride :], cut[FLIP] != 0
        _blend_columns(
            band, target_stride, count, needed_columns, column_filters, flip, is_bicubic, tiles
        )
    if columns_first:
        blended = target[target_height * target_stride + VECTOR :][: max(3 * width, VECTOR)]
        for row in range(height):
            first, weights = _filter(row_filters, row)
            _blend_rows(blended, target, first * target_stride, target_stride, weights, is_bicubic)
            copy(out, row * out_stride, blended, 0, 3 * width)


@kernel
def resize_rgb(
    source: Bytes,
    stride: int,
    source_left: int,
    cut: Ints,
    is_bicubic: bool,
    scratch: MutableBytes,
    out: MutableBytes,
) -> None:
    """Call `resize_part` for an image that was decoded at its full size."""
    out_stride = 3 * cut[COLUMNS + SIZE]
    resize_part(source, stride, source_left, cut, cast_int(1), is_bicubic, scratch, out, out_stride)
