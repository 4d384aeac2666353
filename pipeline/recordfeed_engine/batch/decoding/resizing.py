"""Resizes and mirrors the decoded part of an image into its place in the batch."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from recordfeed_engine.batch.decoding import resize_kernels
from recordfeed_engine.batch.decoding.recipe import Axis, Cut, Interpolation
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.native.vectors import TILE
from recordfeed_engine.core.native.words import in_python
from recordfeed_engine.core.tensors.types import Array

_MOST_STEPS_RETRACED = 1 << 16  # before a crop, so that a very long image stays cheap


class Window(NamedTuple):
    """Pixels as `[height, width, channels]`, and where they lie in the stored image.

    RGB may come with a fourth channel, which is dropped.
    """

    pixels: Array
    top: int
    left: int
    is_damaged: bool = False  # whether the decoder had to make some of them up

    def part(self, rows: slice, columns: slice) -> Array:
        pixels = self.pixels[rows.start - self.top : rows.stop - self.top]
        return pixels[:, columns.start - self.left : columns.stop - self.left]


def resize_into(out: Array, window: Window, cut: Cut, interpolation: Interpolation) -> None:
    """The window holds at least what the cut needs, and the cut has no black in it."""
    rows, columns = cut.rows, cut.columns
    is_rgb, is_scaled = out.shape[2] == 3, not rows.scale == columns.scale == 1
    if is_scaled:
        is_moderate = max(rows.scale, columns.scale) <= resize_kernels.MOST_SCALE
        suits_kernel = interpolation != "nearest" and is_moderate
    else:  # numpy is slow to move pixels three bytes at a time
        suits_kernel = cut.flip or window.pixels.shape[2] == 4
    if is_rgb and suits_kernel:
        _resize_rgb(out, window, cut, interpolation)
        return
    if not is_scaled:
        pixels = window.part(*cut.needed(interpolation))
    elif interpolation == "nearest":
        is_16_bit = out.itemsize == 2
        pixels = window.pixels.take(_nearest(rows, is_16_bit) - window.top, axis=0)
        pixels = pixels.take(_nearest(columns, is_16_bit) - window.left, axis=1)
    else:
        pixels = _resized_by_pillow(window, cut, interpolation, is_rgb)
    out[...] = pixels[:, :: -1 if cut.flip else 1, : out.shape[2]]


def _resize_rgb(out: Array, window: Window, cut: Cut, interpolation: Interpolation) -> None:
    rows, columns = cut.needed(interpolation)
    if window.pixels.shape[2] == 3:
        window = _with_fourth_channel(window, rows, columns)
    pixels = window.pixels[rows.start - window.top :]
    if pixels.shape[1] < TILE:
        pixels = np.pad(pixels, [(0, 0), (0, TILE - pixels.shape[1]), (0, 0)])
    is_bicubic = interpolation == "bicubic"
    room = in_python(resize_kernels.room_to_resize)(*pixels.shape[:2], *out.shape[:2], is_bicubic)
    source, scratch = (pixels.ravel(), 4 * pixels.shape[1], window.left), np.empty(room, np.uint8)
    resize_kernels.resize_rgb(*source, cut.as_row(), is_bicubic, scratch, out.reshape(-1))


def _with_fourth_channel(window: Window, rows: slice, columns: slice) -> Window:
    pixels = window.part(rows, columns)
    wide = np.frombuffer(Image.fromarray(pixels).tobytes("raw", "RGBX"), np.uint8)
    return Window(wide.reshape(*pixels.shape[:2], 4), rows.start, columns.start)


def _nearest(axis: Axis, is_16_bit: bool) -> Ints:
    """Return the stored pixels that Pillow picks. Rounding decides the ties, so this computes as
    Pillow does: it multiplies for 16-bit images, and adds step by step for the others."""
    if is_16_bit:
        centres = np.arange(axis.offset, axis.offset + axis.size) + 0.5
        return axis.start + (centres * axis.scale).astype(np.int64)
    skipped = max(axis.offset - _MOST_STEPS_RETRACED, 0)
    steps = np.full(axis.offset - skipped + axis.size, axis.scale)
    steps[0] *= skipped + 0.5
    picked: Ints = steps.cumsum()[-axis.size :].astype(np.int64)
    return axis.start + picked


def _resized_by_pillow(
    window: Window, cut: Cut, interpolation: Interpolation, is_rgb: bool
) -> Array:
    rows, columns = cut.rows, cut.columns
    needed_rows, needed_columns = cut.needed(interpolation)
    pixels = np.ascontiguousarray(window.part(needed_rows, needed_columns))
    if is_rgb and pixels.shape[2] == 4:
        picture = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
    else:
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    (top, bottom), (left, right) = _edges(rows, needed_rows), _edges(columns, needed_columns)
    size, box = (columns.size, rows.size), (left, top, right, bottom)
    resized = picture.resize(size, Image.Resampling[interpolation.upper()], box)
    return np.asarray(resized).reshape(rows.size, columns.size, -1)


def _edges(axis: Axis, needed: slice) -> tuple[float, float]:
    """Return where the delivered part starts and stops, counted from the first needed pixel."""
    start = axis.offset * axis.scale - (needed.start - axis.start)
    return start, min(start + axis.size * axis.scale, needed.stop - needed.start)
