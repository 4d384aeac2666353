"""Decodes part of a JPEG through libjpeg-turbo's functions, without the GIL."""

from __future__ import annotations

import ctypes

from recordfeed_engine.batch.decoding.huffman_kernels import (
    HUFFMAN_STATE_END,
    OVERRUN_BYTES,
    has_given_up,
    has_met_bad_code,
    replace_huffman_decoder,
    reset_huffman_decoder,
)
from recordfeed_engine.batch.decoding.jpeg_kernels import COMPONENTS, HEIGHT, SCANS, WIDTH
from recordfeed_engine.core.native.foreign import address_of, call
from recordfeed_engine.core.native.intrinsics import cast_int, load32, load64, store32, store64
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline, kernel, outline
from recordfeed_engine.core.native.jpeglib import Decompressor, ErrorManager, offsets
from recordfeed_engine.core.native.vectors import TILE, VECTOR


class State(ctypes.Structure):
    """All that one thread needs to decode. The last three are arguments passed by address."""

    _fields_ = [
        ("decompressor", Decompressor),
        ("huffman", ctypes.c_char * (HUFFMAN_STATE_END - ctypes.sizeof(Decompressor))),
        ("errors", ErrorManager),
        ("left", ctypes.c_uint),
        ("width", ctypes.c_uint),
        ("row", ctypes.c_void_p),
    ]


# A `library` holds the addresses of the guard and of these functions, then the interface's version,
# the size of its decompressor, and whether our own Huffman decoder may be put into it.
FUNCTIONS = (
    *("CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_GUARD, _CREATE, _SOURCE, _HEADER, _START, _CROP, _SKIP, _READ, _DESTROY = range(9)
_VERSION, _STRUCT_SIZE, OWN_HUFFMAN = 9, 10, 11
_ERROR = -1  # what the guard returns when libjpeg reports an error

BROKEN, DAMAGED, SOUND = range(3)  # a damaged JPEG has pixels, but libjpeg made some of them up
_RGBA, _CMYK = 12, 4  # of J_COLOR_SPACE
# Columns that are decoded on each side of the crop, so that its pixels are those of the whole
# image. Colours are interpolated from their neighbours. If a progressive image lacks some scans,
# its blocks are also smoothed with the two on each side, each of which may be 32 pixels wide.
_MARGIN, _PROGRESSIVE_MARGIN = 4, 68

_ERRORS, _LEFT, _WIDTH, _ROW = offsets(State, "errors left width row")
_DAMAGE_SEEN = _ERRORS + ErrorManager.num_warnings.offset
_ERR, _IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE, _SCALE_NUM, _SCALE_DENOM, _COEF_BITS = offsets(
    Decompressor, "err image_width image_height out_color_space scale_num scale_denom coef_bits"
)
_OUTPUT_WIDTH = Decompressor.output_width.offset


@inline
def room_to_read(stored_bytes: int, rows: int, width: int) -> int:
    """Return the bytes that `read_part` needs for this many rows of an image of this width."""
    return 4 * rows * (width + TILE) + stored_bytes + OVERRUN_BYTES


@inline
def _jpeg(library: Ints, function: int, state: Bytes, first: int, second: int) -> int:
    return call(library[_GUARD], library[function], address_of(state), first, second)


@inline
def _start(library: Ints, state: MutableBytes, encoded: Bytes, facts: Ints, shrink: int) -> bool:
    """Read the header, check that it agrees with the survey's facts, and start to decompress."""
    if (
        _jpeg(library, _SOURCE, state, address_of(encoded), len(encoded)) == _ERROR
        or _jpeg(library, _HEADER, state, 1, 0) == _ERROR
        or load32(state, _IMAGE_HEIGHT) != facts[HEIGHT]
        or load32(state, _IMAGE_WIDTH) != facts[WIDTH]
    ):
        return False
    store32(state, _OUT_COLOR_SPACE, _CMYK if facts[COMPONENTS] == 4 else _RGBA)
    store32(state, _SCALE_NUM, 1)
    store32(state, _SCALE_DENOM, shrink)
    return _jpeg(library, _START, state, 0, 0) != _ERROR


@inline
def _crop_columns(library: Ints, state: MutableBytes, columns: tuple[int, int]) -> bool:
    """Leaves in the state the columns that will be decoded, which start at a block's edge."""
    margin = _PROGRESSIVE_MARGIN if load64(state, _COEF_BITS) else _MARGIN
    left, right = (
        max(columns[0] - margin, 0),
        min(columns[1] + margin, load32(state, _OUTPUT_WIDTH)),
    )
    store32(state, _LEFT, left)
    store32(state, _WIDTH, right - left)
    base = address_of(state)
    return _jpeg(library, _CROP, state, base + _LEFT, base + _WIDTH) != _ERROR


@inline
def _read_rows(
    library: Ints, state: MutableBytes, rows: tuple[int, int], stride: int, out: MutableBytes
) -> bool:
    if (rows[1] - rows[0]) * stride > len(out) or _jpeg(library, _SKIP, state, rows[0], 0) != rows[
        0
    ]:
        return False
    for row in range(rows[1] - rows[0]):
        store64(state, _ROW, address_of(out) + row * stride)
        if _jpeg(library, _READ, state, address_of(state) + _ROW, 1) != 1 or has_given_up(state):
            return False
    return True


@outline
def read_part(
    library: Ints,
    state: MutableBytes,
    encoded: Bytes,
    facts: Ints,
    shrink: int,
    rows: tuple[int, int],
    columns: tuple[int, int],
    out: MutableBytes,
) -> tuple[int, int, int]:
    """Decode these rows, and at least these columns, of the image made `shrink` times smaller.

    Pixels take four bytes, and are RGBA or inverted CMYK. Return BROKEN, DAMAGED or SOUND, then the
    first column in `out`, and the bytes in each of its rows, which are at least a vector long.
    """
    plain_at = len(out) - len(encoded) - OVERRUN_BYTES  # the Huffman decoder's share of `out`
    own_huffman = library[OWN_HUFFMAN] != 0 and facts[SCANS] == 1
    is_damaged = False
    store64(state, _ERR, address_of(state) + _ERRORS)
    while True:
        reset_huffman_decoder(state)
        # Each image gets a new decompressor, so that it inherits no tables from the last one.
        if _jpeg(library, _CREATE, state, library[_VERSION], library[_STRUCT_SIZE]) == _ERROR:
            return BROKEN, 0, 0
        is_read = _start(library, state, encoded, facts, shrink)
        is_read = is_read and _crop_columns(library, state, columns)
        left, width = load32(state, _LEFT), load32(state, _WIDTH)
        stride = -(-width // TILE) * VECTOR
        if is_read and own_huffman:
            replace_huffman_decoder(state, encoded, left, width, out[plain_at:])
        is_read = is_read and _read_rows(library, state, rows, stride, out[:plain_at])
        _jpeg(library, _DESTROY, state, 0, 0)
        if is_read:
            return DAMAGED if is_damaged or load64(state, _DAMAGE_SEEN) else SOUND, left, stride
        if not has_given_up(state):
            return BROKEN, 0, 0
        own_huffman, is_damaged = False, has_met_bad_code(state)


@kernel
def read_jpeg(
    library: Ints, state: MutableBytes, encoded: Bytes, facts: Ints, edges: Ints, out: MutableBytes
) -> tuple[int, int, int]:
    """Call `read_part` at full size. `edges` are the top, bottom, left and right."""
    rows, columns = (edges[0], edges[1]), (edges[2], edges[3])
    return read_part(library, state, encoded, facts, cast_int(1), rows, columns, out)
