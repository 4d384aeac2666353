"""Reads a run of records as they are stored, for people to look at."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import closing

import numpy as np

from recordfeed_engine.batch.messages.json_format import plain_json
from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.batch.selection.strings import fingerprints
from recordfeed_engine.catalog.catalog import Catalog, nothing_chosen
from recordfeed_engine.catalog.choice import Choice, Part
from recordfeed_engine.catalog.survey.specless import contents_json
from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.memory import Allowance, Meter
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.warnings import Doubts, Notice
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.scan import Scan

_STORED_BYTES_PER_PIECE = 256 * KIB
_GROWTH = 24  # a one-byte integer is eight in protobuf, eight in an array, and then text


async def record_lines(
    catalog: Catalog, choice: Choice, skip: int, limit: int, show_faults: bool, one_in: int = 1
) -> AsyncGenerator[bytes, None]:
    """JSON lines, a few at a time. The caller closes it.

    A fault on the way is raised or, with `show_faults`, takes a record's place and line. Where a
    dataset declares its counts, the line for a shard's lost rest takes the place of all those
    records, so that later ones have the same `skip` whether or not that shard was read.
    """
    source, resources = choice.source, catalog.resources
    doubts = Doubts(only_warn=True)
    selector = await catalog.selector(choice.where, None, source, doubts)
    parts = await catalog.parts(choice, catalog.deadline())
    parts = parts or [Part(file) for file in range(len(source.files))]
    declared = None
    if selector is None and one_in == 1:
        declared = source.declared_counts
        parts, skip = _after(parts, declared or catalog.known_counts(source), skip)
    with (
        Scan(source, resources, [part.file for part in parts], lanes=1) as scan,
        closing(Allowance(resources.budget, "decoding a record")) as memory,
    ):
        page = _Page(skip, limit, show_faults, [*source.warnings, *doubts.warnings])
        for part in parts:
            path = source.files[part.file].path
            reached = 0  # the number of the file's next record
            while item := (await anext(scan))[1]:
                if not isinstance(item, Chunk):
                    if not isinstance(item, Damage | DataLoss):
                        raise item
                    # A bare DataLoss says that the file holds more or fewer than is declared.
                    damage = item if isinstance(item, Damage) else Damage(item)
                    places = _places_taken(damage, reached, part, declared)
                    if places and (line := page.damage_line(path, damage, places)):
                        yield line
                    reached += 1
                else:
                    reached = item.first.number + len(item)
                    meter = Meter(source.limits, memory)
                    found = await resources.compute.run(
                        _Found, path, item, part, selector, one_in, meter
                    )
                    for piece, size in found.pieces(page.take(found)):
                        memory.claim(scan, _GROWTH * size)
                        yield page.warned(await resources.compute.run(found.lines, piece))
                    page.raise_fault(found)
                    if part.stop is not None and reached >= part.stop:
                        scan.abandon(part.file)
                if not page.limit:
                    return
                if isinstance(item, Error):  # it is the file's last item
                    break
    if choice.where and not page.passed and one_in == 1:
        raise nothing_chosen(choice.where)


def _after(
    parts: Sequence[Part], counts: Sequence[int | None], skip: int
) -> tuple[Sequence[Part], int]:
    """Return the parts that `skip` does not pass over whole, and what is left to skip."""
    for index, (file, first, stop) in enumerate(parts):
        stop = counts[file] if stop is None else stop
        if stop is None or stop - first > skip:
            return parts[index:], skip
        skip -= stop - first
    return [], skip


def _places_taken(damage: Damage, number: int, part: Part, declared: Sequence[int] | None) -> int:
    """Return how many of the part's records this damage, at the record `number`, stands for."""
    if part.stop is not None and number >= part.stop:
        return 0
    if not damage.loses_rest:
        return int(number >= part.first)
    if not declared:
        return 1
    return max((part.stop or declared[part.file]) - max(number, part.first), 1)


