"""The chunks and damage that reading a file yields, and the interface of a file's decoder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import PADDING, Bytes, Ints
from recordfeed_engine.core.tensors.kernels import gather
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import NO_BYTES, splits_of

HEAD_BYTES = 4 * KIB  # enough to tell what a file is


class Place(NamedTuple):
    """Where a record starts: its offset in the inflated file, and its number, counted from 0."""

    offset: int = 0
    number: int = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive sound records. Record i is `data[bounds[i] + head : bounds[i + 1] - tail]`."""

    data: Bytes
    bounds: Ints
    first: Place
    head: int
    tail: int
    is_mapped: bool = False  # whether `data` is a view of the file itself, which may change

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def nbytes(self) -> int:
        return self.bounds.item(-1) - self.bounds.item(0)

    def record(self, index: int) -> Bytes:
        return self.data[self.bounds[index] + self.head : self.bounds[index + 1] - self.tail]

    def records(self, count: int | None = None) -> Records:
        """Copy the first `count` records, or all, into the form that the parser takes."""
        bounds = self.bounds[: None if count is None else count + 1]
        sizes = np.diff(bounds) - self.head - self.tail
        data = np.empty(sizes.sum() + PADDING, np.uint8)
        gather(self.data, NO_BYTES, bounds[:-1] + self.head, sizes, data)
        return Records(data, splits_of(sizes))

    def between(self, start: int, stop: int) -> "Chunk":
        return replace(self, bounds=self.bounds[start : stop + 1], first=self.place(start))

    def place(self, index: int) -> Place:
        offset = self.first.offset + int(self.bounds[index] - self.bounds[0])
        return Place(offset, self.first.number + index)


@dataclass(frozen=True, slots=True)
class Damage:
    """A fault in the file's contents, in its place among the records."""

    error: Error
    size: int = 0  # of the one record that is lost, frame included; 0 if the rest of the file is
    records_per_item: int = 1  # a snapshot's element may be several stored records

    @property
    def skippable(self) -> bool:
        return isinstance(self.error, DataLoss)

    @property
    def loses_rest(self) -> bool:
        return not self.size

    @property
    def number(self) -> int:
        """The number of the first record that is lost, or -1 for a fault of the whole file."""
        return cast(int, self.error.details.get("record", -1)) // self.records_per_item

    @property
    def nbytes(self) -> int:
        """A rough size, by which queues count this item."""
        return KIB


Item: TypeAlias = Chunk | Damage


class Decoder(Protocol):
    """Decodes one file. It does no I/O, and where its input is cut never changes the result."""

    start: int
    """The stored offset at which its input begins."""

    compression: str
    """The codec, or empty if its records can be fetched again from their offsets."""

    done: bool
    """Nothing more will come: the file has ended, or the rest of it is lost."""

    pending_bytes: int
    """The size of the record that it is still collecting."""

    def decode(self, data: Bytes, last: bool) -> Iterator[tuple[list[Item], bool]]:
        """Yield items a bounded amount at a time, each list with whether more will follow."""
