"""A folder on this machine."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from recordfeed_engine.core.errors import (
    DataLoss,
    Error,
    NotFound,
    PermissionDenied,
    Unavailable,
    quoted,
)
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Bytes, Table
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import File, Folder, join

_NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class LocalStorage:
    """Holds no descriptor between reads: each read opens the path and checks what it finds."""

    window = 16 * MIB
    is_local = True

    def __init__(self, root: str, disk: Pool, follow_symlinks: bool = False) -> None:
        self.root = os.path.abspath(root)
        self._real_root = os.path.realpath(root)
        self._disk = disk
        self._tells_if_cached = bool(_NO_WAIT)
        self._follow_symlinks = follow_symlinks

    def find(self, path: str) -> File | Folder | None:
        location = os.path.join(self._real_root, path)
        # Before stat, so that the answer does not tell what exists outside.
        if not self._follow_symlinks and not self._contains(os.path.realpath(location)):
            raise PermissionDenied(
                f"{quoted(path)} leads outside ROOT through a symbolic link; "
                "start the server with --follow-symlinks to allow that",
                file=path,
            )
        try:
            with _explained(path):
                return _entry(path, os.stat(location))
        except NotFound:
            return None

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        with _explained(folder), os.scandir(os.path.join(self._real_root, folder)) as listing:
            for child in listing:
                if not wanted(child.name):
                    continue
                path = join(folder, child.name)
                if child.is_symlink():
                    if (entry := self.find(path)) is None:
                        raise NotFound(f"{quoted(path)} is a broken symbolic link", file=path)
                else:
                    try:  # entering `_explained` for each file would cost as much as its stat
                        entry = _entry(path, child.stat())
                    except OSError as error:
                        raise _our_error(error, path) from None
                if entry:
                    yield entry

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        return await self._disk.run(self._read, file, offset, size)

    def read_if_cached(self, file: File, offset: int, size: int) -> Bytes | None:
        try:
            return self._read(file, offset, size, _NO_WAIT) if self._tells_if_cached else None
        except Unavailable as failure:
            # Network filesystems cannot tell, and even opening a file there may wait.
            self._tells_if_cached = isinstance(failure.__context__, BlockingIOError)
            return None

    @contextmanager
    def opened(self, file: File) -> Iterator[int]:
        try:
            # O_NONBLOCK: a FIFO swapped in for the file must not hang the thread.
            descriptor = self._open(file.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
                now = _entry(file.path, os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _our_error(error, file.path) from None
        if now != file:
            shorter = isinstance(now, File) and now.size < file.size
            raise _changed(file, "shortened" if shorter else "replaced")

    def _read(self, file: File, offset: int, size: int, flags: int = 0) -> Bytes:
        data, filled = np.empty(size, np.uint8), 0
        with self.opened(file) as descriptor:
            while filled < size and (
                count := os.preadv(descriptor, [data[filled:].data], offset + filled, flags)
            ):
                filled += count
        if filled == size:
            return data
        if flags:  # some kernels say "the end" for "not cached"
            return self._read(file, offset, size)
        raise _changed(file, "shortened")

    def _open(self, path: str, flags: int) -> int:
        return os.open(f"{self._real_root}/{path}", flags)

    def _contains(self, location: str) -> bool:
        return os.path.commonpath([self._real_root, location]) == self._real_root


def stamps_of(root: str, files: Sequence[File]) -> tuple[Bytes, Table]:
    """What lets a kernel open these files: their paths, each ended by a zero, and their stamps."""
    paths = [os.fsencode(os.path.join(root, file.path)) + b"\0" for file in files]
    versions = (map(int, file.version.split(":")) for file in files)
    rows = [
        (at, inode, file.size, modified % (1 << 64))
        for at, file, (inode, modified) in zip(
            accumulate(map(len, paths), initial=0), files, versions, strict=False
        )
    ]
    return np.frombuffer(b"".join(paths), np.uint8), np.array(rows, np.uint64).view(np.int64)


def _changed(file: File, how: str) -> DataLoss:
    message = f"{quoted(file.path)} was {how} or changed after it was listed"
    return DataLoss(message, file=file.path)


def _entry(path: str, status: os.stat_result) -> File | Folder | None:
    if stat.S_ISDIR(status.st_mode):
        return Folder(path, f"{status.st_dev}:{status.st_ino}")
    if stat.S_ISREG(status.st_mode):
        return File(path, status.st_size, f"{status.st_ino}:{status.st_mtime_ns}")
    return None


def _our_error(error: OSError, path: str) -> Error:
    """Without the absolute path that an OSError carries."""
    if error.errno in _ABSENT:
        return NotFound(f"{quoted(path)} no longer exists", file=path)
    kind = PermissionDenied if isinstance(error, PermissionError) else Unavailable
    return kind(f"cannot read {quoted(path)}: {error.strerror}", file=path)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _our_error(error, path) from None
