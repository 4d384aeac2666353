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
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, inline

NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)  # a flag: fail rather than wait for the disk
# A file as a kernel knows it: where its path starts among the paths, and then its version.
PATH_AT, INODE, FILE_SIZE, MODIFIED, STAMP_COLUMNS = range(5)
STATUS_BYTES = 256  # of Linux's `struct statx`, whose layout is the same on every CPU

_INODE_AT, _SIZE_AT, _SECONDS_AT, _NANOSECONDS_AT = 32, 40, 112, 120
_OF_THE_DESCRIPTOR, _BASIC_FIELDS = 0x1000, 0x7FF
# O_NONBLOCK: a FIFO swapped in for the file must not hang the thread.
_FOR_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC

_INT, _WORD = types.int32, types.int64
_preadv = types.ExternalFunction("preadv", _WORD(_INT, _WORD, _INT, _WORD))
_preadv2 = types.ExternalFunction("preadv2", _WORD(_INT, _WORD, _INT, _WORD, _INT))
_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_close = types.ExternalFunction("close", _INT(_INT))
_statx = types.ExternalFunction("statx", _INT(_INT, _WORD, _INT, _INT, _WORD))


def _with_flags(descriptor: int, vectors: Ints, offset: int, flags: int) -> int:
    count = _INT(len(vectors) // 2)
    return cast_int(_preadv2(_INT(descriptor), address_of(vectors), count, offset, _INT(flags)))


def _without_flags(descriptor: int, vectors: Ints, offset: int, flags: int) -> int:
    count = _INT(len(vectors) // 2)
    return cast_int(_preadv(_INT(descriptor), address_of(vectors), count, offset))


read_at = inline(_with_flags if NO_WAIT else _without_flags)
"""Fills the (address, size) pairs of `vectors`. The bytes read, or -1."""


def _open_file(paths: Bytes, stamp: Ints) -> int:
    return cast_int(_open(address_of(paths) + stamp[PATH_AT], _INT(_FOR_READING)))


def _close_file(descriptor: int, stamp: Ints, status: MutableBytes) -> bool:
    status[0] = 0  # it serves as the empty path too
    at = address_of(status)
    failed = _statx(_INT(descriptor), at, _INT(_OF_THE_DESCRIPTOR), _INT(_BASIC_FIELDS), at)
    _close(_INT(descriptor))
    seconds, nanoseconds = load64(status, _SECONDS_AT), load32(status, _NANOSECONDS_AT)
    return bool(
        not failed
        and load64(status, _INODE_AT) == stamp[INODE]
        and load64(status, _SIZE_AT) == stamp[FILE_SIZE]
        and wrapping_add(wrapping_multiply(seconds, 1_000_000_000), nanoseconds) == stamp[MODIFIED]
    )


_HAS_STATX = hasattr(ctypes.CDLL(None), "statx")
open_file = inline(_open_file if _HAS_STATX else lambda paths, stamp: -1)
"""A descriptor, or -1. It is always -1 where a kernel could not tell a file's version."""

close_file = inline(_close_file if _HAS_STATX else lambda descriptor, stamp, status: False)
"""Whether it was the version that the stamp names."""
