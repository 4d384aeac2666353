"""A folder of plain copies of files that are remote or compressed.

A finished copy is named `DIGEST-SIZE-CODEC.tfrecord`, where the digest covers the original's
place and version. It is written as `DIGEST-SIZE-RANDOM.draft`, which its writer keeps locked, and
then renamed. The names are all the bookkeeping there is, so several servers can share the folder,
and anything in it may be deleted at any time.
"""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakSet, WeakValueDictionary

import anyio

from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.private_folders import make_private
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.files.storage.local import LocalStorage

log = logging.getLogger("recordfeed")

_NAME = re.compile(r"([0-9a-f]{32})-([0-9]+)-(\w+)\.(tfrecord|draft)")
_PLAIN = "PLAIN"
_SECONDS_PER_LISTING = 1  # how long another server's work may go unseen
# An epoch reads every file once, so evicting the least recently used would leave it no hits. Only
# copies that no running stream reads, and nobody has used for this long, make room.
_IDLE_SECONDS = 3600
_SECONDS_PER_EVICTION = 60


class Copy(NamedTuple):
    file: File  # in the cache's own storage
    compression: str  # of the original


class User(Protocol):
    @property
    def digests(self) -> set[str]:
        """Of the files that it reads."""


class DataCache:
    """Every method blocks, and may be called from any thread."""

    def __init__(self, folder: str, limit: int | None, root: str, disk: Pool) -> None:
        """`root` is that of the originals. With no `limit`, a tenth of the disk stays free."""
        self._folder = Path(folder).expanduser().resolve()
        self._root = (root if "://" in root else os.path.realpath(root)).rstrip("/")
        if self._folder.is_relative_to(self._root):
            message = (
                f"--data-cache {quoted(folder)} lies under ROOT, so patterns would read it too"
            )
            raise InvalidArgument(message)
        try:
            make_private(self._folder)
        except OSError as error:
            raise InvalidArgument(f"--data-cache {quoted(folder)}: {error.strerror}") from None
        self.storage = LocalStorage(str(self._folder), disk)
        self.filling: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()  # by source
        self._limit = limit
        self._users: WeakSet[User] = WeakSet()
        self._lock = threading.RLock()
        self._names: dict[str, str] = {}  # of the finished copies, by digest
        self._drafts: dict[str, int] = {}  # this server's, with the bytes set aside for each
        self._listed_at = self._evicted_at = -float("inf")
        self._room = 0
        self._inflation = 1.0  # of the last compressed file, as a guess for the next
        self.size = self.hits = self.misses = self.filled_bytes = 0
        self._list(force=True)

    def digest_of(self, file: File) -> str:
        described = f"{self._root}/{file.path}", file.size, file.version
        return hashlib.sha256(ascii(described).encode()).hexdigest()[:32]

    def protect(self, user: User) -> None:
        """Evict none of this user's files, until it is released or forgotten."""
        with self._lock:
            self._users.add(user)

    def release(self, user: User) -> None:
        with self._lock:
            self._users.discard(user)

    def find(self, file: File) -> Copy | None:
        with self._lock:
            if (digest := self.digest_of(file)) not in self._names:
                self._list()
            name = self._names.get(digest, "")
        if not (parts := _NAME.fullmatch(name)):
            return None
        with suppress(Error, OSError):
            found = self.storage.find(name)
            if isinstance(found, File) and found.size == int(parts[2]):
                # The time of access says when it was last used. The other is part of its version.
                modified = (self._folder / name).stat().st_mtime_ns
                os.utime(self._folder / name, ns=(time.time_ns(), modified))
                return Copy(found, parts[3].removeprefix(_PLAIN))
        self.discard(name)
        return None

    def discard(self, name: str) -> None:
        """Remove a copy that is damaged, gone or in the way."""
        with self._lock, suppress(OSError):
            digest, size, _ = name.split("-")
            if self._names.get(digest) == name:
                del self._names[digest]
                self._add(-int(size))
            (self._folder / name).unlink()

    def begin(self, file: File, compression: str, is_needed: bool) -> "Draft | None":
        """A draft for this file's copy, or None if there is no room.

        If the stream cannot run without the copy, any that no stream reads may be evicted for it.
        """
        with self._lock:
            self._list(force=not self._folder.exists())
            # Files inflate alike, so few drafts are begun only to be given up.
            size = int(file.size * self._inflation) if compression and not is_needed else file.size
            draft = Draft(self, self._folder, file, compression, is_needed)
            if self.set_aside(draft, size) and draft.open(size):
                return draft
            draft.close()
            return None

    def set_aside(self, draft: "Draft", size: int) -> bool:
        """Whether the draft may grow to this size."""
        with self._lock:
            more = size - self._drafts.get(draft.identity, 0)
            if more > self._room:
                self._list(force=draft.is_needed)
                self._evict(more, draft)
            if more > max(self._room, 0):
                return False
            self._drafts[draft.identity] = self._drafts.get(draft.identity, 0) + max(more, 0)
            self._add(max(more, 0))
            return True

    def end(self, draft: "Draft", name: str | None) -> None:
        """A draft has become the copy of this name or, given None, has been removed."""
        with self._lock:
            self._add(-self._drafts.pop(draft.identity, 0))
            if name and self._names.get(draft.digest) != name:
                self._names[draft.digest] = name
                self._add(draft.written)
                self.filled_bytes += draft.written
            if draft.compression and (name or draft.written > draft.file.size * self._inflation):
                self._inflation = draft.written / max(draft.file.size, 1)

    def _add(self, size: int) -> None:
        self.size += size
        self._room -= size

    def _list(self, force: bool = False) -> None:
        """Learn what other servers, or someone's `rm`, have done, and remove abandoned drafts."""
        if not force and time.monotonic() < self._listed_at + _SECONDS_PER_LISTING:
            return
        self._names, self.size, self._room = {}, sum(self._drafts.values()), 0
        with suppress(OSError):
            make_private(self._folder)
            for parts in filter(None, map(_NAME.fullmatch, os.listdir(self._folder))):
                if parts[4] == "tfrecord":
                    self._names[parts[1]] = parts[0]
                    self.size += int(parts[2])
                elif parts[3] not in self._drafts:
                    self.size += _size_if_alive(self._folder / parts[0], int(parts[2]))
            if self._limit is None:
                disk = shutil.disk_usage(self._folder)
                self._room = disk.free - disk.total // 10 - sum(self._drafts.values())
            else:
                self._room = self._limit - self.size
        self._listed_at = time.monotonic()

    def _evict(self, size: int, draft: "Draft") -> None:
        if not draft.is_needed and time.monotonic() < self._evicted_at + _SECONDS_PER_EVICTION:
            return
        wanted, used = {digest for user in self._users for digest in user.digests}, {}
        for digest, name in self._names.items():
            with suppress(OSError):
                if digest not in wanted:
                    used[name] = (self._folder / name).stat().st_atime
        for name in sorted(used, key=used.__getitem__):
            if self._room < size and (draft.is_needed or used[name] < time.time() - _IDLE_SECONDS):
                self.discard(name)
        if self._room < size:
            self._evicted_at = time.monotonic()


