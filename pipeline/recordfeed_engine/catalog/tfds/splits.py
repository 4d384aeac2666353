"""A dataset's splits, from `dataset_info.json`, and the records that `split` chooses in them."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from recordfeed_engine.batch.selection.split import ALL, LenientSplit, Part, Split, refusal
from recordfeed_engine.catalog.tfds.features import Fields
from recordfeed_engine.catalog.tfds.folders import INFO
from recordfeed_engine.core.errors import InvalidArgument, NotFound, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.files.storage.base import File, Folder, Storage, join
from recordfeed_engine.files.storage.patterns import clean_path

_FORMAT = "tfrecord"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MOST_TEMPLATE_CHARACTERS = 1000
_MOST_SLICES = 20  # in a suggested `split`
_SHARD_NUMBER = re.compile(r"[0-9]{5,}-of-([0-9]{5,})")


class Shard(NamedTuple):
    path: str
    records: int


@dataclass(frozen=True)
class Chosen:
    files: Sequence[File]  # sorted by path; see `Splits.choose`
    counts: Sequence[int]  # the records that each is declared to hold
    parts: Sequence[tuple[int, int, int]]  # (file, first record, stop), in the order written


class Splits:
    """The shards of each split. The constructor blocks while it lists which are present."""

    def __init__(self, storage: Storage, folder: str, info: Fields, limits: Limits) -> None:
        self._storage = storage
        self._folder = folder
        formats = [info.get("file_format") or _FORMAT, *info.get("alternative_file_formats", [])]
        if _FORMAT not in formats:
            raise InvalidArgument(
                f"tfds: {quoted(folder)} is in the file format {quoted(formats[0])}; "
                f'only {_FORMAT} is read, so prepare it with file_format="{_FORMAT}"',
                option="tfds",
            )
        self._shards: dict[str, list[Shard]] = {}
        for split in map(Fields, info.get("splits", [])):
            listed = sum(map(len, self._shards.values())) + len(split.get("shard_lengths", []))
            limits.check("max_files", listed, f"shards in {quoted(folder)}")
            self._shards[str(split["name"])] = [
                Shard(clean_path(storage, join(folder, name)), records)
                for name, records in _shards(info["name"], split)
            ]
        paths = [shard.path for shards in self._shards.values() for shard in shards]
        if len(set(paths)) < len(paths):
            raise ValueError("two shards have one name")
        self._present = _files_at(storage, paths)
        self.counts = {name: sum(self._sizes(name)) for name in self._shards}

    def choose(self, split: Split | None) -> Chosen:
        """Blocks. The files are all the shards of the splits that are named.

        If some of those are missing, the files are only the shards that hold chosen records.
        """
        split = split or Split("[:]")
        parts = [replace(part, name=name) for part in split.parts for name in self._names(part)]
        names = dict.fromkeys(str(part.name) for part in parts)
        shards = sorted(shard for name in names for shard in self._shards[name])
        sliced = [(part, part.among(self._sizes(str(part.name)))) for part in parts]
        pieces = [
            piece
            for part, records in split.checked(sliced, sum(shard.records for shard in shards))
            for piece in _pieces(self._shards[str(part.name)], records)
        ]
        if isinstance(split, LenientSplit):
            pieces = [piece for piece in pieces if piece[0] in self._present]
        if any(shard.path not in self._present for shard in shards):
            needed = {path for path, _, _ in pieces}
            shards = [shard for shard in shards if shard.path in needed]
            for path in sorted(needed - self._present.keys()):
                raise NotFound(f"tfds: {self.why_missing(path)}", option="tfds", file=path)
        places = {shard.path: index for index, shard in enumerate(shards)}
        return Chosen(
            [self._present[shard.path] for shard in shards],
            [shard.records for shard in shards],
            [(places[path], first, stop) for path, first, stop in pieces],
        )

    def present_slices(self) -> dict[str, str]:
        """For each split that has any records here, the `split` that chooses them."""
        found = {}
        for name, shards in self._shards.items():
            slices, start = [], 0
            for is_present, run in groupby(shards, lambda shard: shard.path in self._present):
                stop = start + len(list(run))
                if is_present and any(shard.records for shard in shards[start:stop]):
                    is_whole = stop - start == len(shards)
                    slices.append(
                        Part(name) if is_whole else Part(name, start or None, stop, "shard")
                    )
                start = stop
            if slices:
                found[name] = "+".join(map(str, slices[:_MOST_SLICES]))
        return found

    def missing_shards(self) -> list[str]:
        paths = (shard.path for shards in self._shards.values() for shard in shards)
        return [path for path in paths if path not in self._present]

    def why_missing(self, path: str) -> str:
        """Blocks. Say that a shard is missing, and what is here instead."""
        message = f"the shard {quoted(path)}, which {INFO} lists, is missing"
        folder, name = posixpath.split(path)
        listed = _SHARD_NUMBER.search(name)
        if listed and isinstance(self._storage.find(folder), Folder):
            stem = name[: listed.start()]
            for child in self._storage.children(folder, lambda other: other.startswith(stem)):
                found = _SHARD_NUMBER.match(posixpath.basename(child.path), len(stem))
                if found and found[1] != listed[1]:
                    return (
                        f"{INFO} lists {int(listed[1]):,} shards, but {quoted(child.path)} is one "
                        f"of {int(found[1]):,}, so they come from different builds of the dataset; "
                        f"fetch the {INFO} that belongs to these files, or use file_pattern"
                    )
        if present := "+".join(self.present_slices().values()):
            message += f"; the split {quoted(present, 1000)} chooses what is here"
        return message

    def first_shard(self) -> File | None:
        """Return the first shard that is present and not empty."""
        return next((file for _, file in sorted(self._present.items()) if file.size), None)

    def _sizes(self, name: str) -> list[int]:
        return [shard.records for shard in self._shards[name]]

    def _names(self, part: Part) -> list[str]:
        known = list(self._shards)
        if part.name in known:
            return [str(part.name)]
        if part.name == ALL or (part.name is None and len(known) <= 1):
            return known
        problem = "name a split" if part.name is None else f"there is no split {quoted(part.name)}"
        raise refusal(f"{problem}; {quoted(self._folder)} has {quoted(known, 1000)}, or use {ALL}")


def _shards(dataset: str, split: Fields) -> Iterator[tuple[str, int]]:
    lengths = [int(length) for length in split.get("shard_lengths", [])]
    if min(lengths, default=0) < 0 or sum(lengths) >= 1 << 62:
        raise ValueError("a shard's length is out of range")
    if not lengths and int(split.get("num_shards", 0)):
        raise ValueError("it gives no shardLengths; read its files with file_pattern")
    template = split.get("filepath_template") or _TEMPLATE
    fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": _FORMAT}
    if sum(map(len, [template, *fields.values()])) > _MOST_TEMPLATE_CHARACTERS:
        raise ValueError("its shards' names are too long")
    digits = max(5, len(str(len(lengths))))
    fields["NUM_SHARDS"] = f"{len(lengths):0{digits}}"
    for index, length in enumerate(lengths):
        fields["SHARD_INDEX"] = f"{index:0{digits}}"
        fields["SHARD_X_OF_Y"] = f"{fields['SHARD_INDEX']}-of-{fields['NUM_SHARDS']}"
        yield re.sub(r"\{(\w+)\}", lambda found: fields[found[1]], template), length


def _files_at(storage: Storage, paths: Sequence[str]) -> Mapping[str, File]:
    """One listing for each folder, since a request for each shard is slow on an object store."""
    names: dict[str, set[str]] = {}
    for folder, name in map(posixpath.split, paths):
        names.setdefault(folder, set()).add(name)
    return {
        child.path: child
        for folder, wanted in names.items()
        if isinstance(storage.find(folder), Folder)
        for child in storage.children(folder, wanted.__contains__)
        if isinstance(child, File)
    }


def _pieces(shards: Sequence[Shard], records: range) -> Iterator[tuple[str, int, int]]:
    bounds = pairwise(accumulate((shard.records for shard in shards), initial=0))
    for shard, (start, end) in zip(shards, bounds, strict=True):
        if (first := max(records.start, start)) < (stop := min(records.stop, end)):
            yield shard.path, first - start, stop - start
