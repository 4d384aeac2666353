"""The libjpeg-turbo that Pillow has loaded, called directly so that only a crop is decoded.

That Pillow carries it is packaging, not a promise, so it is used only if it agrees with Pillow.
"""

import ctypes
import io
import logging
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from PIL import Image, _imaging

from recordfeed_engine.batch.decoding.headers import Header, broken
from recordfeed_engine.batch.decoding.libjpeg_kernels import (
    COUNT,
    FIRST,
    FUNCTIONS,
    Decompressor,
    ErrorManager,
    State,
    read_jpeg,
)
from recordfeed_engine.batch.decoding.resizing import Window

log = logging.getLogger("recordfeed")

_STRUCT_SIZES = {62: 632, 80: 656}  # by the interface's version; the library checks both
_RGBA, _CMYK = 12, 4  # of J_COLOR_SPACE
_MARGIN = 4  # columns on each side, so that colours are interpolated as in the whole image
_WIDEST_BLOCK = 32
_MESSAGE_BYTES = 200
# libjpeg only warns of these, and goes on with made-up pixels.
_DAMAGE = (b"data: bad", b"premature end", b"Premature end", b"instead of RST", b"progression")

# An error handler must not return, so each call goes through `guard`, to which `fail` jumps back.
_GUARD = f"""
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
@is_damage = global [256 x i8] zeroinitializer

define i64 @guard(ptr %function, ptr %decompressor, i64 %first, i64 %second) {{
  %place = alloca [1024 x i8], align 16
  %client_data = getelementptr i8, ptr %decompressor, i64 {Decompressor.client_data.offset}
  store ptr %place, ptr %client_data
  %jumps = call i32 @_setjmp(ptr %place) returns_twice
  %has_failed = icmp ne i32 %jumps, 0
  br i1 %has_failed, label %failed, label %attempt
attempt:
  %result = call i32 %function(ptr %decompressor, i64 %first, i64 %second)
  %not_negative = zext i32 %result to i64
  ret i64 %not_negative
failed:
  ret i64 -1
}}

define void @fail(ptr %decompressor) {{
  %client_data = getelementptr i8, ptr %decompressor, i64 {Decompressor.client_data.offset}
  %place = load ptr, ptr %client_data
  call void @_longjmp(ptr %place, i32 1)
  unreachable
}}

define void @on_message(ptr %decompressor, i32 %level) {{
  %errors = load ptr, ptr %decompressor
  %msg_code = getelementptr i8, ptr %errors, i64 {ErrorManager.msg_code.offset}
  %code = load i8, ptr %msg_code
  %index = zext i8 %code to i64
  %flag = getelementptr i8, ptr @is_damage, i64 %index
  %is_damage = load i1, ptr %flag
  br i1 %is_damage, label %damaged, label %harmless
damaged:
  call void @fail(ptr %decompressor)
  unreachable
harmless:
  ret void
}}
"""


class Libjpeg:
    def __init__(self) -> None:
        # Through Pillow's own handle, the loader finds the copy that Pillow is linked to.
        linked = ctypes.CDLL(_imaging.__file__)
        major, minor = _imaging.jpeglib_version.split(".")
        version = 10 * int(major) + int(minor)
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        self._code = llvm.create_mcjit_compiler(llvm.parse_assembly(_GUARD), machine)
        self._code.finalize_object()
        functions = [ctypes.cast(linked[f"jpeg_{name}"], ctypes.c_void_p) for name in FUNCTIONS]
        addresses = [self._code.get_function_address("guard"), *(f.value for f in functions)]
        self._library = np.array([*addresses, version, _STRUCT_SIZES[version]], np.int64)

        state = State()
        errors = state.errors
        linked.jpeg_std_error(ctypes.byref(errors))
        errors.error_exit = self._code.get_function_address("fail")
        errors.emit_message = self._code.get_function_address("on_message")
        flags = (ctypes.c_bool * 256).from_address(self._code.get_global_value_address("is_damage"))
        for code, text in enumerate(errors.message_table[: errors.last_message + 1]):
            flags[code] = any(words in text for words in _DAMAGE)
        self._new_state = np.frombuffer(bytes(state), np.uint8)
        self._describe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(
            errors.format_message
        )

    def read(self, encoded: memoryview, header: Header, rows: slice, columns: slice) -> Window:
        """At least these pixels, as RGBA, or as inverted CMYK if the image is that."""
        left, right = max(columns.start - _MARGIN, 0), min(columns.stop + _MARGIN, header.width)
        height, state = rows.stop - rows.start, self._new_state.copy()
        axes = np.array([(header.height, rows.start, height), (header.width, left, right - left)])
        out = np.empty(4 * height * min(right - left + _WIDEST_BLOCK, header.width), np.uint8)
        stored, colours = np.frombuffer(encoded, np.uint8), _CMYK if header.is_cmyk else _RGBA
        if not read_jpeg(self._library, state, stored, axes, colours, out):
            message = ctypes.create_string_buffer(_MESSAGE_BYTES)
            self._describe(state.ctypes.data, message)
            raise broken("JPEG", message.value.decode(errors="replace"))
        left, width = axes.item(1, FIRST), axes.item(1, COUNT)
        return Window(out[: 4 * height * width].reshape(height, width, 4), rows.start, left)


@cache
def checked_libjpeg() -> Libjpeg | None:
    """None where Pillow must decode whole images instead, which gives the same pixels."""
    try:
        library = Libjpeg()
        _check(library)
    except Exception as failure:
        log.warning("JPEGs are decoded whole, which is slower: %r", failure)
        return None
    return library


def _check(library: Libjpeg) -> None:
    header, rows, columns = Header("JPEG", 61, 83), slice(19, 50), slice(37, 70)
    noise = np.random.default_rng(0).integers(0, 256, (header.height, header.width, 3), np.uint8)
    Image.fromarray(noise).save(encoded := io.BytesIO(), "JPEG")
    found = library.read(encoded.getbuffer(), header, rows, columns).part(rows, columns)
    if not np.array_equal(found[..., :3], np.asarray(Image.open(encoded))[rows, columns]):
        raise ValueError("libjpeg's crop differs from Pillow's")
