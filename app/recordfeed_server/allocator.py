"""Tunes glibc's allocator for a stream's steady churn of buffers of a few megabytes."""

import ctypes
import gc
import platform

import anyio

from recordfeed_engine.core.limits import GIB, MIB
from recordfeed_engine.engine import Engine

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_TRIM_EVERY_SECONDS = 2
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make malloc reuse freed buffers, from one heap for all threads.

    By default each large buffer goes back to the system, which must then zero the next one, and
    each thread has a heap of its own that no other can reuse.
    """
    if _libc:
        _libc.mallopt(_MMAP_THRESHOLD, 32 * MIB)
        _libc.mallopt(_TRIM_THRESHOLD, GIB)
        _libc.mallopt(_ARENA_MAX, 1)


def trim_heap() -> None:
    if _libc:
        _libc.malloc_trim(0)


async def return_freed_memory(engine: Engine) -> None:
    """Give freed memory back to the system whenever the streams need much less than before."""
    budget = engine.resources.budget
    while _libc:
        await anyio.sleep(_TRIM_EVERY_SECONDS)
        if budget.reserved < budget.peak // 2:
            budget.peak = budget.reserved
            await anyio.sleep(_TRIM_EVERY_SECONDS)  # closed streams' sockets take a moment
            gc.collect()
            await engine.resources.compute.run(trim_heap)
        elif not budget.reserved:
            # The kernel fills the holes again with huge pages, about 100 MB a minute.
            trim_heap()
