"""A snapshot's shards as a source of records, each of them one element."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import numpy as np

from recordfeed_engine.core.errors import DataLoss, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.reading.decoder import FileDecoder
from recordfeed_engine.files.reading.framing import Framer
from recordfeed_engine.files.reading.inflate import MOST_DEFLATE_RATIO, inflater_for
from recordfeed_engine.files.reading.items import Decoder, Place
from recordfeed_engine.files.reading.snappy import MOST_SNAPPY_RATIO, SnappyBlocks
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File, Folder, Storage
from recordfeed_engine.formats.snapshots.elements import (
    ElementDecoder,
    LengthFramer,
    compression_of,
)
from recordfeed_engine.options.stream import MAX_PARALLELISM


class Shards:
    """A Storage in which the files of each shard read as one file."""

    is_local = False

    def __init__(self, storage: Storage, shards: Sequence[Sequence[File]]) -> None:
        self.root, self.window = storage.root, storage.window
        self._storage = storage
        self.parts = {_joined(parts): parts for parts in shards}

    def find(self, path: str) -> File | Folder | None:
        return self._storage.find(path)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        return self._storage.children(folder, wanted)

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        pieces = [await self._storage.read(*each) for each in self._ranges(file, offset, size)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def opened(self, file: File) -> NoReturn:
        raise AssertionError("only a local file has a descriptor")

    def _ranges(self, file: File, offset: int, size: int) -> Iterator[tuple[File, int, int]]:
        for part in self.parts[file]:
            start, stop = max(offset, 0), min(offset + size, part.size)
            if start < stop:
                yield part, start, stop - start
            offset -= part.size


def _joined(parts: Sequence[File]) -> File:
    path = parts[0].path if len(parts) == 1 else parts[0].path.rpartition("/")[0]
    # The prefix keeps its count of elements apart from the same file's count of records.
    version = "elements:" + ",".join(part.version for part in parts)
    return File(path, sum(part.size for part in parts), version)


@dataclass(frozen=True, kw_only=True)
class SnapshotSource(Source):
    folder: str
    version: int
    compression: str | None  # None: each file tells its own
    components: int
    shards: int  # the number in the whole snapshot; `files` may hold only some of them
    in_turns: bool  # whether the shards give one element each in turn, or are read one by one
    counts: Mapping[str, int]  # by path, the number of elements, where the snapshot declares it
    total: int | None
    skipping: bool = False
    _counted: dict[str, int] = field(default_factory=dict)

    @property
    def has_tensor_metadata(self) -> bool:
        return self.version == 1 and self.compression == "SNAPPY"

    def decoder(self, file: File, head: Bytes, place: Place) -> Decoder:
        stream = compression_of(head, 2) if self.compression is None else self.compression
        width = self.components if self.version == 2 else 1
        if self.has_tensor_metadata:
            stream, width = "", 2
        ratio = {"": 1, "SNAPPY": MOST_SNAPPY_RATIO}.get(stream, MOST_DEFLATE_RATIO)
        if place.offset > file.size * ratio:
            raise InvalidArgument(f"the cursor points past the end of {quoted(file.path)}")
        framer = (Framer if self.version == 2 else LengthFramer)(
            file.path, Place(place.offset, place.number * width), file.size * ratio, self.limits
        )
        inflater = SnappyBlocks(file, self.limits) if stream == "SNAPPY" else inflater_for(stream)
        inner = FileDecoder(file, place, inflater, framer, not stream, self.limits)
        at_end = partial(self._check_file, file.path)
        return ElementDecoder(file.path, inner, framer, width, self.limits, at_end)

    def unshuffled_turns(self) -> tuple[int, int]:
        lanes = min(len(self.files), MAX_PARALLELISM)
        return (lanes, 1) if self.in_turns and lanes > 1 else super().unshuffled_turns()

    def check_epoch(self, records: int) -> None:
        if self.total is None or self.counts or len(self.files) < self.shards:
            return
        if self.skipping:  # the epoch may lack what was skipped, so go by where the files ended
            if len(self._counted) < self.shards:
                return
            records = sum(self._counted.values())
        if records != self.total:
            message = f"{quoted(self.folder)}: {_disagreement(records, self.total)}"
            raise DataLoss(message, file=self.folder)

    def _check_file(self, path: str, elements: int) -> str | None:
        """Note a file's number of elements, and describe any conflict with the declared one."""
        self._counted[path] = elements
        expected = self.counts.get(path, elements)
        return None if elements == expected else _disagreement(elements, expected)


def _disagreement(found: int, expected: int) -> str:
    cause = "; a file is cut short or a shard is missing" if found < expected else ""
    return f"it holds {found:,} elements, but the snapshot declares {expected:,}{cause}"
