"""Pillow's antialiased bilinear filter, for pixels of four bytes that are written as three.

Eight output rows are blended at a time and turned on their side, so that columns are blended as
whole vectors too. A table of filters has a row for each output: the first of the pixels that it is
made from, and then their weights.
"""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import cast_int, copy
from recordfeed_engine.core.native.jit import (
    Bytes,
    Ints,
    MutableBytes,
    Table,
    inline,
    kernel,
    outline,
)
from recordfeed_engine.core.native.vectors import (
    TILE,
    VECTOR,
    WHOLE,
    blend,
    transpose,
    transpose_to_rgb,
)

# An axis: LENGTH stored pixels become SCALED, which are wanted from OFFSET. They are made from HELD
# stored ones from FIRST, which lie in the source after SKIPPED others.
LENGTH, SCALED, OFFSET, FIRST, HELD, SKIPPED = range(6)
_TILE_BYTES = TILE * VECTOR


def scratch_bytes(held_columns: int) -> int:
    return 2 * (held_columns // TILE + 2) * _TILE_BYTES


@outline
def _fill_filters(axis: Ints, filters: Table) -> None:
    scale, taps = axis[LENGTH] / axis[SCALED], filters.shape[1] - 1
    reach = max(scale, 1.0)
    for output in range(len(filters)):
        centre = (axis[OFFSET] + output + 0.5) * scale
        first = cast_int(centre - reach + 0.5) - axis[FIRST]
        first = filters[output, 0] = max(min(first, axis[HELD] - taps), 0)
        distance = axis[FIRST] + first + 0.5 - centre
        total = 0.0
        for tap in range(taps):
            total += max(reach - abs(distance + tap), 0.0)
        running, given, unit = 0.0, 0, WHOLE / total
        for tap in range(taps):  # rounding the running sum makes the weights add up exactly
            running += max(reach - abs(distance + tap), 0.0)
            filters[output, 1 + tap] = cast_int(running * unit + 0.5) - given
            given += filters[output, 1 + tap]


@inline
def _blend_row(row: MutableBytes, source: Bytes, at: int, stride: int, weights: Ints) -> None:
    """A last vector that is not full is moved back, so that it reads nothing past the row."""
    for start in range(0, len(row), VECTOR):
        start = min(start, len(row) - VECTOR)
        blend(row, start, source, at + start, stride, weights)


@inline
def _blend_columns(
    out: MutableBytes, columns: Bytes, filters: Table, flip: bool, scratch: MutableBytes
) -> None:
    """`out` is up to eight whole rows, and `columns` has a vector of them for each held column."""
    width, tile, edge = len(filters), scratch[:_TILE_BYTES], scratch[_TILE_BYTES:]
    stride = 3 * width
    height = len(out) // stride
    for left in range(0, width, TILE):
        count = min(TILE, width - left)
        for step in range(count):
            own = filters[width - 1 - left - step if flip else left + step]
            blend(tile, step * VECTOR, columns, own[0] * VECTOR, VECTOR, own[1:])
        if count == height == TILE:
            transpose_to_rgb(out, 3 * left, stride, tile, 0, VECTOR)
        else:
            transpose_to_rgb(edge, 0, VECTOR, tile, 0, VECTOR)
            for row in range(height):
                copy(out, row * stride + 3 * left, edge, row * VECTOR, 3 * count)


@kernel
def resize_rgb(
    source: Bytes,
    stride: int,
    axes: Table,
    row_filters: Table,
    column_filters: Table,
    flip: bool,
    scratch: MutableBytes,
    out: MutableBytes,
) -> None:
    """`axes` are the rows and then the columns. The source's rows are at least a vector long."""
    down, across = axes[0], axes[1]
    _fill_filters(down, row_filters)
    _fill_filters(across, column_filters)
    size = max(4 * across[HELD], VECTOR)  # the bytes that are blended in each row
    left = min(4 * across[SKIPPED], stride - size)
    line = (across[HELD] // TILE + 1) * VECTOR
    rows, columns = scratch[: TILE * line], scratch[TILE * line : 2 * TILE * line]
    held_columns = columns[(4 * across[SKIPPED] - left) * TILE :]
    height, out_stride = len(row_filters), 3 * len(column_filters)
    for top in range(0, height, TILE):
        for row in range(min(TILE, height - top)):
            own = row_filters[top + row]
            at = (down[SKIPPED] + own[0]) * stride + left
            _blend_row(rows[row * line : row * line + size], source, at, stride, own[1:])
        for at in range(0, size, VECTOR):
            transpose(columns, at * TILE, VECTOR, rows, at, line)
        band = out[top * out_stride : (top + TILE) * out_stride]
        _blend_columns(band, held_columns, column_filters, flip, scratch[2 * TILE * line :])
