"""Fills the data cache ahead of a global shuffle, which reads records at random."""

from collections.abc import Callable, Collection, Sequence

import anyio

from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File


def not_at_random(source: Source, file: File) -> InvalidArgument:
    """The refusal of a compressed file that has no plain copy."""
    cure = (
        "start the server with --data-cache DIR to keep a plain copy of it"
        if source.cache is None
        else "raise --data-cache-bytes: --data-cache lacks room for it, unless it is damaged"
    )
    message = (
        f'shuffle: "global" reads records at random, and {quoted(file.path)} is compressed; '
        f"unpack it, use shuffle: true with a file_buffer_size as large as the dataset, or {cure}"
    )
    return InvalidArgument(message, option="shuffle", file=file.path)


async def fill_cache(
    source: Source,
    indexes: Sequence[int],
    compressed: Collection[int],
    resources: Resources,
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Copy these files, as far as they fit. Raises if one of the `compressed` ones does not.

    `on_progress` is told of stored bytes as they are dealt with.
    """
    cache = source.cache
    assert cache is not None
    # All ranks ask at once, and the first does the work.
    async with cache.filling.setdefault(source.identity, anyio.Lock()):
        lacking = await resources.disk.run(
            lambda: [index for index in indexes if not cache.find(source.files[index])]
        )
        on_progress(sum(source.files[index].size for index in {*indexes} - {*lacking}))
        lacking.sort(key=lambda index: index not in compressed)
        with Scan(source, resources, lacking, needs_copies=True) as scan:
            async for index, item in scan:
                file, has_copy = source.files[index], scan.queue.has_copy
                if isinstance(item, Error):
                    raise item.copy()
                if index in compressed and not has_copy:
                    raise not_at_random(source, file)
                if item is None:
                    on_progress(file.size)
                elif not has_copy:
                    scan.abandon(index)