class _Found:
    """The records of a chunk that are chosen, or that cannot be judged."""

    def __init__(
        self,
        path: str,
        chunk: Chunk,
        part: Part,
        selector: Selector | None,
        one_in: int,
        meter: Meter,
    ) -> None:
        self._path = path
        self._chunk = chunk
        numbers = chunk.first.number + np.arange(len(chunk))
        marked = (numbers >= part.first) & (part.stop is None or numbers < part.stop)
        if one_in > 1:  # by a hash, since every n-th record would miss whatever alternates
            marked &= fingerprints(numbers + (part.file << 40)) % np.uint64(one_in) == 0
        self._faults: dict[int, Error] = {}
        self.sound = np.ones(len(chunk), bool)
        if selector and marked.any():
            chosen, _, self._faults = selector.select(chunk.records(), meter)
            meter.release()
            self.sound[list(self._faults)] = False
            marked &= chosen | ~self.sound
        self.indexes = np.flatnonzero(marked)

    def fault(self, index: int) -> Error:
        offset, number = self._chunk.place(index)
        return self._faults[index].at(self._path, number, offset)

    def pieces(self, indexes: Ints) -> list[tuple[Ints, int]]:
        """Group these records into pieces of a bounded size, and give each piece's stored bytes."""
        sizes = np.diff(self._chunk.bounds)[indexes]
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _STORED_BYTES_PER_PIECE)) + 1
        pieces = zip(np.split(indexes, starts), np.split(sizes, starts), strict=True)
        return [(piece, int(own.sum())) for piece, own in pieces if len(piece)]

    def lines(self, indexes: Ints) -> bytes:
        return b"".join(map(self._line, indexes.tolist()))

    def _line(self, index: int) -> bytes:
        if index in self._faults:
            return _fault_line(self._path, self.fault(index))
        record, (offset, number) = self._chunk.record(index).tobytes(), self._chunk.place(index)
        place = {"file": self._path, "record": number, "offset": offset, "size": len(record)}
        return b"%b,%b\n" % (plain_json(place)[:-1], contents_json(record)[1:])


class _Page:
    """Counts off the lines to pass over, and those to give."""

    def __init__(
        self, skip: int, limit: int, show_faults: bool, warnings: Sequence[Notice]
    ) -> None:
        self.limit = limit
        self.passed = 0
        self._skip = skip
        self._show_faults = show_faults
        self._warnings = warnings

    def take(self, found: _Found) -> Ints:
        """Return the records to give, up to the first fault that is to be raised."""
        faulty = np.flatnonzero(~found.sound[found.indexes])
        count = len(found.indexes) if self._show_faults or not len(faulty) else int(faulty[0])
        return found.indexes[self._advance(count)]

    def raise_fault(self, found: _Found) -> None:
        """Raise the first fault among these records, unless the page filled up before it."""
        faulty = found.indexes[~found.sound[found.indexes]]
        if len(faulty) and self.limit and not self._show_faults:
            raise found.fault(int(faulty[0]))

    def damage_line(self, path: str, damage: Damage, places: int) -> bytes | None:
        """Return one line for damage that takes so many records' places, unless it is skipped."""
        if not self._show_faults:
            raise damage.error
        shown = min(places, self.passed + places - self._skip)
        self.passed += places
        if shown <= 0:
            return None
        self.limit -= 1
        return self.warned(_fault_line(path, damage.error, shown))

    def warned(self, lines: bytes) -> bytes:
        """The first line of all carries the warnings."""
        warnings, self._warnings = self._warnings, ()
        if not warnings:
            return lines
        first, _, rest = lines.partition(b"}\n")
        return b'%b,"warnings":%b}\n%b' % (first, plain_json(list(warnings)), rest)

    def _advance(self, count: int) -> slice:
        """Count off so many more records, and return which of them to give."""
        start = min(max(self._skip - self.passed, 0), count)
        stop = min(start + self.limit, count)
        self.passed += count
        self.limit -= stop - start
        return slice(start, stop)


def _fault_line(path: str, error: Error, places: int = 1) -> bytes:
    place = {name: error.details.get(name) for name in ("record", "offset")}
    place |= {"stands_for": places} if places > 1 else {}
    return plain_json({"file": path, **place, "error": error.as_json()}) + b"\n"
