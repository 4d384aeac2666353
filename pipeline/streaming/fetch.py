"""Brings the bytes of referenced records together, from memory or from their files."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from pipeline.native.files import NO_WAIT
from pipeline.native.jit import PADDING, Ints, Table
from pipeline.ordering import reference_kernels
from pipeline.ordering.reference_kernels import ADDRESS, FILE, NUMBER, OFFSET, SIZE, SOURCE
from pipeline.reading.kernels import FOOTER, HEADER
from pipeline.runtime.errors import DataLoss, Error, quoted
from pipeline.runtime.limits import KIB, MIB
from pipeline.runtime.resources import Resources
from pipeline.runtime.tasks import all_of
from pipeline.storage.base import File
from pipeline.streaming import fetch_kernels
from pipeline.streaming.fetch_kernels import BAD_PAYLOAD, SOUND, UNREAD
from pipeline.streaming.inputs import SourcePlan
from pipeline.tensors.records import Admit, Records
from pipeline.tensors.types import NO_BYTES

_IN_FLIGHT = 64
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
        self._admit = admit
        self.bytes_read = 0
        if not self._all_held:
            self._check(int(np.diff(self._bounds[self._starts]).max()))
            size = self._bounds.item(-1)
            admit(size if self._storage.is_local else 2 * size)  # and the store's replies
            self._data = np.empty(size + PADDING, np.uint8)
            self._verdicts = np.where(references[:, ADDRESS], SOUND, UNREAD)

    def read_cached(self) -> bool:
        """Whether that was all. A read that misses sets the disk to work meanwhile."""
        if self._all_held:
            return True
        files = list(self._unread())
        self.bytes_read += sum(self._stored_bytes(rows) for _, rows in files)
        if self._storage.is_local and self._is_cached(*files[0]):
            for file, rows in files:
                self._read_local(file, rows, NO_WAIT)
        return not (self._verdicts == UNREAD).any()

    async def read_rest(self, resources: Resources) -> None:
        if self._storage.is_local:
            unread = int(np.count_nonzero(self._verdicts == UNREAD))
            each = -(-unread // _IN_FLIGHT)
            reads = (
                partial(resources.disk.run, self._read_local, file, rows[at : at + each], 0)
                for file, rows in self._unread()
                for at in range(0, len(rows), each)
            )
            await all_of(reads, _IN_FLIGHT)
        # On disk, this finds out why a read fell short.
        requests = (
            partial(self._request, file, neighbours, resources)
            for file, rows in self._unread()
            for neighbours in self._neighbours(rows)
        )
        await all_of(requests, _IN_FLIGHT)

    def records(self, batch: int) -> tuple[Records, dict[int, Error]]:
        """With the faults of those that are damaged. Raises Changed."""
        start, stop = self._starts[batch : batch + 2]
        references, first = self._references[start:stop], self._bounds.item(start)
        bounds = self._bounds[start : stop + 1] - first
        size = bounds.item(-1)
        faults = {}
        if self._all_held:  # a step at a time, so that the parser finds them in the CPU's cache
            self._check(size)
            self._admit(size)
            data = np.empty(size + PADDING, np.uint8)
        else:
            data = self._data[first : first + size + PADDING]
            damaged = np.flatnonzero(self._verdicts[start:stop] != SOUND).tolist()
            faults = {row: self._fault(start + row) for row in damaged}
        reference_kernels.gather(references, bounds, data)
        return Records(data, bounds), faults

    def _check(self, size: int) -> None:
        limits = self._sources[0].source.limits
        limits.check("max_batch_bytes", size, "bytes of records in one batch")

    def _unread(self) -> Iterator[tuple[File, Ints]]:
        """Each file with its rows, by offset."""
        rows = np.flatnonzero(self._verdicts == UNREAD)
        files = self._references[rows, SOURCE] << 32 | self._references[rows, FILE]
        order = np.lexsort((self._references[rows, OFFSET], files))
        rows, files = rows[order], files[order]
        starts = np.flatnonzero(np.diff(files, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(rows)]):
            source, file = divmod(files.item(start), 1 << 32)
            yield self._sources[source].source.files[file], rows[start:stop]

    def _stored_bytes(self, rows: Ints) -> int:
        return int(self._references[rows, SIZE].sum()) + len(rows) * (HEADER + FOOTER)

    def _is_cached(self, file: File, rows: Ints) -> bool:
        """If not, even opening a file may wait, as on a network filesystem."""
        offset = min(self._references.item(rows.item(0), OFFSET), file.size - 1)
        return self._storage.read_if_cached(file, offset, 1) is not None

    def _read_local(self, file: File, rows: Ints, flags: int) -> None:
        frame = np.empty(HEADER + FOOTER, np.uint8)
        at = frame.ctypes.data
        vectors = np.array([at, HEADER, 0, 0, at + HEADER, FOOTER])
        with self._storage.opened(file) as descriptor:
            fetch_kernels.read_frames(
                descriptor,
                flags,
                self._references,
                rows,
                self._bounds,
                self._data,
                self._data.ctypes.data,
                frame,
                vectors,
                vectors.ctypes.data,
                self._verdicts,
            )

    def _neighbours(self, rows: Ints) -> list[Ints]:
        starts = self._references[rows, OFFSET]
        ends = starts + self._references[rows, SIZE]
        is_apart = (starts[1:] - ends[:-1] > _GAP_BYTES) | (np.diff(starts // _REQUEST_BYTES) != 0)
        return np.split(rows, np.flatnonzero(is_apart) + 1)

    async def _request(self, file: File, rows: Ints, resources: Resources) -> None:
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
