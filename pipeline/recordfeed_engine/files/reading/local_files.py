"""Knows where a stream's files lie on this machine, and keeps some of them mapped."""

import os
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import GIB, KIB
from recordfeed_engine.core.native.files import STAMP_COLUMNS
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.files.reading.kernels import HEADER, starts_with_frame
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.files.storage.data_cache import Copy
from recordfeed_engine.files.storage.local import LocalStorage
from recordfeed_engine.files.storage.mappings import CAN_MAP, Mapping, guard_mappings, map_file

SMALL_FILE = 64 * KIB  # reading a file of this size costs less than mapping it
LARGE_RECORD = 32 * KIB  # from this size on, a read of its own costs little beside its bytes

# A row of the table is a file's stamp, then where it is mapped or else 0, and then its access.
MAPPED_AT, ACCESS, FILE_COLUMNS = range(STAMP_COLUMNS, STAMP_COLUMNS + 3)
# How a job gets a file's records: not known yet, from a mapping, by pread, from its storage, or
# only once the data cache has been given a plain copy again.
UNKNOWN, BY_MAPPING, BY_READING, BY_REQUEST, NEEDS_COPY = range(5)

# Past either bound everything is unmapped, and mapped again as it is needed. Linux keeps 8 bytes
# of page tables for every 4 KiB that has been touched.
_MOST_MAPPED_FILES, _MOST_TOUCHED_BYTES = 4096, 4 * GIB


class BadCopy(Error):
    """A cached copy is damaged or gone. The file itself may well be sound.

    Whoever reads through a copy catches this, so no user sees it.
    """

    code = "unavailable"

    def __init__(self, row: int, bad: Copy | None) -> None:
        super().__init__("a copy in the data cache is damaged")
        self.row, self.bad = row, bad

    def copy(self) -> Self:
        return type(self)(self.row, self.bad)


class _Generation:
    """Mappings that were made together. A job that may have seen their addresses holds this.

    It may also see those of later generations, so each keeps its successor alive.
    """

    def __init__(self) -> None:
        self.mappings: dict[int, Mapping] = {}
        self.replaced: list[Mapping] = []
        self.touched_bytes = 0
        self.successor: _Generation | None = None


