"""Some of the records of some files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.catalog.tfds.dataset import Dataset
from recordfeed_engine.files.reading.source import Source


class Part(NamedTuple):
    """A file's records from `first` to `stop`, damaged ones included."""

    file: int
    first: int = 0
    stop: int | None = None  # None: to its end


@dataclass(frozen=True, kw_only=True)
class TfdsSource(Source):
    dataset: Dataset
    parts: Sequence[Part]  # that the split chose


@dataclass(frozen=True)
class Choice:
    source: Source
    split: Split | None = None
    where: Where | None = None
    keys: Mapping[str, str | None] = field(default_factory=dict)  # a mixed source's option

    @property
    def dataset(self) -> Dataset | None:
        return self.source.dataset if isinstance(self.source, TfdsSource) else None


def part_of(file: int, first: int, stop: int, count: int) -> Part:
    """One that reaches the file's end reads to it, so that all of the file is checked."""
    return Part(file, first, None if stop == count else stop)


def parts_of(split: Split, counts: Sequence[int]) -> Iterator[Part]:
    """In the order written, among files of so many records."""
    ends = np.cumsum(counts, dtype=np.int64)
    for records in split.ranges(sum(counts)):
        first_file, last_file = np.searchsorted(ends, [records[0], records[-1]], "right").tolist()
        for file in range(first_file, last_file + 1):
            if count := counts[file]:
                before = int(ends[file]) - count
                first, stop = max(records.start - before, 0), min(records.stop - before, count)
                yield part_of(file, first, stop, count)


def shard_of(parts: Sequence[Part], index: int, count: int) -> Sequence[Part]:
    """Those in every `count`-th file, which is then known by its place among those."""
    if count == 1:
        return parts
    return [part._replace(file=part.file // count) for part in parts if part.file % count == index]
