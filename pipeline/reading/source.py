"""A source is a fixed list of files, with the way to decode them."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.errors import NotFound, quoted
from pipeline.limits import KIB, Limits
from pipeline.native.jit import Bytes
from pipeline.reading.decoder import holds_records, open_tfrecord
from pipeline.reading.items import Decoder, Place
from pipeline.storage.base import File, Storage
from pipeline.storage.patterns import Matcher, warn_of_missing_shards
from pipeline.workers import Pool

HEAD_BYTES = 4 * KIB  # enough to tell what a file is
_HEADS_AT_ONCE = 32


@dataclass(frozen=True)
class Source:
    """TFRecord files. Another kind of source overrides the methods."""

    storage: Storage
    files: Sequence[File]  # in the order that `shuffle: false` reads them
    limits: Limits
    compression_type: str = ""

    def decoder(self, file: File, head: Bytes, place: Place) -> Decoder:
        return open_tfrecord(file, head, place, self.compression_type, self.limits)

    def unshuffled_turns(self) -> tuple[int, int]:
        """With `shuffle: false`: how many files take turns, and the records in one turn."""
        return 1, 1 << 62

    def check_epoch(self, records: int) -> None:
        """Told how many records a whole epoch held, for a source that knows what to expect."""

    @cached_property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def identity(self) -> bytes:
        """Equal for two sources on this server only if they hold the very same bytes."""
        described = (self.storage.root, self.compression_type, list(self.files))
        return hashlib.sha256(ascii(described).encode()).digest()


async def find_files(
    storage: Storage, pattern: str | Sequence[str], limits: Limits, disk: Pool
) -> list[File]:
    """Sorted by path. Every part of the pattern must match something."""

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

    return await disk.run(in_order)
