"""The C library's positioned reads, for use inside kernels."""

import os

from numba import types

from pipeline.native.intrinsics import cast_int
from pipeline.native.jit import Ints, inline

NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)  # a flag: fail rather than wait for the disk

_INT, _WORD = types.int32, types.int64
_preadv = types.ExternalFunction("preadv", _WORD(_INT, _WORD, _INT, _WORD))
_preadv2 = types.ExternalFunction("preadv2", _WORD(_INT, _WORD, _INT, _WORD, _INT))


def _with_flags(descriptor: int, vectors: Ints, address: int, offset: int, flags: int) -> int:
    count = types.int32(len(vectors) // 2)
    return cast_int(_preadv2(types.int32(descriptor), address, count, offset, types.int32(flags)))


def _without_flags(descriptor: int, vectors: Ints, address: int, offset: int, flags: int) -> int:
    count = types.int32(len(vectors) // 2)
    return cast_int(_preadv(types.int32(descriptor), address, count, offset))


read_at = inline(_with_flags if NO_WAIT else _without_flags)
"""Fills the (address, size) pairs of `vectors`, which lies at `address`. The bytes read, or -1."""
