"""Warns of a list of files that is probably not the dataset which its user has in mind."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from recordfeed_engine.core.errors import InvalidArgument, PermissionDenied, quoted
from recordfeed_engine.core.warnings import Notice, WarningCode
from recordfeed_engine.files.storage.base import File, Storage, join

_CASES_SHOWN = 3
_DIGITS = "0123456789"
_TOTAL = re.compile(r"([0-9]{1,9})(?![0-9])([^/]*)")
_TFDS_STEM = re.compile(r"(?:\w+-)?([\w-]+)\.tfrecord-")


@dataclass
class _ShardSet:
    """The files named like `train-00003-of-00128.gz`, of which `train-` is the stem."""

    stem: str
    total: str  # as it is written
    indexes: set[int] = field(default_factory=set)
    suffixes: set[str] = field(default_factory=set)


def warnings_about(storage: Storage, files: Sequence[File]) -> list[Notice]:
    """Blocks. At most one of each code."""
    duplicates = list(_duplicates(files)) if storage.is_local else []
    sets = _shard_sets(file.path for file in files)
    cases: dict[WarningCode, list[str]] = {
        "missing_shards": list(_missing_shards(storage, sets)),
        "mixed_shards": list(_mixed_shards(sets)),
        "mixed_splits": list(_mixed_splits(storage, sets)),
        "duplicate_files": duplicates,
    }
    return [Notice(code=code, message=_summary(found)) for code, found in cases.items() if found]


def _summary(cases: list[str]) -> str:
    more = len(cases) - _CASES_SHOWN
    return "; ".join(cases[:_CASES_SHOWN] + [f"and {more:,} more like these"] * (more > 0))


def _shard_sets(paths: Iterable[str]) -> list[_ShardSet]:
    numbers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for path in paths:
        before, _, after = path.rpartition("-of-")
        stem = before.rstrip(_DIGITS)
        if len(stem) < len(before):
            numbers[stem, after].append(int(before[len(stem) :]))
    sets: dict[tuple[str, str], _ShardSet] = {}
    for (stem, after), indexes in numbers.items():
        if ending := _TOTAL.fullmatch(after):
            total, suffix = ending.groups()
            shards = sets.setdefault((stem, total), _ShardSet(stem, total))
            shards.indexes.update(indexes)
            shards.suffixes.add(suffix)
    return list(sets.values())


def _missing_shards(storage: Storage, sets: list[_ShardSet]) -> Iterator[str]:
    """Shards that exist but are not matched were left out on purpose."""
    partial = [shards for shards in sets if len(shards.indexes) < int(shards.total)]
    namesakes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for shards in partial:
        namesakes[posixpath.basename(shards.stem), shards.total] += shards.indexes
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
        present = shards.indexes | _indexes_among(stored[folder], stem, shards)
        if len(present) < total:
            first = next(n for n in count(int(total in present)) if n not in present)
            yield (
                f"only {len(present):,} of the {total:,} shards of {_name(shards.stem)} exist, "
                f"and the first that is missing is number {first}"
            )


def _names_in(storage: Storage, folder: str) -> list[str]:
    names: list[str] = []

    def note(name: str) -> bool:
        names.append(name)
        return False

    with suppress(InvalidArgument, PermissionDenied):  # its files may be readable all the same
        list(storage.children(folder, note))
    return names


def _indexes_among(names: list[str], stem: str, shards: _ShardSet) -> set[int]:
    shape = re.compile(rf"{re.escape(stem)}([0-9]+)-of-{shards.total}(.*)")
    matches = filter(None, map(shape.fullmatch, names))
    return {int(match[1]) for match in matches if match[2] in shards.suffixes}


def _mixed_shards(sets: list[_ShardSet]) -> Iterator[str]:
    totals: defaultdict[str, list[str]] = defaultdict(list)
    for shards in sets:
        totals[shards.stem].append(f"-of-{shards.total}")
    for stem, found in totals.items():
        if len(found) > 1:
            yield (
                f"{_name(stem)} has shards named {' and '.join(sorted(found)[:_CASES_SHOWN])}, "
                "as when it is written twice, so records may come twice: match only one set"
            )


def _mixed_splits(storage: Storage, sets: list[_ShardSet]) -> Iterator[str]:
    splits: defaultdict[str, set[str]] = defaultdict(set)
    for shards in sets:
        folder, stem = posixpath.split(shards.stem)
        if named := _TFDS_STEM.fullmatch(stem):
            splits[folder].add(named[1])
    for folder, found in splits.items():
        if len(found) > 1 and storage.find(join(folder, "dataset_info.json")):
            yield (
                f"{quoted(folder or '.')} is a TFDS folder, and its splits {quoted(sorted(found))} "
                "are read as one: give it as `tfds`, with a `split`, in place of `file_pattern`"
            )


def _duplicates(files: Sequence[File]) -> Iterator[str]:
    """A local file's version holds its inode."""
    if len({file.version for file in files}) == len(files):
        return
    first: dict[tuple[str, int], File] = {}
    for file in files:
        if file.size and (other := first.setdefault((file.version, file.size), file)) is not file:
            yield (
                f"{quoted(other.path)} and {quoted(file.path)} are one file, whose records come "
                "twice: match only one of them"
            )


def _name(stem: str) -> str:
    return quoted(stem.rstrip("-_."))
