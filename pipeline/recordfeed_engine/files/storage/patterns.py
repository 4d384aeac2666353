"""Turns `file_pattern` into the files that it may mean."""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from recordfeed_engine.core.errors import InvalidArgument, NotFound, PermissionDenied, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.files.storage.base import File, Folder, Storage, join, with_usual_scheme
from recordfeed_engine.files.storage.names import is_doubtful, is_hidden, is_side_name

_WILDCARD = re.compile(r"[*?\[]")
_SHARD_SET = re.compile(r"(.*)@([0-9]{1,9})(\.[^/]*)?", re.DOTALL)
# From so many names in one folder of an object store, a listing is cheaper than a request each.
_NAMES_WORTH_A_LISTING = 16


class Oddity(NamedTuple):
    """A file that a wildcard or a folder found under a name like `README` or `_0.tfrecord`."""

    file: File
    doubtful: bool  # data only if its bytes say so
    has_unasked_underscore: bool  # its name starts with `_`, and the pattern's does not
    is_from_folder: bool  # found by reading a whole folder, not by a wildcard

    @property
    def is_marked_twice(self) -> bool:
        """Whether both its leading `_` and its ending say that it is not data."""
        return self.has_unasked_underscore and is_side_name(posixpath.basename(self.file.path))


@dataclass
class Matches:
    files: list[File] = field(default_factory=list)
    oddities: list[Oddity] = field(default_factory=list)
    is_named_in_full: bool = False  # the pattern is one file's name, or `name@N`


def clean_path(storage: Storage, path: str) -> str:
    """The path relative to the root, which it may start with but cannot leave."""
    if "\0" in path:
        raise InvalidArgument("a path cannot hold a NUL character")
    path, prefix = with_usual_scheme(path), storage.root.rstrip("/") + "/"
    if (path + "/").startswith(prefix):
        path = path[len(prefix) :].lstrip("/")
    elif path.startswith("/") or re.match(r"\w+://", path):
        raise PermissionDenied("an absolute path or URL outside ROOT; give one relative to ROOT")
    cleaned = posixpath.normpath(path)
    if cleaned.split("/")[0] == "..":
        raise PermissionDenied(f"{quoted(path)} leads outside ROOT")
    return "" if cleaned == "." else cleaned


def slash_hint(path: str) -> str:
    """For the end of a message about a path that does not exist."""
    slashed = path.replace("\\", "/")
    return f"; folders are separated by `/`, as in {quoted(slashed)}" if slashed != path else ""


