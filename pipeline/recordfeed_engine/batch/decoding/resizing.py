"""Resizes and mirrors the decoded part of an image into its place in the batch."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from recordfeed_engine.batch.decoding import resize_kernels
from recordfeed_engine.batch.decoding.recipe import Axis, Cut
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.native.vectors import TILE
from recordfeed_engine.core.tensors.types import Array

_MOST_KERNEL_SCALE = 16  # past this, the kernel's 16-bit sums would drift from Pillow's
_MOST_STEPS_RETRACED = 1 << 16  # before a crop, so that a very long image stays cheap


class Window(NamedTuple):
    """Pixels as `[height, width, channels]`, and where they lie in the stored image.

    RGB may come with a fourth channel, which is dropped.
    """

    pixels: Array
    top: int
    left: int

    def part(self, rows: slice, columns: slice) -> Array:
        pixels = self.pixels[rows.start - self.top : rows.stop - self.top]
        return pixels[:, columns.start - self.left : columns.stop - self.left]


def resize_into(out: Array, window: Window, cut: Cut, nearest: bool) -> None:
    """The window holds at least what the cut needs, and the cut has no black in it."""
    rows, columns = cut.rows, cut.columns
    is_rgb, is_scaled = out.shape[2] == 3, not rows.scale == columns.scale == 1
    if is_scaled:
        suits_kernel = not nearest and max(rows.scale, columns.scale) <= _MOST_KERNEL_SCALE
    else:  # numpy is slow to move pixels three bytes at a time
        suits_kernel = cut.flip or window.pixels.shape[2] == 4
    if is_rgb and suits_kernel:
        _resize_rgb(out, window, cut)
        return
    if not is_scaled:
        pixels = window.part(rows.needed(), columns.needed())
    elif nearest:
        is_16_bit = out.itemsize == 2
        pixels = window.pixels.take(_nearest(rows, is_16_bit) - window.top, axis=0)
        pixels = pixels.take(_nearest(columns, is_16_bit) - window.left, axis=1)
    else:
        pixels = _resized_by_pillow(window, cut, is_rgb)
    out[...] = pixels[:, :: -1 if cut.flip else 1, : out.shape[2]]


def _resize_rgb(out: Array, window: Window, cut: Cut) -> None:
    if window.pixels.shape[2] == 3:
        window = _widened(window, cut.rows.needed(), cut.columns.needed())
    pixels = window.pixels
    if pixels.shape[1] < TILE:
        pixels = np.pad(pixels, [(0, 0), (0, TILE - pixels.shape[1]), (0, 0)])
    down, row_filters = _for_kernel(cut.rows, window.top)
    across, column_filters = _for_kernel(cut.columns, window.left)
    resize_kernels.resize_rgb(
        pixels.reshape(-1),
        4 * pixels.shape[1],
        np.array([down, across]),
        row_filters,
        column_filters,
        cut.flip,
        np.empty(resize_kernels.scratch_bytes(pixels.shape[1]), np.uint8),
        out.reshape(-1),
    )


def _widened(window: Window, rows: slice, columns: slice) -> Window:
    pixels = window.part(rows, columns)
    wide = np.frombuffer(Image.fromarray(pixels).tobytes("raw", "RGBX"), np.uint8)
    return Window(wide.reshape(*pixels.shape[:2], 4), rows.start, columns.start)


def _for_kernel(axis: Axis, window_start: int) -> tuple[tuple[int, ...], Table]:
    """The axis as the kernel takes it, and room for its filters."""
    needed, scale = axis.needed(), axis.scale
    first, held = needed.start - axis.start, needed.stop - needed.start
    taps = 1 if scale == 1 else min(math.ceil(2 * max(scale, 1)), held)
    described = axis.length, axis.scaled, axis.offset, first, held, needed.start - window_start
    return described, np.empty((axis.size, 1 + taps), np.int64)


def _nearest(axis: Axis, is_16_bit: bool) -> Ints:
    """The stored pixels that Pillow picks. Rounding decides the ties, so this does as it does:
    it multiplies for 16-bit images, and adds step by step for the others."""
    if is_16_bit:
        centres = np.arange(axis.offset, axis.offset + axis.size) + 0.5
        return axis.start + (centres * axis.scale).astype(np.int64)
    skipped = max(axis.offset - _MOST_STEPS_RETRACED, 0)
    steps = np.full(axis.offset - skipped + axis.size, axis.scale)
    steps[0] *= skipped + 0.5
    picked: Ints = steps.cumsum()[-axis.size :].astype(np.int64)
    return axis.start + picked


def _resized_by_pillow(window: Window, cut: Cut, is_rgb: bool) -> Array:
    rows, columns = cut.rows, cut.columns
    pixels = np.ascontiguousarray(window.part(rows.needed(), columns.needed()))
    if is_rgb and pixels.shape[2] == 4:
        picture = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
    else:
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    (top, bottom), (left, right) = _edges(rows), _edges(columns)
    size, box = (columns.size, rows.size), (left, top, right, bottom)
    resized = picture.resize(size, Image.Resampling.BILINEAR, box)
    return np.asarray(resized).reshape(rows.size, columns.size, -1)


def _edges(axis: Axis) -> tuple[float, float]:
    """Of what is delivered, among the pixels that it needs."""
    needed = axis.needed()
    start = axis.offset * axis.scale - (needed.start - axis.start)
    return start, min(start + axis.size * axis.scale, needed.stop - needed.start)
