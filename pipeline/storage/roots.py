"""Chooses the storage for a ROOT."""

import os

from pipeline.errors import InvalidArgument, quoted
from pipeline.storage.base import Storage
from pipeline.storage.local import LocalStorage
from pipeline.workers import Pool


def open_storage(root: str, disk: Pool, follow_symlinks: bool) -> Storage:
    if not os.path.isdir(root):
        raise InvalidArgument(f"ROOT is not a folder: {quoted(root)}")
    return LocalStorage(root, disk, follow_symlinks)
