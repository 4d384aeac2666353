"""What the global order knows of one file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.order.global_kernels import RECORDS_PER_ANCHOR


@dataclass(frozen=True, eq=False)
class FileIndex:
    """Damaged records are in it too. The lost rest of a file is one last record."""

    sizes: NDArray[np.uint32]
    is_plain: bool  # so that its offsets are those of the stored bytes
    is_cut: bool  # the last record stands for a lost rest
    has_damage: bool = False  # as far as the reading that made it could see
    anchors: Ints = field(init=False)  # the offset of every RECORDS_PER_ANCHOR-th record

    def __post_init__(self) -> None:
        # Kernels are given the address of `anchors`, so it is made once, here, and never replaced.
        whole = len(self) // RECORDS_PER_ANCHOR * RECORDS_PER_ANCHOR
        anchors = np.zeros(whole // RECORDS_PER_ANCHOR + 1, np.int64)
        if whole:
            payloads = self.sizes[:whole].reshape(-1, RECORDS_PER_ANCHOR).sum(1, np.int64)
            np.cumsum(payloads + RECORDS_PER_ANCHOR * (HEADER + FOOTER), out=anchors[1:])
        object.__setattr__(self, "anchors", anchors)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes + self.anchors.nbytes

    def place(self, number: int) -> Place:
        anchor, since = divmod(number, RECORDS_PER_ANCHOR)
        payloads = int(self.sizes[number - since : number].sum(dtype=np.int64))
        return Place(int(self.anchors[anchor]) + payloads + since * (HEADER + FOOTER), number)


class Layouts(NamedTuple):
    """Where the frames of some records lie, as `batch/parsing/frame_kernels.py` writes it."""

    pairs: NDArray[np.uint64]
    splits: Ints  # where each record's pairs begin, and then where the last one's end

    @classmethod
    def empty(cls, records: int) -> Self:
        return cls(np.empty(0, np.uint64), np.zeros(records + 1, np.int64))

    @classmethod
    def joined(cls, stretches: Sequence["Layouts"]) -> Self:
        stretches = stretches or [cls.empty(0)]
        sizes = np.concatenate([np.diff(each.splits) for each in stretches])
        return cls(np.concatenate([each.pairs for each in stretches]), splits_of(sizes))

    @property
    def nbytes(self) -> int:
        return self.pairs.nbytes + self.splits.nbytes

    def of(self, record: int) -> NDArray[np.uint64] | None:
        start, stop = self.splits.item(record), self.splits.item(record + 1)
        return self.pairs[start:stop] if start < stop else None


@dataclass(frozen=True, eq=False)
class FileLengths:
    """What one selector makes of each record: its length, NOT_CHOSEN or UNREADABLE."""

    lengths: NDArray[np.int32 | np.int64]
    faults: Mapping[int, Error]  # by record, for the first few that are unreadable
    layouts: Layouts | None = None  # if the lengths count frames

    @property
    def nbytes(self) -> int:
        return self.lengths.nbytes + (self.layouts.nbytes if self.layouts else 0)
