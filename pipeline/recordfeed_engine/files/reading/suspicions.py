"""Notices a list of files that is probably not the dataset which its user has in mind.

Each sign becomes a warning. Where a wildcard or a folder led to it, the warning is marked
`needs_allow`, and a new stream is refused. Files that are named in full are taken as meant.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from recordfeed_engine.core.errors import InvalidArgument, PermissionDenied, quoted
from recordfeed_engine.core.warnings import Notice, WarningCode
from recordfeed_engine.files.storage.base import File, Storage, join

_CASES_SHOWN = 3
_DIGITS = "0123456789"
_TOTAL = re.compile(r"([0-9]{1,9})(?![0-9])([^/]*)")
_SERIAL = re.compile(r"[0-9a-f]{4,}|[0-9]+")  # a hash or number that each shard has of its own
_TFDS_STEM = re.compile(r"(?:\w+-)?([\w-]+)\.tfrecord-")
_TFDS_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_COPY_ENDINGS = {
    *("gz", "gzip", "zz", "zlib", "deflate", "bz2", "zst", "zstd", "snappy", "xz", "lz4"),
    *("bak", "orig", "old", "tmp", "temp", "part", "partial", "crdownload", "gstmp"),
}
# Where Beam and TFDS write until they have finished.
_UNFINISHED_FOLDER = re.compile(r"beam-temp-.*|.+\.incomplete_?\w*|incomplete\.\w+_[0-9.]+")
_TRAINING_WORDS = frozenset({"train", "training"})
_HELD_OUT_WORDS = frozenset({"validation", "valid", "val", "dev", "eval", "test", "testing"})
_WITHOUT_DIGITS = str.maketrans("", "", _DIGITS)


class Found(NamedTuple):
    """What one part of a pattern matched."""

    pattern: str
    files: Sequence[File]
    is_named_in_full: bool


class _Case(NamedTuple):
    message: str
    needs_allow: bool


@dataclass
class _ShardSet:
    """The files named like `train-00003-of-00128.gz`, of which `train-` is the stem."""

    stem: str
    total: str  # as it is written
    paths: dict[str, dict[int, str]] = field(default_factory=dict)  # by suffix, then by index

    def indexes(self) -> set[int]:
        return {index for paths in self.paths.values() for index in paths}

    def is_among(self, named: set[str]) -> bool:
        return all(named.issuperset(paths.values()) for paths in self.paths.values())


def warnings_about(storage: Storage, files: Sequence[File], parts: Sequence[Found]) -> list[Notice]:
    """Return the warnings about all these files, which the `parts` found. This blocks."""
    named = {file.path for part in parts if part.is_named_in_full for file in part.files}
    searches = [part for part in parts if not part.is_named_in_full]
    sets = _shard_sets(files)
    sets_of_searches = [sets if len(parts) == 1 else _shard_sets(each.files) for each in searches]
    # `*train*,*test*` asks for two splits, while `*` merely finds them.
    splits = [
        _Case(each, True) for own in sets_of_searches for each in _tfds_mixtures(storage, own)
    ]
    splits = splits or [_Case(each, False) for each in _tfds_mixtures(storage, sets)]
    twins = [*_copies(files, sets), *(_links(storage, files) if storage.is_local else ())]
    cases: dict[WarningCode, list[_Case]] = {
        "missing_shards": list(_missing_shards(storage, sets, named)),
        "mixed_shards": list(_mixed_shards(sets, named)),
        "mixed_splits": splits
        or [case for each in searches for case in held_out_cases(each.files)],
        "duplicate_files": [
            *(case for search in searches for case in _unfinished_writes(search)),
            *(_twin_case(twin, named) for twin in dict.fromkeys(twins)),
        ],
    }
    return [_notice(code, found) for code, found in cases.items() if found]


def _notice(code: WarningCode, cases: list[_Case]) -> Notice:
    cases = sorted(cases, key=lambda case: not case.needs_allow)
    messages, more = [case.message for case in cases[:_CASES_SHOWN]], len(cases) - _CASES_SHOWN
    if more > 0:
        messages.append(f"and {more:,} more like these")
    notice = Notice(code=code, message="; ".join(messages))
    if cases[0].needs_allow:
        notice["needs_allow"] = True
    return notice


def _shard_sets(files: Iterable[File]) -> list[_ShardSet]:
    groups: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for file in files:
        before, _, after = file.path.rpartition("-of-")
        stem = before.rstrip(_DIGITS)
        if len(stem) < len(before):
            groups[stem, after][int(before[len(stem) :])] = file.path
    sets: dict[tuple[str, str], _ShardSet] = {}
    for (stem, after), paths in groups.items():
        if ending := _TOTAL.fullmatch(after):
            total, suffix = ending.groups()
            sets.setdefault((stem, total), _ShardSet(stem, total)).paths[suffix] = paths
    return list(sets.values())


def _missing_shards(storage: Storage, sets: list[_ShardSet], named: set[str]) -> Iterator[_Case]:
    """Shards that exist but are not matched were left out on purpose."""
    partial = [shards for shards in sets if len(shards.indexes()) < int(shards.total)]
    namesakes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for shards in partial:
        namesakes[posixpath.basename(shards.stem), shards.total] += shards.indexes()
    # One set may be spread over several folders.
    whole = {
        key for key, found in namesakes.items() if len(set(found)) == len(found) == int(key[1])
    }
    stored: dict[str, list[str]] = {}
    for shards in partial:
        (folder, stem), total = posixpath.split(shards.stem), int(shards.total)
        if (stem, shards.total) in whole:
            continue
        if folder not in stored:
            stored[folder] = _names_in(storage, folder)
        present = shards.indexes() | _indexes_among(stored[folder], stem, shards)
        if len(present) < total:
            first = next(n for n in count(int(total in present)) if n not in present)
            message = (
                f"only {len(present):,} of the {total:,} shards of {_name(shards.stem)} exist, "
                f"and the first that is missing is number {first}: fetch or write the rest"
            )
            yield _Case(message, not shards.is_among(named))


def _names_in(storage: Storage, folder: str) -> list[str]:
    names: list[str] = []

    def note(name: str) -> bool:
        names.append(name)
        return False

    with suppress(InvalidArgument, PermissionDenied):  # its files may be readable all the same
        list(storage.children(folder, note))
    return names


def _indexes_among(names: list[str], stem: str, shards: _ShardSet) -> set[int]:
    shape = re.compile(rf"{re.escape(stem)}([0-9]+)-of-{shards.total}(?![0-9])(.*)")
    suffixes = {_SERIAL.sub("", suffix) for suffix in shards.paths}
    matches = filter(None, map(shape.fullmatch, names))
    return {int(match[1]) for match in matches if _SERIAL.sub("", match[2]) in suffixes}


def _mixed_shards(sets: list[_ShardSet], named: set[str]) -> Iterator[_Case]:
    by_stem: defaultdict[str, list[_ShardSet]] = defaultdict(list)
    for shards in sets:
        by_stem[shards.stem].append(shards)
    for stem, namesakes in by_stem.items():
        if len(namesakes) > 1:
            totals = sorted(f"-of-{shards.total}" for shards in namesakes)[:_CASES_SHOWN]
            message = (
                f"{_name(stem)} has shards named {' and '.join(totals)}, "
                "as when it is written twice, so records may come twice: match only one set"
            )
            yield _Case(message, not all(shards.is_among(named) for shards in namesakes))


def _tfds_mixtures(storage: Storage, sets: list[_ShardSet]) -> Iterator[str]:
    """Describe each TFDS dataset of which these are several splits, or several versions."""
    splits: defaultdict[str, set[str]] = defaultdict(set)
    versions: defaultdict[str, set[str]] = defaultdict(set)
    for shards in sets:
        folder, stem = posixpath.split(shards.stem)
        if tfds_name := _TFDS_STEM.fullmatch(stem):
            splits[folder].add(tfds_name[1])
            dataset, version = posixpath.split(folder)
            if _TFDS_VERSION.fullmatch(version):
                versions[dataset].add(version)
    for dataset, found in versions.items():
        if len(found) > 1:
            yield (
                f"{quoted(dataset or '.')} holds the TFDS versions {quoted(sorted(found))}, so "
                "records would come once from each: give it as `tfds`, or match only one version"
            )
    for folder, found in splits.items():
        if len(found) > 1 and storage.find(join(folder, "dataset_info.json")):
            yield (
                f"{quoted(folder or '.')} is a TFDS folder, and its splits {quoted(sorted(found))} "
                "are read as one: give it as `tfds`, with a `split`, in place of `file_pattern`"
            )


def held_out_cases(files: Sequence[File]) -> Iterator[_Case]:
    """Names such as `train-*` and `validation-*` are only a hint, so this is never a refusal."""
    training = held_out = None
    for shape, path in {file.path.translate(_WITHOUT_DIGITS): file.path for file in files}.items():
        words = re.findall("[a-z]+", shape.lower())
        # The last such word decides, as in `train_data/test-00001`.
        splits = [word for word in words if word in _TRAINING_WORDS or word in _HELD_OUT_WORDS]
        if splits and splits[-1] in _TRAINING_WORDS:
            training = training or path
        elif splits:
            held_out = held_out or path
    if training and held_out:
        message = (
            f"files such as {quoted(training)} and {quoted(held_out)} are read as one dataset, "
            "though their names say that they are different splits: match only one split"
        )
        yield _Case(message, False)


def _unfinished_writes(search: Found) -> Iterator[_Case]:
    """A folder that the pattern spells out is meant."""
    spelled_out = search.pattern.split("/")
    folders = {file.path.rpartition("/")[0] for file in search.files}
    names = {name for folder in folders for name in folder.split("/")}
    for name in sorted(filter(_UNFINISHED_FOLDER.fullmatch, names.difference(spelled_out))):
        message = (
            f"the folder {quoted(name)} was left by a write that did not finish, so its records "
            "may be repeats or cut short: delete it, or match only the finished files"
        )
        yield _Case(message, True)


def _copies(files: Sequence[File], sets: list[_ShardSet]) -> Iterator[tuple[str, str, str]]:
    """Yield pairs of paths that differ only in an ending, such as `a` and `a.gz`."""
    how = "seem to be one file under two endings"
    first: dict[str, str] = {}
    for file in files:
        stem, _, ending = file.path.rpartition(".")
        bare = stem if ending.lower() in _COPY_ENDINGS else file.path
        if (other := first.setdefault(bare, file.path)) != file.path:
            yield other, file.path, how
    for shards in sets:
        # Suffixes that differ before their dot, or only in numbers, belong to other shards.
        seen: dict[tuple[str, int], str] = {}
        for suffix, paths in shards.paths.items() if len(shards.paths) > 1 else ():
            for index, path in paths.items():
                other = seen.setdefault((suffix.partition(".")[0], index), path)
                if _SERIAL.sub("", other) != _SERIAL.sub("", path):
                    yield min(other, path), max(other, path), how


def _links(storage: Storage, files: Sequence[File]) -> Iterator[tuple[str, str, str]]:
    """Yield pairs of local paths that lead to one file. Such names have equal versions."""
    if len({file.version for file in files}) == len(files):
        return
    first: dict[tuple[int, int], str] = {}
    for file in files:
        with suppress(OSError):
            status = os.stat(os.path.join(storage.root, file.path))
            other = first.setdefault((status.st_dev, status.st_ino), file.path)
            if file.size and status.st_ino and other != file.path:
                yield other, file.path, "are one file"


def _twin_case(twin: tuple[str, str, str], named: set[str]) -> _Case:
    first, second, how = twin
    message = (
        f"{quoted(first)} and {quoted(second)} {how}, whose records come twice: "
        "match only one of them"
    )
    return _Case(message, not named.issuperset((first, second)))


def _name(stem: str) -> str:
    return quoted(stem.rstrip("-_."))
