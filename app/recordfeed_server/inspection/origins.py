"""Works out what a path holds, and how a stream should name it."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress

from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.catalog.tfds.folders import INFO
from recordfeed_engine.core.errors import Error
from recordfeed_engine.files.storage.base import File, Folder, Storage, join
from recordfeed_engine.files.storage.patterns import clean_path
from recordfeed_engine.formats.snapshots.messages import METADATA_FILE


def lone_folder(storage: Storage, parts: Sequence[str]) -> str | None:
    """Blocks."""
    path = clean_path(storage, parts[0])
    return path if len(parts) == 1 and isinstance(storage.find(path), Folder) else None


def is_snapshot(storage: Storage, folder: str) -> bool:
    """Blocks. `Dataset.snapshot` writes one a level down, perhaps beside a file of its graph."""

    def holds_one(entry: File | Folder) -> bool:
        return isinstance(entry, Folder) and bool(storage.find(join(entry.path, METADATA_FILE)))

    if storage.find(join(folder, METADATA_FILE)):
        return True
    inner = storage.children(folder, lambda name: name[0] != "." and not name.endswith(".pbtxt"))
    first = next(inner, None)
    return first is not None and holds_one(first) and all(map(holds_one, inner))


def is_tfds(storage: Storage, files: Sequence[File]) -> bool:
    """Blocks. Whether there are no files but those of TFDS datasets."""
    folders = {posixpath.dirname(file.path) for file in files}
    return all(storage.find(join(folder, INFO)) for folder in folders)


def links_out(storage: Storage, paths: Iterable[str]) -> bool:
    """Blocks. Whether a server would read these only with --follow-symlinks."""
    root = os.path.realpath(storage.root)
    real_paths = (os.path.realpath(os.path.join(root, path)) for path in paths)
    return storage.is_local and any(os.path.commonpath([root, real]) != root for real in real_paths)


def each_once(storage: Storage, files: Sequence[File]) -> list[str]:
    """Blocks. A download cache keeps its files in one folder, and links to them by their names."""
    paths = {file.path: os.path.join(storage.root, file.path) for file in files}
    links = {path for path, location in paths.items() if os.path.islink(location)}
    stores = {os.path.dirname(os.path.realpath(paths[link])) for link in links}
    named = {
        (file.version, file.size): file.path
        for file in files
        if file.path in links or os.path.realpath(os.path.dirname(paths[file.path])) not in stores
    }
    return sorted(named.values())


async def shortened(catalog: Catalog, parts: list[str], paths: list[str]) -> str | list[str]:
    """A shell expands a glob before we see it; find one that gives the same files."""
    if len(parts) > 2:
        stem = os.path.commonprefix(parts)  # noqa: RUF071 (by character, as a glob's start is)
        glob = [stem.rstrip("0123456789") + "*"]
        with suppress(Error):
            if [file.path for file in (await catalog.source(glob)).files] == paths:
                parts = glob
    return parts[0] if len(parts) == 1 and "," not in parts[0] else parts