class Draft:
    """One copy while it is written. A failure only gives it up, since no stream depends on it."""

    def __init__(
        self,
        cache: DataCache,
        folder: Path,
        file: File,
        compression: str,
        is_needed: bool,
    ) -> None:
        self.file, self.compression = file, compression
        self.is_needed = is_needed
        self.digest, self.identity = cache.digest_of(file), secrets.token_hex(8)
        self.written = 0
        self._cache = cache
        self._path = folder
        self._descriptor: int | None = None
        self._lock = threading.Lock()  # a cancelled reader closes it while a thread may write

    def open(self, size: int) -> bool:
        self._path /= f"{self.digest}-{size}-{self.identity}.draft"
        try:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        except OSError as error:
            log.warning("the data cache cannot be written: %s", error.strerror)
            return False
        return True

    def write(self, data: Bytes) -> bool:
        """Whether it is still being written."""
        with self._lock, suppress(OSError):
            self.written += len(data)
            if self._descriptor is not None and self._cache.set_aside(self, self.written):
                while len(data):
                    data = data[os.write(self._descriptor, data.data) :]
                return True
        self.close()
        return False

    def finish(self) -> bool:
        """Whether the copy is now there."""
        name = f"{self.digest}-{self.written}-{self.compression or _PLAIN}.tfrecord"
        is_there = False
        with self._lock, suppress(OSError):
            if self._descriptor is not None:
                self._path.rename(self._path.with_name(name))
                self._cache.end(self, name)
                is_there = True
        self.close()
        return is_there

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                with suppress(OSError):
                    self._path.unlink()
                os.close(self._descriptor)
                self._descriptor = None
        self._cache.end(self, None)


def _size_if_alive(draft: Path, expected_size: int) -> int:
    """Another server's draft counts as what it will be. One that nobody holds is removed."""
    with suppress(FileNotFoundError), draft.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return max(expected_size, draft.stat().st_size)
        draft.unlink()
    return 0
