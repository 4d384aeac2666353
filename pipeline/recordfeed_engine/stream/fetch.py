"""Brings the bytes of a job's records together: from memory, from mappings, or from storage."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from recordfeed_engine.core.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    Unavailable,
    quoted,
)
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.native.files import STATUS_BYTES
from recordfeed_engine.core.native.jit import PADDING, Bytes, Ints, Table
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import NO_BYTES
from recordfeed_engine.files.reading.caching import fill_cache
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.local_files import (
    ACCESS,
    BY_REQUEST,
    NEEDS_COPY,
    BadCopy,
    LocalFiles,
)
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.data_cache import Copy
from recordfeed_engine.files.storage.mappings import disk_reads
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    DAMAGED,
    FILE,
    NUMBER,
    OFFSET,
    SIZE,
    SOURCE,
)
from recordfeed_engine.stream import fetch_kernels
from recordfeed_engine.stream.fetch_kernels import BAD_FRAME, BAD_PAYLOAD, MAPPED, MISSING, READ
from recordfeed_engine.stream.inputs import SourcePlan

_READS_IN_FLIGHT = 64
_FILES_REMEMBERED = 4096
# Records that are closer than the gap share a request, up to the request's size.
_GAP_BYTES, _REQUEST_BYTES = 8 * KIB, 2 * MIB


class Changed(Exception):
    """A file has no such frame where one was seen before, though its version is the same."""

    def __init__(self, file: File) -> None:
        self.file = file

    def error(self) -> Error:
        message = f"{quoted(self.file.path)} has changed since it was indexed or read; start again"
        return DataLoss(message, file=self.file.path)


class Fetch:
    """The records of a few batches, of which `counts` gives the sizes.

    If some are `missing`, await `read_missing`. Then, on a compute thread, call `records` for each
    of the `groups` and `check_files` at the end. Nothing may be delivered before that has passed.
    """

    def __init__(
        self,
        references: Table,
        counts: Sequence[int],
        sources: Sequence[SourcePlan],
        local: LocalFiles,
        admit: Admit,
    ) -> None:
        self._references = references  # its own copy, in which it fills in addresses
        self._sources = sources
        self._local = local
        self._admit = admit
        self._limits = sources[0].source.limits
        # Whatever the addresses point into must outlive this.
        self._keeps_alive: list[object] = [local.generation]
        self._copies = local.copies
        self._file_rows, self._states = np.empty((2, len(references)), np.int64)
        bounds = np.empty(len(references) + 1, np.int64)
        files = local.first_rows, local.table, not local.is_cold
        self.missing = fetch_kernels.locate(
            references, *files, self._file_rows, self._states, bounds
        )
        self._starts = [0, *accumulate(counts)]  # of each batch's references
        self._byte_starts: list[int] = bounds[self._starts].tolist()
        largest = max(stop - start for start, stop in pairwise(self._byte_starts))
        self._limits.check("max_batch_bytes", largest, "bytes of records in one batch")
        self._reads_before: int | None = None
        self.bytes_read = 0  # that no reader has counted
        if any(is_indexed := [not plan.parallelism for plan in sources]):
            is_new = np.take(is_indexed, references[:, SOURCE]) & (self._states == MAPPED)
            self._count_as_read(np.flatnonzero(is_new))

    async def read_missing(self, resources: Resources) -> None:
        local, rows = self._local, np.flatnonzero(self._states == MISSING)
        rows = rows[np.argsort(self._file_rows[rows], kind="stable")]
        files = np.unique(self._file_rows[rows])
        if unprepared := local.unprepared(files):
            await resources.disk.run(local.prepare, unprepared)
        for row in files[local.table[files, ACCESS] == NEEDS_COPY].tolist():
            await self._copy_again(row, resources)
        if local.copies is not self._copies:
            self._copies = local.copies | self._copies
        self._admit(self._framed_bytes(rows))
        self._count_as_read(rows)

        if len(rows := rows[local.table[self._file_rows[rows], ACCESS] < BY_REQUEST]):
            waits: list[bool] = []
            is_slow = local.is_cold or not (
                local.copies or local.file_at(files.item(0))[1].is_on_disk
            )
            shares = np.array_split(rows, min(len(rows), _READS_IN_FLIGHT if is_slow else 1))
            reads = (partial(resources.disk.run, self._read_local, own, waits) for own in shares)
            await all_of(reads, _READS_IN_FLIGHT)
            local.is_cold = any(waits)
        # For a local file or a copy, this finds out why its read fell short.
        requests = (partial(self._request, each) for each in self._neighbours())
        await all_of(requests, _READS_IN_FLIGHT)

    def groups(self, most_bytes: int) -> Iterator[range]:
        """Yield consecutive batches whose records have at most so many bytes, or else one batch."""
        start, most = 0, min(most_bytes, self._limits.max_batch_bytes)
        while start < len(self._starts) - 1:
            fitting = bisect_right(self._byte_starts, self._byte_starts[start] + most) - 1
            yield range(start, start := max(fitting, start + 1))

    def records(self, batches: range) -> tuple[Records, dict[int, Error]]:
        """These batches' records, and the faults of those that are damaged. Raises Changed."""
        if self._reads_before is None:
            self._reads_before = disk_reads()
        size = self._byte_starts[batches.stop] - self._byte_starts[batches.start]
        return self._gather(self._starts[batches.start], self._starts[batches.stop], size)

    def check_files(self) -> None:
        """Raises if a mapped file has changed, since its records may then be another version's."""
        scratch = np.zeros(_FILES_REMEMBERED, np.int64), np.empty(STATUS_BYTES, np.uint8)
        files = self._local.table, self._file_rows, self._states
        while (row := fetch_kernels.changed_file(*files, *scratch)) >= 0:
            self._blame_copy(row)
            source, file = self._local.file_at(row)
            source.local_storage.check(file)
            scratch[0][:] = 0
            self._states[(self._file_rows == row) & (self._states == MAPPED)] = READ  # it is sound
        if disk_reads() != self._reads_before and MAPPED in self._states:
            self._local.is_cold = True

    def _gather(self, start: int, stop: int, size: int) -> tuple[Records, dict[int, Error]]:
        """`size` is the bytes of the references from `start` to `stop`."""
        self._admit(size)
        references, states = self._references[start:stop], self._states[start:stop]
        data, bounds = np.empty(size + PADDING, np.uint8), np.empty(stop - start + 1, np.int64)
        has_damage = fetch_kernels.gather_checked(references, states, bounds, data)
        damaged = np.flatnonzero(states > MISSING).tolist() if has_damage else ()
        return Records(data, bounds), {row: self._fault(start + row) for row in damaged}

    def _count_as_read(self, rows: Ints) -> None:
        """What comes from the data cache is not read from storage."""
        if self._local.copies:
            rows = rows[~np.isin(self._file_rows[rows], list(self._local.copies))]
        self.bytes_read += self._framed_bytes(rows)

    def _framed_bytes(self, rows: Ints) -> int:
        sizes = self._references[:, SIZE][rows]
        return int(sizes.sum()) + len(sizes) * (HEADER + FOOTER)

    def _read_local(self, rows: Ints, waits: list[bool]) -> None:
        """Blocks, and notes whether it had to wait for the disk."""
        reads_before = disk_reads()
        self._keeps_alive.append(frames := np.empty(self._framed_bytes(rows), np.uint8))
        places = self._file_rows, rows, self._references, self._states
        fetch_kernels.read_frames(
            self._local.table, *places, frames, np.empty(STATUS_BYTES, np.uint8)
        )
        waits.append(disk_reads() != reads_before)

    def _neighbours(self) -> list[Ints]:
        """The rows that are still missing, in groups that one request can get."""
        rows = np.flatnonzero(self._states == MISSING)
        rows = rows[np.lexsort((self._references[rows, OFFSET], self._file_rows[rows]))]
        starts = self._references[rows, OFFSET]
        gaps = starts[1:] - (starts + self._references[rows, SIZE])[:-1]
        is_apart = (np.diff(self._file_rows[rows]) != 0) | (np.diff(starts // _REQUEST_BYTES) != 0)
        return (
            np.split(rows, np.flatnonzero(is_apart | (gaps > _GAP_BYTES)) + 1) if len(rows) else []
        )

    def _blame_copy(self, row: int) -> None:
        """Raises BadCopy if this file's records were to come from a cached copy."""
        if copy := self._copy_of(row):
            raise BadCopy(row, copy)

    def _copy_of(self, row: int) -> Copy | None:
        return self._copies.get(row) or self._local.copies.get(row)

    async def _copy_again(self, row: int, resources: Resources) -> None:
        """A compressed file's records can be had only from a copy, and that has gone."""
        source, file = self._local.file_at(row)
        index = source.files.index(file)
        with suppress(InvalidArgument):
            await fill_cache(source, [index], [index], resources)
        if not await resources.disk.run(self._local.use_copy, row):
            message = f"the cached copy of {quoted(file.path)} has gone, and no other can be made"
            raise Unavailable(message, file=file.path)

    async def _request(self, rows: Ints) -> None:
        row = self._file_rows.item(rows.item(0))
        source, file = self._local.file_at(row)
        if copy := self._copy_of(row):
            try:
                await self._request_from(*self._local.stored_at(row, copy), rows)
            except (DataLoss, NotFound):
                raise BadCopy(row, copy) from None
        elif row in self._local.compressed:
            raise BadCopy(row, None)  # another job has given up its copy meanwhile
        else:
            await self._request_from(source.storage, file, rows)

    async def _request_from(self, storage: Storage, file: File, rows: Ints) -> None:
        offsets = self._references[rows, OFFSET]
        ends = offsets + HEADER + self._references[rows, SIZE] + FOOTER
        start, stop = offsets.item(0), min(int(ends.max()), file.size)
        stored: Bytes = await storage.read(file, start, stop - start) if stop > start else NO_BYTES
        self._keeps_alive.append(stored)
        self._references[rows, ADDRESS] = stored.ctypes.data + offsets - start + HEADER
        self._states[rows] = np.where(ends <= start + len(stored), READ, BAD_FRAME)

    def _fault(self, row: int) -> Error:
        number, index, record = self._references[row, [SOURCE, FILE, NUMBER]].tolist()
        if self._references[row, ADDRESS] != DAMAGED:
            self._blame_copy(self._file_rows.item(row))
        plan = self._sources[number]
        file = plan.source.files[index]
        if plan.source.storage.is_local:
            # What looks like damage may be a file that has changed, which must never be skipped.
            plan.source.local_storage.check(file)
        if self._states[row] == BAD_PAYLOAD:
            return DataLoss("the record's checksum is wrong")
        indexed = plan.index.files[index] if plan.index else None
        if indexed is None or not indexed.is_cut or record != len(indexed) - 1:
            raise Changed(file)
        return DataLoss(
            "the file is truncated here, or its framing is damaged, and the rest is lost"
        )
