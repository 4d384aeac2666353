"""Reads files once, to learn each record's size and what some selectors make of it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from recordfeed_engine.batch.selection.frames import Frames
from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance, Meter
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.reading.caching import not_at_random
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.order.global_kernels import NOT_CHOSEN, UNREADABLE
from recordfeed_engine.order.index import FileIndex, FileLengths, Layouts

TOO_LARGE = "give each server a part of the files with num_shards"
_FAULTS_KEPT = 1000  # of one file
# Finished files are stored in groups, since a hop between threads costs more than a small file.
_FILES_PER_GROUP, _BYTES_PER_GROUP = 256, 4 * MIB


@dataclass(frozen=True, slots=True)
class Indexed:
    index: FileIndex
    lengths: list[FileLengths]  # for each selector


class _Draft:
    """One file's index and lengths, as far as the file has been read."""

    def __init__(self, path: str, selectors: Sequence[Selector]) -> None:
        self._path = path
        self._selectors = selectors
        self._sizes: list[Array] = [np.empty(0, np.uint32)]
        self._lengths: list[list[Array]] = [[np.empty(0, each.length_type)] for each in selectors]
        self._faults: list[dict[int, Error]] = [{} for _ in selectors]
        # Only a selector that counts frames has layouts.
        self._layouts: dict[int, list[Layouts]] = {
            place: [] for place, each in enumerate(selectors) if isinstance(each.lengths, Frames)
        }
        self._is_cut = self._has_damage = False
        self.read = 0  # inflated bytes
        self.is_plain = True

    def add_sizes(self, chunk: Chunk) -> None:
        bounds = chunk.bounds
        self._sizes.append((bounds[1:] - bounds[:-1] - (HEADER + FOOTER)).astype(np.uint32))
        self.read += chunk.nbytes

    def add_lengths(self, chunk: Chunk, meter: Meter) -> int:
        """Return the bytes of the layouts that this adds."""
        records, layout_bytes = chunk.records(), 0
        for place, selector in enumerate(self._selectors):
            all_lengths, kept = self._lengths[place], self._faults[place]
            chosen, lengths, faults = selector.select(records, meter)
            lengths = np.where(chosen, lengths, NOT_CHOSEN).astype(selector.length_type)
            all_lengths.append(lengths)
            lengths[list(faults)] = UNREADABLE
            for index in list(faults)[: max(_FAULTS_KEPT - len(kept), 0)]:
                offset, number = chunk.place(index)
                kept[number] = faults[index].at(self._path, number, offset)
            if isinstance(selector.lengths, Frames):
                layouts = selector.lengths.stored_layouts(records, chosen, meter)
                self._layouts[place].append(layouts)
                layout_bytes += layouts.nbytes
            meter.release()
        return layout_bytes

    def add_damage(self, damage: Damage) -> None:
        if not damage.skippable:
            raise damage.error.copy()
        self._is_cut, self._has_damage = damage.loses_rest, True
        self._sizes.append(np.array([max(damage.size - HEADER - FOOTER, 0)], np.uint32))
        for lengths, kept in zip(self._lengths, self._faults, strict=True):
            lengths.append(np.array([UNREADABLE], lengths[0].dtype))
            if len(kept) < _FAULTS_KEPT and damage.number >= 0:
                kept[damage.number] = damage.error
        for layouts in self._layouts.values():
            layouts.append(Layouts.empty(1))

    def finished(self) -> Indexed:
        index = FileIndex(
            np.concatenate(self._sizes), self.is_plain, self._is_cut, self._has_damage
        )
        layouts = {place: Layouts.joined(own) for place, own in self._layouts.items()}
        lengths = [
            FileLengths(np.concatenate(own), self._faults[place], layouts.get(place))
            for place, own in enumerate(self._lengths)
        ]
        return Indexed(index, lengths)


async def build(
    source: Source,
    wanted: Sequence[int],
    selectors: Sequence[Selector],
    plain_only: bool,
    resources: Resources,
    on_progress: Callable[[int], None],
    store: Callable[[dict[int, Indexed]], None],
) -> None:
    """Index the `wanted` files of the source.

    `on_progress` is told of stored bytes as they are dealt with. `store` is given the files that
    are finished, by their numbers, on a thread that may block.
    """
    drafts, ended = dict[int, _Draft](), dict[int, _Draft]()
    records = layout_bytes = ended_bytes = 0
    bytes_per_record = 4 + sum(np.dtype(each.length_type).itemsize for each in selectors)

    def store_ended() -> None:
        store({number: draft.finished() for number, draft in ended.items()})
        ended.clear()

    with (
        Scan(
            source, resources, wanted, headers_only=not selectors, needs_copies=plain_only
        ) as scan,
        closing(Allowance(resources.budget, "building the index", remedy=TOO_LARGE)) as memory,
    ):
        async for number, item in scan:
            file = source.files[number]
            draft = drafts.get(number) or drafts.setdefault(number, _Draft(file.path, selectors))
            # A compressed file's last part is counted only at its end.
            counted = min(draft.read, file.size)
            draft.is_plain = not scan.queue.compression
            if plain_only and not draft.is_plain and not scan.queue.has_copy:
                raise not_at_random(source, file)
            if isinstance(item, Chunk):
                records += len(item)
                memory.claim(scan, records * bytes_per_record + layout_bytes)
                draft.add_sizes(item)
                if selectors:
                    meter = Meter(source.limits, memory)
                    layout_bytes += await resources.compute.run(draft.add_lengths, item, meter)
                on_progress(min(draft.read, file.size) - counted)
            elif isinstance(item, Damage):
                if file.size:  # an empty file has never counted as a record
                    draft.add_damage(item)
            elif item:
                raise item.copy()
            else:
                on_progress(file.size - counted)
                ended[number], ended_bytes = drafts.pop(number), ended_bytes + file.size
                if len(ended) >= _FILES_PER_GROUP or ended_bytes >= _BYTES_PER_GROUP:
                    await resources.disk.run(store_ended)
                    ended_bytes = 0
    await resources.disk.run(store_ended)
