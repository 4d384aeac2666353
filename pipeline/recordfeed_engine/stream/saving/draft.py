"""A folder that appears whole or not at all. It is filled under a hidden name, then renamed.

Its writer holds a lock on it, which the system drops when the writer dies. So a hidden folder
that can be locked is a leftover, in this process or any other.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from recordfeed_engine.core.errors import (
    Conflict,
    Unavailable,
    quoted,
)
from recordfeed_engine.files.writing import folders

_SUFFIX = ".recordfeed-partial"
_BUFFER_BYTES = 1 << 20


def explained(action: str, name: str) -> AbstractContextManager[None]:
    return folders.explained(f"{action} the snapshot {quoted(name)}")


class Draft:
    """Every method blocks. `discard` may overtake a call that was abandoned on another thread."""

    def __init__(self, destination: Path, data_file: str) -> None:
        self._destination = destination
        self._folder = destination.with_name(f".{destination.name}{_SUFFIX}")
        self._data_path = self._folder / data_file
        self._data: int | None = None
        self._owned = self._discarded = False
        self._descriptors = ExitStack()
        self._busy = threading.Lock()

    def begin(self) -> None:
        with self._step():
            self._check_free()
            self._folder.mkdir(parents=True, exist_ok=True)
            self._owned = self._descriptors.enter_context(folders.locked(self._folder))
            if not self._owned:
                raise Conflict(f"the snapshot {quoted(self._destination.name)} is being written")
            self._check_free()
            for leftover in self._folder.iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def append(self, pieces: Sequence[bytes]) -> None:
        with self._step():
            if self._data is None:
                self._data_path.parent.mkdir(parents=True)
                self._data = os.open(self._data_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                self._descriptors.callback(os.close, self._data)
            with open(self._data, "wb", _BUFFER_BYTES, closefd=False) as file:
                file.writelines(pieces)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Each file is synced before the next is begun, so the last may vouch for all."""
        with self._step():
            if self._data is not None:
                os.fsync(self._data)
                folders.sync(self._data_path.parent)
                folders.sync(self._data_path.parent.parent)
            for name, content in files.items():
                (self._folder / name).write_bytes(content)
                folders.sync(self._folder / name)
            folders.sync(self._folder)
            self._check_free()
            self._folder.rename(self._destination)  # this replaces nothing but an empty folder
            self._owned = False
            for parent in self._destination.parents:  # `begin` may have made any of them
                if os.access(parent, os.R_OK | os.W_OK):
                    folders.sync(parent)

    def discard(self) -> None:
        """Ends every draft. One that was published stays."""
        with self._busy, self._descriptors:
            self._discarded = True
            if self._owned:
                self._owned = False
                shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._busy, explained("write", self._destination.name):
            if self._discarded:
                raise Unavailable("the snapshot was given up")
            yield

    def _check_free(self) -> None:
        place = self._destination
        if os.path.lexists(place) and (
            place.is_symlink() or not place.is_dir() or place.is_mount() or any(place.iterdir())
        ):
            raise Conflict(f"{quoted(place.name)} exists already, and is never replaced")


def remove(folder: Path) -> None:
    """It vanishes at once, so that no reader finds half of it."""
    hidden = folder.rename(folder.with_name(f".{secrets.token_hex(8)}{_SUFFIX}"))
    folders.sync(folder.parent)
    shutil.rmtree(hidden, ignore_errors=True)


def remove_leftovers(parent: Path) -> None:
    with suppress(OSError):
        for folder in list(parent.glob(f".*{_SUFFIX}")):
            with suppress(OSError), folders.locked(folder) as abandoned:
                if abandoned:
                    shutil.rmtree(folder)
