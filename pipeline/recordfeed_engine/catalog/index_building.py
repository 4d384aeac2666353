"""Reads files once, to learn each record's size and what a selector makes of it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields

import numpy as np

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.memory import Allowance, Meter
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import Chunk, Damage, Decoder, Place
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.global_kernels import NOT_CHOSEN, UNREADABLE
from recordfeed_engine.order.index import FileIndex, FileLengths

TOO_LARGE = "give each server a part of the files with num_shards"
_FAULTS_KEPT = 1000  # of one file


def compressed(file: File) -> InvalidArgument:
    message = (
        f'shuffle: "global" reads records at random, and {quoted(file.path)} is compressed; '
        "unpack it, or use shuffle: true with a file_buffer_size as large as the dataset"
    )
    return InvalidArgument(message, option="shuffle", file=file.path)


@dataclass(frozen=True)
class _Watched(Source):
    """Notes which files are compressed, or refuses them."""

    plain_only: bool = False
    compressed: set[str] = field(default_factory=set)

    def decoder(self, file: File, head: Bytes, place: Place) -> Decoder:
        if detect_compression(head):
            if self.plain_only:
                raise compressed(file)
            self.compressed.add(file.path)
        return super().decoder(file, head, place)


class _Draft:
    """One file's, as far as it has been read."""

    def __init__(self, path: str, selector: Selector | None) -> None:
        self._path = path
        self._selector = selector
        self._sizes: list[Array] = [np.empty(0, np.uint32)]
        self._length_type = selector.length_type if selector else np.int32
        self._lengths: list[Array] = [np.empty(0, self._length_type)]
        self._faults: dict[int, Error] = {}
        self._is_cut = False
        self.read = 0  # inflated bytes

    def add_chunk(self, chunk: Chunk, meter: Meter) -> None:
        self._sizes.append((np.diff(chunk.bounds) - HEADER - FOOTER).astype(np.uint32))
        self.read += chunk.nbytes
        if self._selector:
            chosen, lengths, faults = self._selector.select(chunk.records(), meter)
            lengths = np.where(chosen, lengths, NOT_CHOSEN).astype(self._length_type)
            self._lengths.append(lengths)
            lengths[list(faults)] = UNREADABLE
            for index in list(faults)[: max(_FAULTS_KEPT - len(self._faults), 0)]:
                offset, number = chunk.place(index)
                self._faults[number] = faults[index].at(self._path, number, offset)
            meter.release()

    def add_damage(self, damage: Damage) -> None:
        if not damage.skippable:
            raise damage.error.copy()
        self._is_cut = not damage.size
        self._sizes.append(np.array([max(damage.size - HEADER - FOOTER, 0)], np.uint32))
        self._lengths.append(np.array([UNREADABLE], np.int32))
        if len(self._faults) < _FAULTS_KEPT and damage.number >= 0:
            self._faults[damage.number] = damage.error

    def finished(self, is_plain: bool) -> tuple[FileIndex, FileLengths | None]:
        index = FileIndex(np.concatenate(self._sizes), is_plain, self._is_cut)
        return index, self._selector and FileLengths(np.concatenate(self._lengths), self._faults)


async def build(
    source: Source,
    wanted: Sequence[int],
    selector: Selector | None,
    plain_only: bool,
    resources: Resources,
    on_progress: Callable[[int], None],
    on_file: Callable[[int, FileIndex, FileLengths | None], Awaitable[None]],
) -> None:
    """`on_progress` is told of stored bytes as they are dealt with."""
    own = {each.name: getattr(source, each.name) for each in fields(Source) if each.init}
    watched, drafts = _Watched(**own, plain_only=plain_only), dict[int, _Draft]()
    records = 0
    with (
        Scan(watched, resources, wanted, skim=selector is None) as scan,
        closing(Allowance(resources.budget, "building the index", remedy=TOO_LARGE)) as memory,
    ):
        async for number, item in scan:
            file = source.files[number]
            draft = drafts.get(number) or drafts.setdefault(number, _Draft(file.path, selector))
            # A compressed file's last part is counted only at its end.
            counted = min(draft.read, file.size)
            if isinstance(item, Chunk):
                records += len(item)
                memory.claim(scan, records * (8 if selector else 4))
                await resources.compute.run(draft.add_chunk, item, Meter(source.limits, memory))
                on_progress(min(draft.read, file.size) - counted)
            elif isinstance(item, Damage):
                draft.add_damage(item)
            elif item:
                raise item.copy()
            else:
                is_plain = file.path not in watched.compressed
                await on_file(number, *await resources.compute.run(draft.finished, is_plain))
                on_progress(file.size - counted)
                del drafts[number]
