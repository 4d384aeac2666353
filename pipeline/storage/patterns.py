"""Turns `file_pattern` into a sorted list of files."""

import fnmatch
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pipeline.runtime.errors import InvalidArgument, NotFound, PermissionDenied, quoted
from pipeline.runtime.limits import Limits
from pipeline.storage.base import File, Folder, Storage, join

log = logging.getLogger("recordfeed")

_WILDCARD = re.compile(r"[*?\[]")
_SHARD_SET = re.compile(r"(.*)@([0-9]{1,9})(\.[^/]*)?", re.DOTALL)
_SHARD_NAME = re.compile(r"(.*)-[0-9]{5,9}-of-([0-9]{5,9})([^/]*)", re.DOTALL)
_SIDE_FILE = re.compile(
    r"""(\.(jsonl?|txt|md|rst|ya?ml|toml|xml|html?|csv|tsv|log|py|sh|ipynb|pdf|png|jpe?g|pb|pbtxt
        |proto|crc|md5|sha\d*|idx|index|tfindex|lock|metadata|parquet|np[yz]|pkl|zip|tar|db|ini)
        (\.gz)?|(^|/)(readme|licen[sc]e|notice|done|manifest|checksums?|(md5|sha\d*)sums))$""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass
class Matches:
    files: dict[str, File] = field(default_factory=dict)
    # Found in a folder under a name like `dataset_info.json`: records only if the bytes say so.
    doubtful: dict[str, File] = field(default_factory=dict)


def clean_path(storage: Storage, path: str) -> str:
    """The path relative to the root, which it may start with but cannot leave."""
    if "\0" in path:
        raise InvalidArgument("a path cannot hold a NUL character")
    prefix = storage.root.rstrip("/") + "/"
    if (path + "/").startswith(prefix):
        path = path[len(prefix) :].lstrip("/")
    elif path.startswith("/") or re.match(r"\w+://", path):
        raise PermissionDenied("an absolute path or URL outside ROOT; give one relative to ROOT")
    cleaned = posixpath.normpath(path)
    if cleaned.split("/")[0] == "..":
        raise PermissionDenied(f"{quoted(path)} leads outside ROOT")
    return "" if cleaned == "." else cleaned


class Matcher:
    """Blocks while it lists. A name that exists is taken literally, whatever it holds."""

    def __init__(self, storage: Storage, limits: Limits) -> None:
        self._storage = storage
        self._limits = limits

    def split(self, pattern: str | Sequence[str]) -> list[str]:
        """The separate patterns. Only a string is split at commas, never a list's items."""
        if not isinstance(pattern, str):
            return list(dict.fromkeys(pattern))
        with suppress(NotFound):  # the comma may be part of a name
            if "," not in pattern or next(self._entries(clean_path(self._storage, pattern)), None):
                return [pattern]
        return list(dict.fromkeys(filter(None, map(str.strip, pattern.split(","))))) or [pattern]

    def match(self, pattern: str) -> Matches:
        matches = Matches()
        path = clean_path(self._storage, pattern)
        for entry in self._entries(path):
            for file in [entry] if isinstance(entry, File) else self._walk(entry):
                if isinstance(file, File):
                    doubtful = file is not entry and _SIDE_FILE.search(file.path)
                    (matches.doubtful if doubtful else matches.files)[file.path] = file
                    self._limits.check("max_files", len(matches.files), "files matched")
        if not matches.files and not matches.doubtful and pattern != pattern.strip():
            return self.match(pattern.strip()) if pattern.strip() else matches
        return matches

    def _entries(self, path: str) -> Iterator[File | Folder]:
        if literal := self._storage.find(path):
            yield literal
        elif (shard_set := _SHARD_SET.fullmatch(path)) and int(shard_set[2]):
            yield from self._shards(shard_set[1], int(shard_set[2]), shard_set[3] or "")
        elif _WILDCARD.search(path):
            yield from self._glob(path.split("/"))

    def _shards(self, stem: str, count: int, suffix: str) -> Iterator[File]:
        self._limits.check("max_files", count, "shards named")
        folder, name = posixpath.split(stem)
        present = {}
        if isinstance(self._storage.find(folder), Folder):
            children = self._storage.children(folder, lambda child: child.startswith(name + "-"))
            present = {child.path: child for child in children}
        for index in range(count):
            path = f"{stem}-{index:05d}-of-{count:05d}{suffix}"
            if not isinstance(shard := present.get(path), File):
                raise NotFound(f"the shard {quoted(path)} does not exist", file=path)
            yield shard

    def _glob(self, segments: list[str]) -> Iterator[File | Folder]:
        level: Iterable[File | Folder] = filter(None, [self._storage.find("")])
        for position, segment in enumerate(segments):
            folders = {entry.path: entry for entry in level if isinstance(entry, Folder)}
            if segment == "**" and position == len(segments) - 1:
                level = folders.values()
            else:
                level = self._matching(folders.values(), segment)
        yield from level

    def _matching(self, folders: Iterable[Folder], segment: str) -> Iterator[File | Folder]:
        def wanted(name: str) -> bool:
            spelled_out = _visible(name) or name[0] == segment[0]
            return spelled_out and fnmatch.fnmatchcase(name, segment)

        for folder in folders:
            if segment == "**":
                yield from self._walk(folder)
            elif literal := self._storage.find(join(folder.path, segment)):
                yield literal
            elif _WILDCARD.search(segment):
                yield from self._storage.children(folder.path, wanted)

    def _walk(self, top: Folder) -> Iterator[File | Folder]:
        pending: list[tuple[Folder, frozenset[str]]] = [(top, frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            if folder.identity in ancestors:  # a link back up the tree
                continue
            yield folder
            for child in self._storage.children(folder.path, _visible):
                if isinstance(child, Folder):
                    pending.append((child, ancestors | {folder.identity}))
                else:
                    yield child


def _visible(name: str) -> bool:
    return not name.startswith(("_", "."))


def warn_of_missing_shards(files: Iterable[File]) -> None:
    names = filter(None, (_SHARD_NAME.fullmatch(file.path) for file in files))
    for (stem, total, _), found in Counter(name.groups() for name in names).items():
        if found < int(total):
            log.warning("only %d of the %d shards of %s are read", found, int(total), quoted(stem))
