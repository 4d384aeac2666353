"""The C library's calls on files, for use inside kernels."""

import ctypes
import os

from numba import types

from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import (
    cast_int,
    load32,
    load64,
    wrapping_add,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Ints, MutableBytes, inline

# A file's stamp: the address of its path, which a zero ends, and then its version. An inode of 0
# is not compared.
PATH, INODE, FILE_SIZE, MODIFIED, STAMP_COLUMNS = range(5)
STATUS_BYTES = 256  # of Linux's `struct statx`, whose layout is the same on every CPU

_INODE_AT, _SIZE_AT, _SECONDS_AT, _NANOSECONDS_AT = 32, 40, 112, 120
_CURRENT_FOLDER, _BASIC_FIELDS = -100, 0x7FF
_LOW_63_BITS = (1 << 63) - 1
# O_NONBLOCK: a FIFO swapped in for the file must not hang the thread.
_FOR_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC

_INT, _WORD = types.int32, types.int64
_pread = types.ExternalFunction("pread", _WORD(_INT, _WORD, _WORD, _WORD))
_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_close = types.ExternalFunction("close", _INT(_INT))
_statx = types.ExternalFunction("statx", _INT(_INT, _WORD, _INT, _INT, _WORD))


@inline
def open_file(stamp: Ints) -> int:
    """A descriptor, or -1."""
    return cast_int(_open(stamp[PATH], _INT(_FOR_READING)))


@inline
def read_at(descriptor: int, offset: int, out: MutableBytes) -> int:
    """The bytes that were read, or -1."""
    return cast_int(_pread(_INT(descriptor), address_of(out), len(out), offset))


@inline
def close_file(descriptor: int) -> None:
    _close(_INT(descriptor))


def _is_unchanged(stamp: Ints, status: MutableBytes) -> bool:
    if _statx(_INT(_CURRENT_FOLDER), stamp[PATH], _INT(0), _INT(_BASIC_FIELDS), address_of(status)):
        return False
    seconds, nanoseconds = load64(status, _SECONDS_AT), load32(status, _NANOSECONDS_AT)
    modified = wrapping_add(wrapping_multiply(seconds, 1_000_000_000), nanoseconds)
    return bool(
        (not stamp[INODE] or load64(status, _INODE_AT) & _LOW_63_BITS == stamp[INODE])
        and load64(status, _SIZE_AT) == stamp[FILE_SIZE]
        and modified & _LOW_63_BITS == stamp[MODIFIED]
    )


HAS_STATX = hasattr(ctypes.CDLL(None), "statx")
is_unchanged = inline(_is_unchanged if HAS_STATX else lambda stamp, status: False)
"""Whether the path still leads to the stamp's version. Always false where a kernel cannot tell."""
