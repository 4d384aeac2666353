"""What the pipeline needs from a place that holds files. Paths are relative to its root."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from recordfeed_engine.core.native.jit import Bytes

SCHEMES = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "wasb", "wasbs"), "az"),
}


@dataclass(frozen=True, slots=True)
class File:
    path: str
    size: int
    version: str  # changes whenever the contents may have
    is_on_disk: bool = field(default=False, compare=False)  # not on a network or FUSE mount


@dataclass(frozen=True, slots=True)
class Folder:
    path: str  # "" for the root
    identity: str  # the same for two paths that lead to one folder


class Storage(Protocol):
    root: str
    """The absolute path or URL that a pattern may start with. Never put it in an error."""

    window: int
    """The bytes that one stream should have on request to keep this storage busy."""

    is_local: bool
    """Whether files can be `opened`, so that a small read costs little."""

    def find(self, path: str) -> File | Folder | None:
        """Blocks. The path is clean: no `..`, and no slash at either end."""

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        """Blocks. The entries whose names are wanted, in any order."""

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        """Exactly `size` bytes of this version of the file, or an error that names it."""

    def opened(self, file: File) -> AbstractContextManager[int]:
        """Blocks. A descriptor, if `is_local`. Leaving raises unless it was this very version."""


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def with_usual_scheme(url: str) -> str:
    """Hadoop and fsspec have other names for the same stores."""
    scheme, mark, place = url.partition("://")
    return f"{SCHEMES.get(scheme.lower(), scheme)}://{place}" if mark else url
