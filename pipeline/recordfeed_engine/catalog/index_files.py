"""Indexes as they are kept on disk. They are only a cache, so any doubt means building anew.

A file is a header, four bytes a record, some JSON for faults, and a CRC-32 of all that. It is
written in place: if the writer is killed, the checksum shows that, and the next build replaces it.
"""

import hashlib
import json
import logging
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from recordfeed_engine.core.errors import DataLoss, InvalidArgument
from recordfeed_engine.core.private_folders import make_private
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.index import FileIndex, FileLengths, Layouts

log = logging.getLogger("recordfeed")

_MAGIC, _VERSION = b"RFIX", 1
_HEADER = struct.Struct("<4sHHQ16s")  # magic, version, flags, records, whose it is
_IS_PLAIN, _IS_CUT, _IS_WIDE, _HAS_DAMAGE = 1, 2, 4, 8  # wide lengths take eight bytes a record
# Lengths that count frames are stored with their layouts, all in eight bytes: the number of
# records, their lengths, the layouts' splits, and then their pairs.
_HAS_LAYOUTS = 16
# A data file's lengths for different selectors lie in numbered slots, so that trying conditions
# cannot fill the disk. A selector takes the first that is free of a few that its digest names.
_SLOTS_TRIED, _FIRST_SLOTS = 8, 64
_FAULTS = {kind.code: kind for kind in (DataLoss, InvalidArgument)}


class IndexFiles:
    """Every method blocks. `root` makes files' names absolute, so any ROOT finds their indexes."""

    def __init__(self, folder: Path | None, root: str) -> None:
        self.folder = folder
        self._root = (root if "://" in root else os.path.realpath(root)).rstrip("/")
        self._has_warned = self._is_prepared = False

    def load_index(self, file: File) -> FileIndex | None:
        if (found := self._load(self._stem(file) + ".index", [self._owner(file)])) is None:
            return None
        flags, sizes, _ = found
        return FileIndex(sizes, *(bool(flags & bit) for bit in (_IS_PLAIN, _IS_CUT, _HAS_DAMAGE)))

    def load_lengths(self, file: File, selector: str) -> FileLengths | None:
        owners = self._owners(file, selector)
        if (found := self._load(self._slot(file, selector), owners)) is None:
            return None
        flags, values, listed = found
        faults = {
            details["record"]: _FAULTS[code](message, **details)
            for code, message, details in listed
        }
        numbers = values.view(f"i{values.itemsize}")
        if not flags & _HAS_LAYOUTS:
            return FileLengths(numbers, faults)
        _, lengths, splits, pairs = np.split(numbers, np.cumsum([1, numbers[0], numbers[0] + 1]))
        return FileLengths(lengths.astype(np.int32), faults, Layouts(pairs.view(np.uint64), splits))

    def store_index(self, file: File, index: FileIndex) -> bool:
        """Return whether it could be stored."""
        flags = _IS_PLAIN * index.is_plain + _IS_CUT * index.is_cut + _HAS_DAMAGE * index.has_damage
        return self._store(self._stem(file) + ".index", self._owner(file), flags, index.sizes, [])

    def store_lengths(self, file: File, selector: str, lengths: FileLengths) -> bool:
        faults = [(each.code, each.message, each.details) for each in lengths.faults.values()]
        owner = self._owners(file, selector)[bool(faults)]
        values, layouts = lengths.lengths, lengths.layouts
        if layouts:
            values = np.concatenate(
                [[len(values)], values, layouts.splits, layouts.pairs.view("i8")]
            )
        flags = _IS_WIDE * (values.itemsize == 8) + _HAS_LAYOUTS * bool(layouts)
        return self._store(self._slot(file, selector), owner, flags, values, faults)

    def forget(self, file: File) -> None:
        if self.folder:
            with suppress(OSError):
                for path in self.folder.glob(self._stem(file) + ".*"):
                    path.unlink()

    def _stem(self, file: File) -> str:
        return _digest(self._root + "/" + file.path).hex()

    def _owner(self, file: File, selector: object = "") -> bytes:
        return _digest(self._root + "/" + file.path, file.size, file.version, selector)

    def _owners(self, file: File, selector: str) -> tuple[bytes, bytes]:
        """Lengths fit any ROOT, unless they have faults, which name the file as one ROOT does."""
        return self._owner(file, selector), self._owner(file, (selector, file.path))

    def _slot(self, file: File, selector: str) -> str:
        """Name the slot that holds these lengths, or else the one to put them in."""
        first, *others = _digest(selector)[:_SLOTS_TRIED]
        stem, owners = self._stem(file), self._owners(file, selector)
        names = [f"{stem}.lengths{slot}" for slot in (first % _FIRST_SLOTS, *others)]
        for name in names if self.folder else ():
            try:
                with open(f"{self.folder}/{name}", "rb", buffering=0) as stored:
                    if _HEADER.unpack(stored.read(_HEADER.size))[-1] in owners:
                        return name
            except (OSError, struct.error):
                return name
        return names[-1]

    def _load(self, name: str, owners: Sequence[bytes]) -> tuple[int, Array, Any] | None:
        if self.folder is None:
            return None
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as stored:
                data = stored.readall()
            magic, version, flags, count, owner = _HEADER.unpack_from(data)
        except (OSError, struct.error):
            return None
        if (magic, version) != (_MAGIC, _VERSION) or owner not in owners:
            return None
        if zlib_ng.crc32(memoryview(data)[:-4]).to_bytes(4, "little") != data[-4:]:
            return None
        values = np.frombuffer(data, "<u8" if flags & _IS_WIDE else "<u4", count, _HEADER.size)
        return flags, values, json.loads(data[_HEADER.size + values.nbytes : -4])

    def _store(self, name: str, owner: bytes, flags: int, values: Array, faults: Any) -> bool:
        if self.folder is None:
            return False
        header = _HEADER.pack(_MAGIC, _VERSION, flags, len(values), owner)
        try:
            if not self._is_prepared or not self.folder.exists():  # it may be deleted at any time
                self._prepare(self.folder)
            with open(f"{self.folder}/{name}", "wb") as stored:
                checksum = 0
                for piece in (header, values.data, json.dumps(faults).encode()):
                    stored.write(piece)
                    checksum = zlib_ng.crc32(piece, checksum)
                stored.write(checksum.to_bytes(4, "little"))
        except OSError as error:
            if not self._has_warned:
                log.warning("indexes are kept only in memory: %s", error)
            self._has_warned = True
            return False
        return True

    def _prepare(self, folder: Path) -> None:
        make_private(folder)
        self._is_prepared = True
        # An older release wrote a hidden draft first, which stayed for ever if it was killed.
        for draft in folder.glob(".*"):
            with suppress(OSError):
                draft.unlink()


def _digest(*described: object) -> bytes:
    return hashlib.sha256(ascii(described).encode()).digest()[:16]
