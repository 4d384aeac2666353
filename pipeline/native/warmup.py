"""Gets the kernels ready. `python -m pipeline.native.warmup` fills the cache ahead of time."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from pipeline.native.jit import CACHE_FOLDER, kernels_are_cached, load_kernels

log = logging.getLogger("recordfeed")


async def prepare_kernels() -> None:
    """Compiles in a child process, so that this one stays responsive and small."""
    if not kernels_are_cached():
        log.warning("compiling the kernels for this CPU: about 15 seconds, only this once")
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__),
            cwd=Path(__file__).parents[2],
            env=os.environ | {"RECORDFEED_CACHE_DIR": str(CACHE_FOLDER.parent)},
        )
        try:
            await child.wait()
        finally:
            if child.returncode is None:
                child.kill()
    await asyncio.to_thread(load_kernels)


if __name__ == "__main__":
    load_kernels()
