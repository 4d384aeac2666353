"""Gets the kernels ready. Run this module to fill their cache ahead of time."""

import logging
import os
import sys
from pathlib import Path

import anyio

from recordfeed_engine.core.kernel_cache import CACHE_FOLDER, kernels_are_cached, load_kernels

log = logging.getLogger("recordfeed")


async def prepare_kernels() -> None:
    """Compiles in a child process, so that this one stays responsive and small."""
    if not kernels_are_cached():
        log.warning("compiling the kernels for this CPU: about a minute, only this once")
        await anyio.run_process(
            [sys.executable, "-m", __name__],
            stdout=None,
            stderr=None,
            check=False,  # what went wrong there goes wrong again below
            cwd=Path(__file__).parents[2],
            env=os.environ | {"RECORDFEED_CACHE_DIR": str(CACHE_FOLDER.parent)},
        )
    await anyio.to_thread.run_sync(load_kernels)


if __name__ == "__main__":
    load_kernels()
