"""Tells whether a source has a file that the first release took for damage.

Such a file shifts every later position, so the two releases' cursors must be told apart.
"""

import os
from collections.abc import Sequence

import anyio
import numpy as np

from pipeline.reading.inflate import RELEASED_CODECS, detect_compression
from pipeline.reading.source import HEAD_BYTES, Source
from pipeline.runtime.errors import Error
from pipeline.runtime.workers import Pool
from pipeline.storage.base import File

_AT_ONCE = 32


async def has_newer_codec(source: Source, thorough: bool, disk: Pool) -> bool:
    """Unless it is thorough, it looks only at a few evenly spaced files."""
    files = source.files[:: 1 if thorough else -(-len(source.files) // _AT_ONCE) or 1]
    codecs: set[str | None] = set()
    failures: list[Error] = []

    async def look_at(share: Sequence[File]) -> None:
        try:
            if source.storage.is_local:
                codecs.update(await disk.run(list, map(local_codec, share)))
                return
            for file in share:
                head = await source.storage.read(file, 0, min(file.size, HEAD_BYTES))
                codecs.add(detect_compression(head))
        except Error as failure:
            failures.append(failure)

    def local_codec(file: File) -> str | None:
        with source.storage.opened(file) as descriptor:
            return detect_compression(np.frombuffer(os.pread(descriptor, HEAD_BYTES, 0), np.uint8))

    files = [file for file in files if file.size]
    shares = -(-len(files) // _AT_ONCE) if source.storage.is_local else len(files)
    shares = min(shares, _AT_ONCE)
    async with anyio.create_task_group() as group:
        for share in range(shares):
            group.start_soon(look_at, files[share::shares])
    if failures:
        raise failures[0].copy()
    return bool(codecs - {None, *RELEASED_CODECS})
