"""Lets the many patterns of one request share their listings of an object store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from recordfeed_engine.core.errors import InvalidArgument, PermissionDenied
from recordfeed_engine.files.storage.base import File, Folder, Storage


class RememberingStorage:
    """A storage that looks up each path, and lists each folder, only once.

    A mix of the sources `web-*`, `code-*` and so on would otherwise list one folder for each.
    It never sees a later change, so make one for each request.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._locks: dict[str, threading.Lock] = {}
        self._find = cache(storage.find)
        self._children: dict[str, list[tuple[str, File | Folder]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def find(self, path: str) -> File | Folder | None:
        folder, _, name = path.rpartition("/")
        if "*" in name and "*" not in folder and isinstance(self.find(folder), Folder):
            # Its folder is about to be listed for the wildcard, and that tells if it is a name too.
            with suppress(InvalidArgument, PermissionDenied):
                return next(self.children(folder, name.__eq__), None)
        with self._locks.setdefault(path, threading.Lock()):
            return self._find(path)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in self._children:
                try:
                    entries = list(self._storage.children(folder, lambda _: True))
                except InvalidArgument:  # a key that cannot be listed may be one that is not wanted
                    return self._storage.children(folder, wanted)
                self._children[folder] = [(each.path.rpartition("/")[2], each) for each in entries]
        return (entry for name, entry in self._children[folder] if wanted(name))
