"""Decodes and resizes a batch's ordinary JPEGs. Several threads run this on one batch at once."""

from __future__ import annotations

from recordfeed_engine.batch.decoding.jpeg_kernels import HEIGHT, WIDTH
from recordfeed_engine.batch.decoding.libjpeg_kernels import SOUND, read_part
from recordfeed_engine.batch.decoding.recipe_kernels import (
    COLUMNS,
    ROWS,
    SIZE,
    needed_pixels,
    scale_of,
)
from recordfeed_engine.batch.decoding.resize_kernels import MOST_SCALE, resize_part, room_to_resize
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from recordfeed_engine.core.native.words import take_number

# What all the threads share: the next place in the queue, the options, and the output's layout.
_NEXT, _DRAFT, _BICUBIC, _IMAGE_BYTES, _ROW_BYTES = range(5)
# A row of the queue: the image's place in the batch, where its bytes are, and whether it is done.
INDEX, _START, _SIZE, IS_DONE = range(4)
_MOST_SHRINK = 8
_LEAST_DRAFT_SCALE = 2


@inline
def _draft_shrink(cut: Ints) -> int:
    """Return the most that libjpeg may shrink the image while it stays twice the size wanted."""
    shrink = _MOST_SHRINK
    while shrink > 1:
        if min(scale_of(cut[ROWS:], shrink), scale_of(cut[COLUMNS:], shrink)) >= _LEAST_DRAFT_SCALE:
            break
        shrink //= 2
    return shrink


@inline
def _decode_photo(
    library: Ints,
    state: MutableBytes,
    encoded: Bytes,
    facts: Ints,
    cut: Ints,
    shared: Ints,
    scratch: MutableBytes,
    out: MutableBytes,
) -> bool:
    down, across, is_bicubic = cut[ROWS:], cut[COLUMNS:], shared[_BICUBIC] != 0
    shrink = _draft_shrink(cut) if shared[_DRAFT] else 1
    if max(scale_of(down, shrink), scale_of(across, shrink)) > MOST_SCALE:
        return False
    pixels_at = room_to_resize(facts[HEIGHT], facts[WIDTH], down[SIZE], across[SIZE], is_bicubic)
    # When a row's address is a multiple of 16, libjpeg bypasses the CPU's cache to write it, and
    # resizing must then fetch it from memory. So every row starts 4 bytes after such an address.
    pixels = scratch[pixels_at // 16 * 16 + 20 :]
    rows, columns = (
        needed_pixels(down, shrink, is_bicubic),
        needed_pixels(across, shrink, is_bicubic),
    )
    outcome, left, stride = read_part(library, state, encoded, facts, shrink, rows, columns, pixels)
    if outcome != SOUND:
        return False
    resize_part(pixels, stride, left, cut, shrink, is_bicubic, scratch, out, shared[_ROW_BYTES])
    return True


@kernel
def decode_queue(
    library: Ints,
    state: MutableBytes,
    data: Bytes,
    facts: Table,
    cuts: Table,
    queue: Table,
    first: int,
    shared: Ints,
    scratch: MutableBytes,
    out: MutableBytes,
) -> None:
    """Decode the photo at place `first` in the queue, then those that no other thread has taken.

    A photo that is damaged, or shrinks too much for the resizing kernel, is not marked as done.
    """
    place = first
    while place < len(queue):
        photo, index = queue[place], queue[place, INDEX]
        encoded = data[photo[_START] :][: photo[_SIZE]]
        target = out[index * shared[_IMAGE_BYTES] :][: shared[_IMAGE_BYTES]]
        photo[IS_DONE] = _decode_photo(
            library, state, encoded, facts[index], cuts[index], shared, scratch, target
        )
        place = take_number(shared[_NEXT:])
