"""Fills the kernel cache ahead of need. Run this module to do so at build time."""

import gc
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import anyio

from recordfeed_engine.core import kernel_cache
from recordfeed_engine.core.limits import GIB
from recordfeed_engine.core.machine import usable_cpus, usable_memory

_MOST_HELPERS = 3
_MEMORY_PER_HELPER = 2 * GIB  # one takes about a sixth of that, and the streams need the rest
# The server compiles what a request calls, from reading onwards. So that the two meet in the
# middle, helpers begin with the last stages of a plain stream.
_FIRST_MODULES = [
    f"recordfeed_engine.{name}"
    for name in (
        "batch.parsing.column_kernels",
        "batch.messages.compact_kernels",
        "batch.parsing.index_kernels",
        "order.buffer_kernels",
    )
]


async def prepare_kernels(cpus: int | None = None) -> None:
    """Compile whatever the cache lacks, in child processes. Cancelling this ends them.

    Nothing has to wait for it, since a kernel that is called sooner is compiled by its caller.
    """
    if kernel_cache.kernels_are_cached():
        return
    kernel_cache.announce_compiling()
    affordable = min((cpus or usable_cpus()) - 1, usable_memory() // _MEMORY_PER_HELPER)
    async with anyio.create_task_group() as helpers:
        for _ in range(max(1, min(affordable, _MOST_HELPERS))):
            helpers.start_soon(_run_helper)


async def _run_helper() -> None:
    await anyio.run_process(
        [sys.executable, "-m", __name__],
        stdout=None,
        stderr=None,
        check=False,  # what went wrong there goes wrong again when the kernel is called
        cwd=Path(__file__).parents[2],
        env=os.environ | {"RECORDFEED_CACHE_DIR": str(kernel_cache.CACHE_FOLDER.parent)},
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def _fill_cache() -> None:
    logging.disable(logging.WARNING)  # the parent has said that it is compiling
    parent, kernels = os.getppid(), kernel_cache.all_kernels()
    gc.freeze()  # the compiler sets off many collections, which need not walk all the modules
    first = [each for module in _FIRST_MODULES for each in kernels if each.module == module]
    for kernel in first + kernels:
        if os.getppid() != parent:
            return
        with suppress(BlockingIOError):
            kernel.load(wait=False)
    kernel_cache.load_kernels()


if __name__ == "__main__":
    _fill_cache()
