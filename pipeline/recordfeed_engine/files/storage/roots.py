"""Chooses the storage for a ROOT."""

import os
from importlib.util import find_spec

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import SCHEMES, Storage, with_usual_scheme
from recordfeed_engine.files.storage.local import LocalStorage


def is_url(root: str) -> bool:
    return "://" in root


def open_storage(root: str, disk: Pool, follow_symlinks: bool) -> Storage:
    if is_url(root):
        return _open_objects(root.strip())
    if not os.path.isdir(root):
        raise InvalidArgument(f"ROOT is not a folder: {quoted(root)}")
    return LocalStorage(root, disk, follow_symlinks)


def _open_objects(url: str) -> Storage:
    scheme = url.partition("://")[0]
    if scheme.lower() not in SCHEMES:
        raise InvalidArgument(
            f"ROOT is a folder or an s3://, gs:// or az:// URL, not {quoted(scheme + '://')}"
        )
    if not find_spec("obstore"):
        raise InvalidArgument("an object store needs the `objects` extra: pip install '.[objects]'")
    from recordfeed_engine.files.storage.objects import ObjectStorage

    storage = ObjectStorage(with_usual_scheme(url))
    storage.check()
    return storage
