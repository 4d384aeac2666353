"""Decodes part of a JPEG through libjpeg-turbo's public functions, without the GIL."""

from __future__ import annotations

import ctypes

from recordfeed_engine.core.native.foreign import address_of, call
from recordfeed_engine.core.native.intrinsics import load32, store32, store64
from recordfeed_engine.core.native.jit import (
    Bytes,
    Ints,
    MutableBytes,
    Table,
    inline,
    kernel,
    outline,
)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class ErrorManager(ctypes.Structure):
    """jpeglib.h's jpeg_error_mgr."""

    _fields_ = [
        *_fields(ctypes.c_void_p, "error_exit emit_message output_message format_message reset"),
        ("msg_code", ctypes.c_int),
        ("msg_parm", ctypes.c_char * 80),
        ("trace_level", ctypes.c_int),
        ("num_warnings", ctypes.c_long),
        ("message_table", ctypes.POINTER(ctypes.c_char_p)),
        ("last_message", ctypes.c_int),
        ("addon_message_table", ctypes.c_void_p),
        *_fields(ctypes.c_int, "first_addon_message last_addon_message"),
    ]


class Decompressor(ctypes.Structure):
    """The start of jpeg_decompress_struct, which all versions share, and room for the rest."""

    _fields_ = [
        *_fields(ctypes.c_void_p, "err mem progress client_data"),
        *_fields(ctypes.c_int, "is_decompressor global_state"),
        ("src", ctypes.c_void_p),
        *_fields(ctypes.c_uint, "image_width image_height"),
        *_fields(ctypes.c_int, "num_components jpeg_color_space out_color_space"),
        ("rest", ctypes.c_char * 956),
    ]


class State(ctypes.Structure):
    """All that one call needs. The last three are arguments that are passed by address."""

    _fields_ = [
        ("decompressor", Decompressor),
        ("errors", ErrorManager),
        *_fields(ctypes.c_uint, "left width"),
        ("row", ctypes.c_void_p),
    ]


# A library is the addresses of the guard and of these functions, then two numbers.
FUNCTIONS = (
    *("CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_GUARD, _CREATE, _SOURCE, _HEADER, _START, _CROP, _SKIP, _READ, _DESTROY = range(9)
_VERSION, _STRUCT_SIZE = 9, 10
# An axis of the stored image: its SIDE, and COUNT pixels from FIRST that are wanted.
SIDE, FIRST, COUNT = range(3)
FAILED = -1

_ERRORS, _LEFT, _WIDTH, _ROW = (
    getattr(State, name).offset for name in ("errors", "left", "width", "row")
)
_ERR, _IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE = (
    getattr(Decompressor, name).offset
    for name in ("err", "image_width", "image_height", "out_color_space")
)


@inline
def _jpeg(library: Ints, function: int, state: Bytes, first: int, second: int) -> int:
    """FAILED if the library reports an error."""
    return call(library[_GUARD], library[function], address_of(state), first, second)


@outline
def _read(
    library: Ints, state: MutableBytes, encoded: Bytes, axes: Table, colours: int, out: MutableBytes
) -> bool:
    rows, columns, base = axes[0], axes[1], address_of(state)
    if (
        _jpeg(library, _SOURCE, state, address_of(encoded), len(encoded)) == FAILED
        or _jpeg(library, _HEADER, state, 1, 0) == FAILED
        or load32(state, _IMAGE_HEIGHT) != rows[SIDE]
        or load32(state, _IMAGE_WIDTH) != columns[SIDE]
    ):
        return False
    store32(state, _OUT_COLOR_SPACE, colours)
    store32(state, _LEFT, columns[FIRST])
    store32(state, _WIDTH, columns[COUNT])
    if (
        _jpeg(library, _START, state, 0, 0) == FAILED
        or _jpeg(library, _CROP, state, base + _LEFT, base + _WIDTH) == FAILED
        or _jpeg(library, _SKIP, state, rows[FIRST], 0) != rows[FIRST]
    ):
        return False
    columns[FIRST], columns[COUNT] = load32(state, _LEFT), load32(state, _WIDTH)
    stride = 4 * columns[COUNT]
    if rows[COUNT] * stride > len(out):
        return False
    for row in range(rows[COUNT]):
        store64(state, _ROW, address_of(out) + row * stride)
        if _jpeg(library, _READ, state, base + _ROW, 1) != 1:
            return False
    return True


@kernel
def read_jpeg(
    library: Ints, state: MutableBytes, encoded: Bytes, axes: Table, colours: int, out: MutableBytes
) -> bool:
    """`axes` are the rows and then the columns, which are widened to start at a block's edge.

    Pixels take four bytes. Each image gets a new decompressor, so it inherits no tables.
    """
    store64(state, _ERR, address_of(state) + _ERRORS)
    if _jpeg(library, _CREATE, state, library[_VERSION], library[_STRUCT_SIZE]) == FAILED:
        return False
    done = _read(library, state, encoded, axes, colours, out)
    _jpeg(library, _DESTROY, state, 0, 0)
    return done
