"""Indexes as they are kept on disk. They are only a cache, so any doubt means building anew.

A file is a header, four bytes a record, some JSON for faults, and a CRC-32 of all that.
"""

import hashlib
import json
import logging
import os
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from recordfeed_engine.core.errors import DataLoss, InvalidArgument
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.index import FileIndex, FileLengths

log = logging.getLogger("recordfeed")

_MAGIC, _VERSION = b"RFIX", 1
_HEADER = struct.Struct("<4sHHQ16s")  # magic, version, flags, records, whose it is
_IS_PLAIN, _IS_CUT, _IS_WIDE = 1, 2, 4  # wide lengths take eight bytes a record
_SELECTORS_PER_FILE = 64  # so that trying conditions cannot fill the disk
_FAULTS = {kind.code: kind for kind in (DataLoss, InvalidArgument)}


class IndexFiles:
    """Every method blocks. `root` makes files' names absolute, so any ROOT finds their indexes."""

    def __init__(self, folder: Path | None, root: str) -> None:
        self.folder = folder
        self._root = (root if "://" in root else os.path.realpath(root)).rstrip("/")
        self._has_warned = False

    def load_index(self, file: File) -> FileIndex | None:
        if (found := self._load(file, "")) is None:
            return None
        flags, sizes, _ = found
        return FileIndex(sizes, bool(flags & _IS_PLAIN), bool(flags & _IS_CUT))

    def load_lengths(self, file: File, selector: str) -> FileLengths | None:
        if (found := self._load(file, selector)) is None:
            return None
        flags, lengths, listed = found
        faults = {
            details["record"]: _FAULTS[code](message, **details)
            for code, message, details in listed
        }
        return FileLengths(lengths.view(np.int64 if flags & _IS_WIDE else np.int32), faults)

    def store_index(self, file: File, index: FileIndex) -> bool:
        flags = _IS_PLAIN * index.is_plain + _IS_CUT * index.is_cut
        return self._store(file, "", flags, index.sizes, [])

    def store_lengths(self, file: File, selector: str, lengths: FileLengths) -> bool:
        faults = [(each.code, each.message, each.details) for each in lengths.faults.values()]
        flags = _IS_WIDE * (lengths.lengths.itemsize == 8)
        return self._store(file, selector, flags, lengths.lengths, faults)

    def forget(self, file: File) -> None:
        if self.folder:
            with suppress(OSError):
                for path in self.folder.glob(self._path(file, "").stem + ".*"):
                    path.unlink()

    def _path(self, file: File, selector: str) -> Path:
        assert self.folder is not None
        name = _digest(self._root + "/" + file.path).hex()
        slot = _digest(selector)[0] % _SELECTORS_PER_FILE
        return self.folder / (f"{name}.lengths{slot}" if selector else f"{name}.index")

    def _owner(self, file: File, selector: str) -> bytes:
        # What a selector found names the file as this ROOT does.
        return _digest(
            self._root + "/" + file.path,
            file.size,
            file.version,
            selector and (selector, file.path),
        )

    def _load(self, file: File, selector: str) -> tuple[int, Array, Any] | None:
        if self.folder is None:
            return None
        try:
            data = self._path(file, selector).read_bytes()
            magic, version, flags, count, owner = _HEADER.unpack_from(data)
        except (OSError, struct.error):
            return None
        if (magic, version, owner) != (_MAGIC, _VERSION, self._owner(file, selector)):
            return None
        if zlib_ng.crc32(memoryview(data)[:-4]).to_bytes(4, "little") != data[-4:]:
            return None
        values = np.frombuffer(data, "<u8" if flags & _IS_WIDE else "<u4", count, _HEADER.size)
        return flags, values, json.loads(data[_HEADER.size + values.nbytes : -4])

    def _store(self, file: File, selector: str, flags: int, values: Array, faults: Any) -> bool:
        if self.folder is None:
            return False
        header = _HEADER.pack(_MAGIC, _VERSION, flags, len(values), self._owner(file, selector))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".", delete=False) as draft:
                try:
                    checksum = 0
                    for piece in (header, values.data, json.dumps(faults).encode()):
                        draft.write(piece)
                        checksum = zlib_ng.crc32(piece, checksum)
                    draft.write(checksum.to_bytes(4, "little"))
                    draft.flush()
                    os.chmod(draft.name, 0o644)  # it may be built by another user than the server's
                    os.replace(draft.name, self._path(file, selector))
                except OSError:
                    os.unlink(draft.name)
                    raise
        except OSError as error:
            if not self._has_warned:
                log.warning("indexes are kept only in memory: %s", error)
            self._has_warned = True
            return False
        return True


def _digest(*described: object) -> bytes:
    return hashlib.sha256(ascii(described).encode()).digest()[:16]