class LocalFiles:
    """One table row for each file of each source, filled in when the file is first needed.

    Readers and jobs use it from many threads.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        guard_mappings()
        self._sources = sources
        *first_rows, rows = accumulate((len(source.files) for source in sources), initial=0)
        self.first_rows = np.array(first_rows, np.int64)
        self.table = np.zeros((rows, FILE_COLUMNS), np.int64)
        self.generation = _Generation()
        # Touching a page that is not in memory would block a compute thread. So while jobs find
        # that their records are on the disk, they have many disk threads read them instead.
        self.is_cold = True
        self._paths: list[np.ndarray] = []  # keeps alive what the table points to
        self._lock = threading.Lock()
        # By row, the cached copies that stand in for files. Removing one makes a new dictionary,
        # so a job can tell which of its records may have come from a copy.
        self.copies: dict[int, Copy] = {}
        self.compressed: set[int] = set()  # the rows whose records only a copy can give
        if cache := sources[0].cache:
            cache.protect(self)

    def file_at(self, row: int) -> tuple[Source, File]:
        number = int(np.searchsorted(self.first_rows, row, "right")) - 1
        source = self._sources[number]
        return source, source.files[row - self.first_rows.item(number)]

    def stored_at(self, row: int, copy: Copy | None) -> tuple[LocalStorage, File]:
        """Where this copy lies or, given None, the local file itself."""
        source, file = self.file_at(row)
        return (
            (source.cache.storage, copy.file)
            if source.cache and copy
            else (source.local_storage, file)
        )

    def use_copy(self, row: int) -> Copy | None:
        """Blocks. From now on read the file's cached copy, if there is one."""
        source, file = self.file_at(row)
        if not source.cache or not (copy := source.cache.find(file)):
            return None
        codec = copy.compression
        if source.compression_type not in ("", codec, codec.removeprefix("HADOOP_")):
            return None  # reading the original gives the error for that
        with self._lock:
            if self.copies.get(row) != copy:
                self._clear_row(row)
                self.copies[row] = copy
                if codec:
                    self.compressed.add(row)
                self._fill_row(row, BY_MAPPING if CAN_MAP and copy.file.is_on_disk else BY_READING)
        return copy

    def forget_bad_copy(self, failure: BadCopy) -> None:
        """Blocks. The whole cache may have been emptied, so the other copies are checked too."""
        self._forget_copy(failure.row, failure.bad, is_bad=True)
        for row, copy in list(self.copies.items()):
            cache = self.file_at(row)[0].cache
            if cache and cache.storage.find(copy.file.path) != copy.file:
                self._forget_copy(row, copy, is_bad=False)

    @cached_property
    def digests(self) -> set[str]:
        """Blocks. What the cache calls all these files."""
        return {s.cache.digest_of(file) for s in self._sources if s.cache for file in s.files}

    def unprepared(self, rows: Ints) -> list[int]:
        """Those of these files that a job has yet to locate, or would do well to map."""
        is_unprepared = self.table[rows, ACCESS] == UNKNOWN
        if self._maps_for_jobs:
            is_unmapped = self.table[rows, MAPPED_AT] == 0
            is_unprepared |= is_unmapped & (self.table[rows, ACCESS] == BY_MAPPING)
        return rows[is_unprepared].tolist()  # type: ignore[no-any-return]

    def prepare(self, rows: Sequence[int]) -> None:
        """Blocks."""
        for row in rows:
            self._locate(row)
            if self._maps_for_jobs and self.table[row, ACCESS] == BY_MAPPING:
                is_mapped = self.mapping(row, self.copies.get(row))
                with self._lock:
                    if not is_mapped and self.table[row, ACCESS] == BY_MAPPING:
                        self.table[row, ACCESS] = BY_READING

    def mapping(self, row: int, copy: Copy | None) -> Mapping | None:
        """Blocks. A mapping of this copy or, given None, of the file itself.

        It is None if that is compressed, is better read into memory, or is no longer what the row
        stands for. On a network file system only files of large records are mapped, and only so
        that a reader can walk from one header to the next. Jobs read such records by pread.
        """
        self._locate(row)
        with self._lock:
            if self.copies.get(row) != copy or not (copy or may_map(*self.file_at(row))):
                return None
            if mapping := self.generation.mappings.get(row):
                return mapping
        storage, file = self.stored_at(row, copy)
        try:
            with storage.opened(file) as descriptor:
                header = np.frombuffer(os.pread(descriptor, HEADER, 0), np.uint8)
                is_large = int.from_bytes(header[:8], "little") >= LARGE_RECORD
                if CAN_MAP and starts_with_frame(header) and (file.is_on_disk or is_large or copy):
                    mapping = map_file(descriptor, file.size)
        except Error:
            if not copy:  # whoever reads a copy that has gone will find out, and recover
                raise
        return mapping and self._keep(row, copy, mapping)

    def note_touched(self, size: int) -> None:
        with self._lock:
            self.generation.touched_bytes += size
            if self.generation.touched_bytes > _MOST_TOUCHED_BYTES:
                self._unmap_all()

    def close(self) -> None:
        if cache := self._sources[0].cache:
            cache.release(self)
        with self._lock:
            self._unmap_all()

    @property
    def _maps_for_jobs(self) -> bool:
        """Among too many files, each would be unmapped again before it had paid for itself."""
        return len(self.table) <= _MOST_MAPPED_FILES and not self.is_cold

    def _forget_copy(self, row: int, copy: Copy | None, is_bad: bool) -> None:
        """Stop using this copy, unless another thread has done so already."""
        cache = self.file_at(row)[0].cache
        if is_bad and cache and copy and cache.storage.find(copy.file.path) == copy.file:
            cache.discard(copy.file.path)
        with self._lock:
            if copy and self.copies.get(row) == copy:
                self._clear_row(row)

    def _locate(self, row: int) -> None:
        if self.table[row, ACCESS] != UNKNOWN or self.use_copy(row):
            return
        source, file = self.file_at(row)
        with self._lock:
            if self.table[row, ACCESS] != UNKNOWN:  # another thread was quicker
                return
            if row in self.compressed:
                self.table[row, ACCESS] = NEEDS_COPY
            elif not source.storage.is_local:
                self.table[row, ACCESS] = BY_REQUEST
            else:
                is_mappable = file.is_on_disk and may_map(source, file)
                self._fill_row(row, BY_MAPPING if is_mappable else BY_READING)

    def _keep(self, row: int, copy: Copy | None, mapping: Mapping) -> Mapping | None:
        with self._lock:
            if self.copies.get(row) != copy:
                return None
            if len(self.generation.mappings) >= _MOST_MAPPED_FILES:
                self._unmap_all()
            mapping = self.generation.mappings.setdefault(row, mapping)
            if self.table[row, ACCESS] == BY_MAPPING:
                self.table[row, MAPPED_AT] = mapping.address
        return mapping

    # The methods below are called with the lock held.

    def _clear_row(self, row: int) -> None:
        if row in self.copies:
            self.copies = self.copies.copy()
            del self.copies[row]
        self.table[row, [MAPPED_AT, ACCESS]] = 0, UNKNOWN
        if mapping := self.generation.mappings.pop(row, None):
            self.generation.replaced.append(mapping)

    def _fill_row(self, row: int, access: int) -> None:
        storage, file = self.stored_at(row, self.copies.get(row))
        path, *version = storage.stamp(file)
        self._paths.append(text := np.frombuffer(path + b"\0", np.uint8))
        self.table[row, :STAMP_COLUMNS] = text.ctypes.data, *version
        self.table[row, ACCESS] = access

    def _unmap_all(self) -> None:
        """The mappings end when the last job that holds their generation does."""
        self.table[list(self.generation.mappings), MAPPED_AT] = 0
        self.generation.successor = successor = _Generation()
        self.generation = successor


def may_map(source: Source, file: File) -> bool:
    """Whether it is worth opening the file to see."""
    is_local_and_long = source.storage.is_local and file.size > SMALL_FILE
    return CAN_MAP and is_local_and_long and not source.compression_type
