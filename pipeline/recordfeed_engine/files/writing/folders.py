"""What is needed to fill a hidden folder, and to make its files last through a crash."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordfeed_engine.core.errors import (
    Error,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
)

_FAILURES: dict[int | None, type[Error]] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), ResourceExhausted),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), PermissionDenied),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG), InvalidArgument),
}


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError into our own, "cannot ACTION: why", without the path that it carries."""
    try:
        yield
    except OSError as error:
        kind = _FAILURES.get(error.errno, Unavailable)
        raise kind(f"cannot {action}: {error.strerror or error}") from None


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Lock the folder until the block ends or the process dies.

    Yields False if another holds the lock, or held it until the folder had moved.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        held = False
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(descriptor), folder.stat())
        yield held
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some shared file systems cannot sync a folder at all
            raise
    finally:
        os.close(descriptor)
