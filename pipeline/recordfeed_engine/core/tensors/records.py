"""Serialized records on their way to becoming a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import PADDING, Bytes, Ints
from recordfeed_engine.core.tensors.types import Features, Strings, splits_of

Admit: TypeAlias = Callable[[int], None]
"""A function to call with the bytes that are about to be allocated, or with a negative number
for bytes that have been freed. It raises if they would be too many."""


@dataclass(frozen=True, slots=True)
class Records:
    """Record i is `data[bounds[i] : bounds[i + 1]]`."""

    data: Bytes
    bounds: Ints
    seeds: Ints | None = None  # one for each record, if the parser makes random choices
    sources: Ints | None = None  # each record's source in a mix, for sources that rename keys

    @classmethod
    def of(cls, records: Sequence[bytes]) -> Self:
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        return cls(np.frombuffer(b"".join([*records, bytes(PADDING)]), np.uint8), splits_of(sizes))

    @property
    def nbytes(self) -> int:
        return self.bounds.item(-1) - self.bounds.item(0)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()

    def between(self, start: int, stop: int) -> "Records":
        seeds = None if self.seeds is None else self.seeds[start:stop]
        sources = None if self.sources is None else self.sources[start:stop]
        return Records(self.data, self.bounds[start : stop + 1], seeds, sources)

    def as_strings(self) -> Strings:
        return Strings(np.diff(self.bounds), self.data[self.bounds[0] : self.bounds[-1]])

    def replacing(self, replacements: Mapping[int, bytes]) -> "Records":
        sizes, pieces, at = np.diff(self.bounds), [], self.bounds[0]
        for index in sorted(replacements):
            pieces += [self.data[at : self.bounds[index]].data, memoryview(replacements[index])]
            sizes[index], at = len(replacements[index]), self.bounds[index + 1]
        data = b"".join([*pieces, self.data[at : self.bounds[-1]].data, bytes(PADDING)])
        return Records(np.frombuffer(data, np.uint8), splits_of(sizes), self.seeds, self.sources)

    def without(self, indexes: Collection[int]) -> "Records":
        emptied = self.replacing(dict.fromkeys(indexes, b""))
        seeds, sources = (
            None if values is None else np.delete(values, list(indexes))
            for values in (self.seeds, self.sources)
        )
        return Records(emptied.data, np.delete(emptied.bounds, list(indexes)), seeds, sources)


class Unparsable(Exception):
    """Some records cannot be in the batch. The caller knows where they came from."""

    def __init__(self, faults: Mapping[int, Error]) -> None:
        self.faults = faults


class Parser(ABC):
    """Makes batches from records. Many threads call one at once."""

    @abstractmethod
    def parse(self, records: Records, admit: Admit) -> tuple[Features, int]:
        """Return the batch's features and its `size`. Raises Unparsable."""

    def parse_batches(
        self, records: Records, batch_splits: Sequence[int], admit: Admit, may_shorten: bool = False
    ) -> list[tuple[Features, int]]:
        """Parse consecutive batches. Batch b has the records from `batch_splits[b]` on.

        With `may_shorten`, integers may come in the form that `shortened.py` describes. A failure
        does not tell which of several batches it is about.
        """
        return [self.parse(records.between(*each), admit) for each in pairwise(batch_splits)]


class RawRecords(Parser):
    def parse(self, records: Records, admit: Admit) -> tuple[Features, int]:
        return Features({"records": records.as_strings()}), len(records)