class Matcher:
    """Blocks while it lists. A name that exists is taken literally, whatever it holds."""

    def __init__(self, storage: Storage, limits: Limits) -> None:
        self._storage = storage
        self._limits = limits
        self._listed: dict[str, dict[str, File | Folder]] = {}

    def split(self, pattern: str | Sequence[str]) -> list[str]:
        """The separate patterns. Only a string is split at commas, never a list's items."""
        if not isinstance(pattern, str):
            return list(dict.fromkeys(pattern))
        with suppress(NotFound):  # the comma may be part of a name
            if "," not in pattern or next(self._entries(clean_path(self._storage, pattern)), None):
                return [pattern]
        return list(dict.fromkeys(filter(None, map(str.strip, pattern.split(","))))) or [pattern]

    def match_all(self, patterns: Sequence[str]) -> Iterator[Matches]:
        if not self._storage.is_local:
            self._list_shared_folders(patterns)
        return map(self._match, patterns)

    def _list_shared_folders(self, patterns: Sequence[str]) -> None:
        counts = Counter(posixpath.dirname(clean_path(self._storage, each)) for each in patterns)
        for folder, count in counts.items():
            if count >= _NAMES_WORTH_A_LISTING and isinstance(self._storage.find(folder), Folder):
                # A key that cannot be listed is no reason to refuse those that are named.
                with suppress(InvalidArgument):
                    entries = list(self._storage.children(folder, lambda name: True))
                    entries.sort(key=lambda entry: isinstance(entry, File))  # as `find` prefers
                    self._listed[folder] = {entry.path: entry for entry in entries}

    def _match(self, pattern: str) -> Matches:
        matches = Matches()
        path = clean_path(self._storage, pattern)
        segment = posixpath.basename(path)
        for entry in self._entries(path):
            if isinstance(entry, File):
                matches.is_named_in_full = entry.path == path or not _WILDCARD.search(path)
                self._add(matches, entry, segment)
                continue
            for inner in self._walk(entry):
                if isinstance(inner, File):
                    self._add(matches, inner, None)
        if not matches.files and not matches.oddities and pattern != pattern.strip():
            return self._match(pattern.strip()) if pattern.strip() else matches
        return matches

    def _add(self, matches: Matches, file: File, segment: str | None) -> None:
        """`segment` is the part of the pattern that gave its name; None if a folder did."""
        name = file.path.rpartition("/")[2]
        if (name[0] == "_" or is_side_name(name)) and (oddity := _oddity(file, name, segment)):
            matches.oddities.append(oddity)
            return
        matches.files.append(file)
        if len(matches.files) > self._limits.max_files:
            matches.files = list(dict.fromkeys(matches.files))  # `**` may find a file twice
            self._limits.check("max_files", len(matches.files), "files matched")

    def _find(self, path: str) -> File | Folder | None:
        listed = self._listed.get(posixpath.dirname(path)) if path else None
        return self._storage.find(path) if listed is None else listed.get(path)

    def _children(self, folder: str, wanted: Callable[[str], bool]) -> Iterable[File | Folder]:
        if (listed := self._listed.get(folder)) is None:
            return self._storage.children(folder, wanted)
        return (entry for path, entry in listed.items() if wanted(posixpath.basename(path)))

    def _visible_children(
        self, folder: str, fits: Callable[[str], object] = bool
    ) -> Iterator[File | Folder]:
        """Of the names that start with `_`, only files are visible."""
        maybe_links: list[str] = []

        def wanted(name: str) -> bool:
            if is_hidden(name) or not fits(name):
                return False
            if name[0] == "_" and self._storage.is_local and is_doubtful(name):
                maybe_links.append(join(folder, name))
                return False
            return True

        for entry in self._children(folder, wanted):
            if isinstance(entry, File) or not posixpath.basename(entry.path).startswith("_"):
                yield entry
        for path in maybe_links:  # a bad link such as `_latest` must not fail its folder
            with suppress(PermissionDenied):
                if isinstance(file := self._storage.find(path), File):
                    yield file

    def _entries(self, path: str) -> Iterator[File | Folder]:
        if literal := self._find(path):
            yield literal
        elif (shard_set := _SHARD_SET.fullmatch(path)) and int(shard_set[2]):
            yield from self._shards(shard_set[1], int(shard_set[2]), shard_set[3] or "")
        elif _WILDCARD.search(path):
            yield from self._glob(path.split("/"))

    def _shards(self, stem: str, count: int, suffix: str) -> Iterator[File]:
        self._limits.check("max_files", count, "shards named")
        folder, name = posixpath.split(stem)
        present = {}
        if isinstance(self._find(folder), Folder):
            children = self._children(folder, lambda child: child.startswith(name + "-"))
            present = {child.path: child for child in children}
        for index in range(count):
            path = f"{stem}-{index:05d}-of-{count:05d}{suffix}"
            if not isinstance(shard := present.get(path), File):
                message = f"the shard {quoted(path)} does not exist{slash_hint(path)}"
                raise NotFound(message, file=path)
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
        fits = re.compile(fnmatch.translate(segment)).match
        for folder in folders:
            if segment == "**":
                yield from self._walk(folder)
            elif literal := self._find(join(folder.path, segment)):
                yield literal
            elif not _WILDCARD.search(segment):
                continue
            elif segment[0] in "_.":  # it spells out that hidden names are meant
                yield from self._children(folder.path, lambda name: bool(fits(name)))
            else:
                yield from self._visible_children(folder.path, fits)

    def _walk(self, top: Folder) -> Iterator[File | Folder]:
        pending: list[tuple[Folder, frozenset[str]]] = [(top, frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            if folder.identity in ancestors:  # a link back up the tree
                continue
            yield folder
            for child in self._visible_children(folder.path):
                if isinstance(child, Folder):
                    pending.append((child, ancestors | {folder.identity}))
                else:
                    yield child


def _oddity(file: File, name: str, segment: str | None) -> Oddity | None:
    """None if the pattern asks for this very name."""
    if segment is None:
        return Oddity(file, is_doubtful(name), name[0] == "_", is_from_folder=True)
    if name == segment or not _WILDCARD.search(segment):
        return None
    # `*.pb` asks for such files, so one that holds no records is an error.
    doubtful = is_doubtful(name) and not is_side_name(segment)
    return Oddity(file, doubtful, name[0] == "_" and segment[0] != "_", is_from_folder=False)
