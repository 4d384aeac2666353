"""Calls zlib-ng's own `inflate`, from the library that its Python package carries.

The package's `decompress` starts with a small buffer and doubles it, taking the GIL each time.
"""

import ctypes
from typing import NamedTuple, Self

from zlib_ng import zlib_ng

from recordfeed_engine.core.native.jit import Bytes, MutableBytes

_NO_FLUSH = 0
_OK, _STREAM_END, _NO_PROGRESS, _NO_MEMORY = 0, 1, -5, -4

_library = ctypes.CDLL(zlib_ng.__file__)
_brief_library = ctypes.PyDLL(zlib_ng.__file__)  # its calls keep the GIL


class _State(ctypes.Structure):
    """`zng_stream`, from zlib-ng.h. The library refuses one whose size is not its own."""

    _fields_ = (
        ("next_in", ctypes.c_void_p),
        ("avail_in", ctypes.c_uint32),
        ("total_in", ctypes.c_size_t),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint32),
        ("total_out", ctypes.c_size_t),
        ("msg", ctypes.c_char_p),
        ("state_and_allocator", ctypes.c_void_p * 4),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_uint32),
        ("reserved", ctypes.c_ulong),
    )


class Inflated(NamedTuple):
    used: int  # bytes of the input
    written: int
    has_ended: bool
    damage: str | None


class DeflateStream:
    """One gzip or zlib member."""

    def __init__(self) -> None:
        self._state = _State()
        self._pointer = ctypes.byref(self._state)
        self._end = _brief_library.zng_inflateEnd  # kept here, for use as the interpreter exits

    @classmethod
    def starting(cls, window_bits: int) -> Self:
        stream, version = cls(), str(zlib_ng.ZLIBNG_RUNTIME_VERSION).encode()
        size = ctypes.sizeof(_State)
        _check(_brief_library.zng_inflateInit2_(stream._pointer, window_bits, version, size))
        return stream

    def copy(self) -> Self:
        stream = type(self)()
        _check(_brief_library.zng_inflateCopy(stream._pointer, self._pointer))
        return stream

    def inflate(self, data: Bytes, out: MutableBytes) -> Inflated:
        """Go on until the input is used up, `out` is full, or the member ends or is damaged."""
        state = self._state
        state.next_in, state.avail_in = data.ctypes.data, len(data)
        state.next_out, state.avail_out = out.ctypes.data, len(out)
        # With no input there is too little work to be worth giving up the GIL.
        library = _library if len(data) else _brief_library
        status, damage = library.zng_inflate(self._pointer, _NO_FLUSH), None
        if status == _NO_MEMORY:
            raise MemoryError
        if status not in (_OK, _STREAM_END, _NO_PROGRESS):
            damage = state.msg.decode() if state.msg else "it needs a dictionary"
        used, written = len(data) - state.avail_in, len(out) - state.avail_out
        return Inflated(used, written, status == _STREAM_END, damage)

    def __del__(self) -> None:
        self._end(self._pointer)


def _check(status: int) -> None:
    if status != _OK:
        raise RuntimeError(f"zlib-ng could not set up a stream: status {status}")
