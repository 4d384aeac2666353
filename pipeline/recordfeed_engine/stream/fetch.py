"""Brings the bytes of referenced records together, from memory or from their files."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error, quoted
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.native.files import NO_WAIT, STATUS_BYTES
from recordfeed_engine.core.native.jit import PADDING, Ints, Table
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import NO_BYTES
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order import reference_kernels
from recordfeed_engine.order.reference_kernels import ADDRESS, FILE, NUMBER, OFFSET, SIZE, SOURCE
from recordfeed_engine.stream import fetch_kernels
from recordfeed_engine.stream.fetch_kernels import BAD_PAYLOAD, SOUND, UNREAD, VECTOR_WORDS
from recordfeed_engine.stream.inputs import SourcePlan

_IN_FLIGHT = 64
_GATHERED_BYTES = 256 * KIB
# Neighbours closer than the first share a request, up to the second.
_GAP_BYTES, _REQUEST_BYTES = 8 * KIB, 2 * MIB


class Changed(Exception):
    """A file has no such frame where one was seen before, though its version is the same."""

    def __init__(self, file: File) -> None:
        self.file = file

    def error(self) -> Error:
        message = f"{quoted(self.file.path)} has changed since it was indexed or read; start again"
        return DataLoss(message, file=self.file.path)


class Fetch:
    """Call `read_cached`, then `read_rest` if that was not all, then `records` for each batch.

    All but `read_rest` belong on a compute thread.
    """

    def __init__(
        self, references: Table, counts: Sequence[int], sources: Sequence[SourcePlan], admit: Admit
    ) -> None:
        self._starts = [0, *accumulate(counts)]  # of each batch's references
        self._references = references
        self._sources = sources
        self._storage = sources[0].source.storage
        self._bounds = np.empty(len(references) + 1, np.int64)
        self._all_held = not reference_kernels.measure(references, self._bounds)
        self._byte_starts: list[int] = self._bounds[self._starts].tolist()
        self._gathered = range(0)  # the batches that `_records` holds
        self._admit = admit
        self.bytes_read = 0
        if not self._all_held:
            self._check(max(stop - start for start, stop in pairwise(self._byte_starts)))
            size = self._byte_starts[-1]
            admit(size if self._storage.is_local else 2 * size)  # and the store's replies
            self._data = np.empty(size + PADDING, np.uint8)
            self._verdicts = np.where(references[:, ADDRESS], SOUND, UNREAD)
            if SOUND in self._verdicts:
                reference_kernels.gather(references, self._bounds, self._data)

    def read_cached(self) -> bool:
        """Whether that was all. A read that misses sets the disk to work meanwhile."""
        if self._all_held:
            return True
        for source, rows in self._unread():
            sizes = self._references[rows, SIZE]
            self.bytes_read += int(sizes.sum()) + len(rows) * (HEADER + FOOTER)
            if self._storage.is_local and self._is_cached(source, rows.item(0)):
                self._read_local(source, rows, NO_WAIT)
        return UNREAD not in self._verdicts

    async def read_rest(self, resources: Resources) -> None:
        if self._storage.is_local:
            unread = int(np.count_nonzero(self._verdicts == UNREAD))
            each = -(-unread // _IN_FLIGHT)
            reads = (
                partial(resources.disk.run, self._read_local, source, rows[at : at + each], 0)
                for source, rows in self._unread()
                for at in range(0, len(rows), each)
            )
            await all_of(reads, _IN_FLIGHT)
        # On disk, this finds out why a read fell short.
        requests = (
            partial(self._request, source, neighbours, resources)
            for source, rows in self._unread()
            for neighbours in self._neighbours(rows)
        )
        await all_of(requests, _IN_FLIGHT)

    def records(self, batch: int) -> tuple[Records, dict[int, Error]]:
        """With the faults of those that are damaged. Raises Changed."""
        start, stop = self._starts[batch : batch + 2]
        if self._all_held:
            if batch not in self._gathered:
                self._gather_from(batch)
            first = self._starts[self._gathered.start]
            bounds = self._records.bounds[start - first : stop - first + 1]
            return Records(self._records.data, bounds), {}
        first, last = self._byte_starts[batch : batch + 2]
        damaged = np.flatnonzero(self._verdicts[start:stop] != SOUND).tolist()
        data, bounds = self._data[first : last + PADDING], self._bounds[start : stop + 1] - first
        return Records(data, bounds), {row: self._fault(start + row) for row in damaged}

    def _gather_from(self, batch: int) -> None:
        """One batch, or a few small ones, so that the parser finds them in the CPU's cache."""
        first = self._byte_starts[batch]
        self._check(self._byte_starts[batch + 1] - first)
        most = min(_GATHERED_BYTES, self._sources[0].source.limits.max_batch_bytes)
        until = max(bisect_right(self._byte_starts, first + most) - 1, batch + 1)
        self._admit(size := self._byte_starts[until] - first)
        references = self._references[self._starts[batch] : self._starts[until]]
        data, bounds = np.empty(size + PADDING, np.uint8), np.empty(len(references) + 1, np.int64)
        reference_kernels.gather(references, bounds, data)
        self._gathered, self._records = range(batch, until), Records(data, bounds)

    def _check(self, size: int) -> None:
        limits = self._sources[0].source.limits
        limits.check("max_batch_bytes", size, "bytes of records in one batch")

    def _unread(self) -> Iterator[tuple[Source, Ints]]:
        """Each source with its rows, file by file."""
        rows = np.flatnonzero(self._verdicts == UNREAD)
        files = self._references[rows, SOURCE] << 32 | self._references[rows, FILE]
        rows = rows[np.argsort(files)]
        changes = np.flatnonzero(np.diff(self._references[rows, SOURCE])) + 1
        for own in np.split(rows, changes) if len(rows) else ():
            yield self._sources[self._references.item(own.item(0), SOURCE)].source, own

    def _is_cached(self, source: Source, row: int) -> bool:
        """If not, even opening a file may wait, as on a network filesystem."""
        file = source.files[self._references.item(row, FILE)]
        offset = min(self._references.item(row, OFFSET), file.size - 1)
        return self._storage.read_if_cached(file, offset, 1) is not None

    def _read_local(self, source: Source, rows: Ints, flags: int) -> None:
        scratch = np.empty(STATUS_BYTES, np.uint8), np.empty(VECTOR_WORDS, np.int64)
        places = self._references, rows, self._bounds, self._data, self._verdicts
        paths, stamps = source.stamps
        fetch_kernels.read_frames(paths, stamps, flags, *places, *scratch)

    def _neighbours(self, rows: Ints) -> list[Ints]:
        rows = rows[np.lexsort((self._references[rows, OFFSET], self._references[rows, FILE]))]
        files, starts = self._references[rows, FILE], self._references[rows, OFFSET]
        gaps = starts[1:] - (starts + self._references[rows, SIZE])[:-1]
        is_apart = (np.diff(files) != 0) | (np.diff(starts // _REQUEST_BYTES) != 0)
        return np.split(rows, np.flatnonzero(is_apart | (gaps > _GAP_BYTES)) + 1)

    async def _request(self, source: Source, rows: Ints, resources: Resources) -> None:
        file = source.files[self._references.item(rows.item(0), FILE)]
        last = self._references[rows[-1]]
        start = self._references.item(rows.item(0), OFFSET)
        stop = min(int(last[OFFSET] + last[SIZE]) + HEADER + FOOTER, file.size)
        stored = await self._storage.read(file, start, stop - start) if stop > start else NO_BYTES
        places = self._references, rows, self._bounds, self._data, self._verdicts
        await resources.compute.run(fetch_kernels.copy_frames, stored, start, *places)

    def _fault(self, row: int) -> Error:
        source, number = self._references[row, [SOURCE, NUMBER]].tolist()
        plan, file = self._sources[source], self._references.item(row, FILE)
        if self._verdicts[row] == BAD_PAYLOAD:
            return DataLoss("the record's checksum is wrong")
        index = plan.index.files[file] if plan.index else None
        if index is None or not index.is_cut or number != len(index) - 1:
            raise Changed(plan.source.files[file])
        return DataLoss(
            "the file is truncated here, or its framing is damaged, and the rest is lost"
        )
