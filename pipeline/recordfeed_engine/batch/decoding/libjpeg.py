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

from recordfeed_engine.batch.decoding import jpeg_kernels
from recordfeed_engine.batch.decoding.headers import broken
from recordfeed_engine.batch.decoding.libjpeg_kernels import (
    BROKEN,
    DAMAGED,
    FUNCTIONS,
    OWN_HUFFMAN,
    State,
    read_jpeg,
    room_to_read,
)
from recordfeed_engine.batch.decoding.resizing import Window
from recordfeed_engine.batch.decoding.values import Spans
from recordfeed_engine.core.native.jit import Ints, MutableBytes, Table
from recordfeed_engine.core.native.jpeglib import Decompressor, ErrorManager
from recordfeed_engine.core.native.words import in_python
from recordfeed_engine.core.tensors.types import Strings

log = logging.getLogger("recordfeed")

_STRUCT_SIZES = {62: 632, 80: 656}  # by the interface's version; the library checks both
_FULLY_KNOWN_VERSION = 62  # our Huffman decoder reads fields that lie elsewhere in other versions
_MESSAGE_BYTES = 200
# Words in libjpeg's warnings. After each of these, it goes on with pixels that it has made up.
_DAMAGE_WORDS = (b"data: bad", b"premature end", b"instead of RST", b"progression")
_CUT_WORDS = b"Premature end of JPEG file"
_HARMLESS, _DAMAGE, _FATAL = range(3)

# An error handler must not return, so each call goes through `guard`, to which `fail` jumps back.
# `on_message` looks up each warning's severity, and notes damage in `num_warnings`.
_GUARD = f"""
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
@severities = global [256 x i8] zeroinitializer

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
  %entry = getelementptr i8, ptr @severities, i64 %index
  %severity = load i8, ptr %entry
  switch i8 %severity, label %harmless [i8 {_DAMAGE}, label %damage i8 {_FATAL}, label %fatal]
damage:
  %num_warnings = getelementptr i8, ptr %errors, i64 {ErrorManager.num_warnings.offset}
  store i64 1, ptr %num_warnings
  ret void
fatal:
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
        own_huffman = version == _FULLY_KNOWN_VERSION
        self.library = np.array(
            [*addresses, version, _STRUCT_SIZES[version], own_huffman], np.int64
        )

        errors = ErrorManager()
        linked.jpeg_std_error(ctypes.byref(errors))
        errors.error_exit = self._code.get_function_address("fail")
        errors.emit_message = self._code.get_function_address("on_message")
        table = self._code.get_global_value_address("severities")
        severities = (ctypes.c_uint8 * 256).from_address(table)
        for code, text in enumerate(errors.message_table[: errors.last_message + 1]):
            is_damage = any(words in text for words in _DAMAGE_WORDS)
            severities[code] = _FATAL if _CUT_WORDS in text else _DAMAGE if is_damage else _HARMLESS
        self._errors = np.frombuffer(bytes(errors), np.uint8)
        self._describe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(
            errors.format_message
        )

    def new_state(self) -> MutableBytes:
        """Return a `State` for one thread. The kernels fill in all but its error manager."""
        state = np.zeros(ctypes.sizeof(State), np.uint8)
        state[State.errors.offset :][: len(self._errors)] = self._errors
        return state

    def read(self, encoded: memoryview, facts: Ints, rows: slice, columns: slice) -> Window:
        """Return at least these pixels, as RGBA, or as inverted CMYK if the image is that."""
        height, state = rows.stop - rows.start, self.new_state()
        edges = np.array([rows.start, rows.stop, columns.start, columns.stop], np.int64)
        room = in_python(room_to_read)(len(encoded), height, facts[jpeg_kernels.WIDTH])
        stored, out = np.frombuffer(encoded, np.uint8), np.empty(room, np.uint8)
        outcome, left, stride = read_jpeg(self.library, state, stored, facts, edges, out)
        if outcome == BROKEN:
            message = ctypes.create_string_buffer(_MESSAGE_BYTES)
            self._describe(state.ctypes.data, message)
            raise broken("JPEG", message.value.decode(errors="replace"))
        pixels = out[: height * stride].reshape(height, -1, 4)
        return Window(pixels, rows.start, left, is_damaged=outcome == DAMAGED)


def survey_jpegs(spans: Spans) -> Table:
    """Return a row of jpeg_kernels' facts for each string. It is all zeros for other formats."""
    facts = np.zeros((len(spans), jpeg_kernels.FACTS), np.int64)
    jpeg_kernels.survey_jpegs(spans.data, spans.starts, spans.sizes, facts)
    return facts


@cache
def checked_libjpeg() -> Libjpeg | None:
    """Return None where Pillow must decode whole images instead, which gives the same pixels."""
    try:
        libjpeg = Libjpeg()
        if not _agrees_with_pillow(libjpeg):
            libjpeg.library[OWN_HUFFMAN] = False
            if not _agrees_with_pillow(libjpeg):
                raise ValueError("libjpeg's crop differs from Pillow's")
            log.warning("JPEGs are decoded with libjpeg's own Huffman decoder, which is slower")
    except Exception as failure:
        log.warning("JPEGs are decoded whole, which is slower: %r", failure)
        return None
    return libjpeg


def _agrees_with_pillow(libjpeg: Libjpeg) -> bool:
    rows, columns = slice(35, 66), slice(37, 70)
    noise = np.random.default_rng(0).integers(0, 256, (77, 99, 3), np.uint8)
    Image.fromarray(noise).save(encoded := io.BytesIO(), "JPEG")
    [facts] = survey_jpegs(Spans.of(Strings.of([encoded.getvalue()])))
    found = libjpeg.read(encoded.getbuffer(), facts, rows, columns).part(rows, columns)
    return np.array_equal(found[..., :3], np.asarray(Image.open(encoded))[rows, columns])
