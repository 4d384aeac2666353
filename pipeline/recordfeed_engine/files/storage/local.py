"""A folder on this machine."""

import ctypes
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import File, Folder, join

# Kinds of file system, as statfs(2) numbers them. Only files on these are mapped: elsewhere a page
# fault may wait for a network, and the mapping need not notice another host's writes.
_DISKS = {
    0xEF53: "ext4",
    0x58465342: "XFS",
    0x9123683E: "Btrfs",
    0x2FC12FC1: "ZFS",
    0xF2F52010: "F2FS",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
}
_FUSE = 0x65735546
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class LocalStorage:
    """Holds no descriptor between reads: each read opens the path and checks what it finds."""

    window = 16 * MIB
    is_local = True

    def __init__(self, root: str, disk: Pool, follow_symlinks: bool = False) -> None:
        self.root = os.path.abspath(root)
        self._real_root = os.path.realpath(root)
        self._disk = disk
        self._file_systems: dict[int, int] = {}  # by device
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
                return self._entry(path, os.stat(location))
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
                        entry = self._entry(path, child.stat())
                    except OSError as error:
                        raise _our_error(error, path) from None
                if entry:
                    yield entry

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        return await self._disk.run(self.read_blocking, file, offset, size)

    @contextmanager
    def opened(self, file: File) -> Iterator[int]:
        try:
            # O_NONBLOCK: a FIFO swapped in for the file must not hang the thread.
            descriptor = os.open(self._location(file.path), os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
                self._compare(file, os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _our_error(error, file.path) from None

    def check(self, file: File) -> None:
        """Blocks. Raises unless the file is still this very version."""
        with _explained(file.path):
            self._compare(file, os.stat(self._location(file.path)))

    def stamp(self, file: File) -> tuple[bytes, int, int, int]:
        """What lets a kernel open and check the file: its full path, inode, size and time."""
        inode, modified = (int(number) % (1 << 63) for number in file.version.split(":"))
        return os.fsencode(self._location(file.path)), inode, file.size, modified

    def read_blocking(self, file: File, offset: int, size: int) -> Bytes:
        data, filled = np.empty(size, np.uint8), 0
        with self.opened(file) as descriptor:
            while filled < size and (
                count := os.preadv(descriptor, [data[filled:].data], offset + filled)
            ):
                filled += count
        if filled < size:
            raise _changed(file, "shortened")
        return data

    def _compare(self, file: File, status: os.stat_result) -> None:
        if (now := self._entry(file.path, status)) != file:
            shorter = isinstance(now, File) and now.size < file.size
            raise _changed(file, "shortened" if shorter else "replaced")

    def _entry(self, path: str, status: os.stat_result) -> File | Folder | None:
        if stat.S_ISDIR(status.st_mode):
            return Folder(path, f"{status.st_dev}:{status.st_ino}")
        if not stat.S_ISREG(status.st_mode):
            return None
        if (kind := self._file_systems.get(status.st_dev)) is None:
            kind = self._file_systems[status.st_dev] = _file_system(self._location(path))
        # A FUSE mount may give an unchanged file a new inode number. 0 stands for "unknown".
        inode = 0 if kind == _FUSE else status.st_ino
        return File(path, status.st_size, f"{inode}:{status.st_mtime_ns}", kind in _DISKS)

    def _location(self, path: str) -> str:
        return f"{self._real_root}/{path}"

    def _contains(self, location: str) -> bool:
        return os.path.commonpath([self._real_root, location]) == self._real_root


def _file_system(location: str) -> int:
    """The number by which Linux knows the kind of file system that holds this file; else 0."""
    status = (ctypes.c_long * 32)()  # a `struct statfs`, which begins with that number
    if sys.platform == "linux" and ctypes.CDLL(None).statfs(os.fsencode(location), status):
        raise FileNotFoundError(errno.ENOENT, "it has just been removed")
    return int(status[0]) & 0xFFFFFFFF


def _changed(file: File, how: str) -> DataLoss:
    message = f"{quoted(file.path)} was {how} or changed after it was listed"
    return DataLoss(message, file=file.path)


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
