"""Finds the version folder that `tfds` names, and reads the small files in it."""

import fnmatch
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recordfeed_engine.core.errors import InvalidArgument, NotFound, TooLarge, quoted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import File, Folder, Storage, join
from recordfeed_engine.files.storage.patterns import clean_path

INFO = "dataset_info.json"
MOST_DESCRIPTION_BYTES = 32 * MIB

_VERSION = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}")
# What a repository holds in place of a file that has not been fetched.
_POINTERS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer; run `git lfs pull` to fetch it",
    rb"[./\w]*/annex/objects/": "a git-annex pointer; run `git annex get` to fetch it",
}
_DEFAULT_CONFIG = ".config/metadata.json"


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's JSON is the file's fault."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        cause = f"it lacks {e}" if isinstance(e, KeyError) else str(e)[:200]
        message = f"tfds: {quoted(path)} is not as TFDS writes it: {cause}"
        raise InvalidArgument(message, option="tfds", file=path) from None


class Folders:
    def __init__(self, storage: Storage, disk: Pool) -> None:
        self._storage = storage
        self._disk = disk

    async def text(self, path: str) -> str | None:
        """Return a small file's text, or None if there is no such file."""
        if not isinstance(file := await self._disk.run(self._storage.find, path), File):
            return None
        if file.size > MOST_DESCRIPTION_BYTES:
            limit = f"{MOST_DESCRIPTION_BYTES // MIB} MiB"
            raise TooLarge(f"tfds: {quoted(path)} is past {limit}", option="tfds", file=path)
        data = bytes(await self._storage.read(file, 0, file.size) if file.size else b"")
        for start, cure in _POINTERS.items():
            if re.match(start, data):
                raise InvalidArgument(f"tfds: {quoted(path)} is {cure}", option="tfds", file=path)
        return data.decode("utf-8-sig", errors="replace")

    async def json(self, path: str) -> Any:
        text = await self.text(path)
        with reading(path):
            return None if text is None else await self._disk.run(json.loads, text)

    async def version_folder(self, given: str) -> str:
        """Takes a dataset, a config or a version folder, and TFDS's `name:1.*.*` too."""
        path, wanted = clean_path(self._storage, given.strip()), "*"
        if posixpath.basename(path) == INFO:
            path = posixpath.dirname(path)
        if ":" in path and not await self._disk.run(self._storage.find, path):
            path, _, wanted = path.rpartition(":")
        if not isinstance(await self._disk.run(self._storage.find, path), Folder):
            raise NotFound(f"tfds: there is no folder {quoted(path)}", option="tfds")
        if found := await self._disk.run(self._newest, path, wanted):
            return found[0]
        configs = await self._disk.run(self._configs, path, wanted)
        default = await self.json(join(path, _DEFAULT_CONFIG))
        with reading(join(path, _DEFAULT_CONFIG)):
            if default and (folder := configs.get(default.get("default_config_name"))):
                return folder
        if len(configs) == 1:
            return configs.popitem()[1]
        if configs:
            named = quoted([join(path, name) for name in sorted(configs)], 1000)
            raise InvalidArgument(f"tfds: name one of {named}", option="tfds")
        version = "" if wanted == "*" else f" for the version {quoted(wanted)}"
        message = f"tfds: {quoted(path or '.')} holds no {INFO}{version}; see file_pattern"
        raise NotFound(message, option="tfds")

    def _newest(self, path: str, wanted: str) -> list[str]:
        """Blocks. The folder itself if it is a version's, or its newest whole version, or none."""
        if wanted == "*" and self._storage.find(join(path, INFO)):
            return [path]
        versions = self._storage.children(
            path, lambda name: bool(_VERSION.fullmatch(name)) and fnmatch.fnmatchcase(name, wanted)
        )
        whole = [each.path for each in versions if self._storage.find(join(each.path, INFO))]
        whole.sort(key=lambda each: list(map(int, posixpath.basename(each).split("."))))
        return whole[-1:]

    def _configs(self, path: str, wanted: str) -> dict[str, str]:
        """Blocks. Each config's version folder, by the config's name."""
        return {
            posixpath.basename(child.path): newest
            for child in self._storage.children(path, _may_be_config)
            if isinstance(child, Folder)
            for newest in self._newest(child.path, wanted)
        }


def _may_be_config(name: str) -> bool:
    """TFDS writes a version under a name with `incomplete` in it, and renames it when done."""
    return not name.startswith(".") and "incomplete" not in name
