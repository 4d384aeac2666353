"""Tells whether a source has a file that the first release took for damage.

Such a file shifts every later position, so the two releases' cursors must be told apart.
"""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.inflate import RELEASED_CODECS, detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File

_AT_ONCE = 32


async def has_newer_codec(source: Source, thorough: bool, disk: Pool) -> bool:
    """Unless it is thorough, it looks only at a few evenly spaced files."""
    files = source.files[:: 1 if thorough else -(-len(source.files) // _AT_ONCE) or 1]
    files, storage = [file for file in files if file.size], source.storage
    codecs: set[str | None] = set()

    def look_at_local(some: Sequence[File]) -> None:
        for file in some:
            with storage.opened(file) as descriptor:
                head = np.frombuffer(os.pread(descriptor, HEAD_BYTES, 0), np.uint8)
            codecs.add(detect_compression(head))

    async def look_at_remote(file: File) -> None:
        codecs.add(detect_compression(await storage.read(file, 0, min(file.size, HEAD_BYTES))))

    if storage.is_local:
        shares = (files[start : start + _AT_ONCE] for start in range(0, len(files), _AT_ONCE))
        await all_of((partial(disk.run, look_at_local, some) for some in shares), _AT_ONCE)
    else:
        await all_of((partial(look_at_remote, file) for file in files), _AT_ONCE)
    return bool(codecs - {None, *RELEASED_CODECS})
