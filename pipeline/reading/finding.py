"""Finds the record files that a pattern means."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.reading.decoder import holds_records
from pipeline.reading.source import HEAD_BYTES
from pipeline.runtime.errors import NotFound, quoted
from pipeline.runtime.limits import Limits
from pipeline.runtime.warnings import Notice
from pipeline.runtime.workers import Pool
from pipeline.storage.base import File, Storage
from pipeline.storage.patterns import Matcher, warn_of_missing_shards

_HEADS_AT_ONCE = 32


@dataclass(frozen=True)
class Listing:
    files: Sequence[File]  # sorted by path
    warnings: Sequence[Notice] = ()
    # What the first release found for the same pattern, if that differs. Its cursors go on there.
    released: Sequence[File] | None = None


async def find_files(
    storage: Storage, pattern: str | Sequence[str], limits: Limits, disk: Pool
) -> Listing:
    """Every part of the pattern must match something."""

    async def if_records(file: File) -> File | None:
        head = await storage.read(file, 0, min(file.size, HEAD_BYTES))
        return file if holds_records(head) else None

    matcher = Matcher(storage, limits)
    found: dict[str, File] = {}
    for part in await disk.run(matcher.split, pattern):
        matches = await disk.run(matcher.match, part)
        doubtful = [file for file in matches.doubtful.values() if file.size]
        for start in range(0, len(doubtful), _HEADS_AT_ONCE):
            checks = map(if_records, doubtful[start : start + _HEADS_AT_ONCE])
            matches.files |= {file.path: file for file in await asyncio.gather(*checks) if file}
        if not matches.files:
            shown = part.removeprefix(storage.root.rstrip("/") + "/")
            shown = "." if part == storage.root else shown
            raise NotFound(f"no record files match {quoted(shown)}", option="file_pattern")
        found |= matches.files
        limits.check("max_files", len(found), "files matched")

    def in_order() -> list[File]:
        warn_of_missing_shards(found.values())
        return [found[path] for path in sorted(found)]

    return Listing(await disk.run(in_order))
