"""Reads many small files in one go, since a hop between threads costs more than one of them."""

from collections.abc import Iterator
from typing import TypeAlias

from recordfeed_engine.core.limits import KIB
from recordfeed_engine.files.reading.progress import FileProgress
from recordfeed_engine.files.reading.queues import Entry, FileQueue

SMALL_FILE, MOST_AT_ONCE = 64 * KIB, 64

Reading: TypeAlias = tuple[FileQueue[Entry], FileProgress]


def read_small_files(files: Iterator[Reading[Entry]], most_bytes: int) -> list[Reading[Entry]]:
    """Those that it has begun. It stops at one that it cannot end, which then needs a reader."""
    begun = []
    for queue, progress in files:
        begun.append((queue, progress))
        if progress.file.size <= SMALL_FILE:
            _read_if_cached(queue, progress)
        most_bytes -= queue.queued_bytes()
        if not queue.has_ended or most_bytes <= 0:
            break
    return begun


def _read_if_cached(queue: FileQueue[Entry], progress: FileProgress) -> None:
    try:
        if items := progress.advance(None):
            queue.entries.extend(queue.refined(items, progress.is_plain))
        if progress.decoder and progress.decoder.done:
            progress.check_count()
            queue.end()
    except Exception as failure:
        queue.end(failure)
