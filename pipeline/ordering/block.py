"""A block is a few whole steps of ordered records, shared by all who need them."""

from dataclasses import dataclass, field

import numpy as np

from pipeline.native.jit import PADDING
from pipeline.ordering.kernels import NUMBER, ROW_COLUMNS, START
from pipeline.ordering.order import Position
from pipeline.runtime.errors import Error
from pipeline.runtime.limits import Limits
from pipeline.runtime.memory import Allowance
from pipeline.tensors.records import Records


@dataclass(slots=True)
class Step:
    """Rows `start` to `stop` of its block. One with no rows only reports how the stream ended."""

    before: Position
    after: Position
    epoch: int
    start: int
    stop: int
    skipped: list[int] = field(default_factory=list)  # the epoch of each damaged spot passed
    dropped: int = 0
    failure: Error | None = None

    def rows_of(self, rank: int, world_size: int) -> tuple[int, int]:
        share, extra = divmod(self.stop - self.start, world_size)
        first = self.start + rank * share + min(rank, extra)
        return first, first + share + (rank < extra)


class Block:
    def __init__(
        self, size: int, rows: int, allowance: Allowance, limits: Limits, ranks: int
    ) -> None:
        self._allowance = allowance
        self._limits = limits
        self._ranks = ranks
        self._claim(size, rows)
        self.data = np.empty(size + PADDING, np.uint8)
        self.rows = np.empty((rows + 1, ROW_COLUMNS), np.int64)
        self.rows[0, START] = 0
        self.count = 0
        self.steps: list[Step] = []

    @property
    def used(self) -> int:
        return int(self.rows[self.count, START])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.rows.nbytes

    def grow(self, size: int) -> None:
        """Make room for one more row, and for `size` bytes in all."""
        step_start = int(self.rows[self.steps[-1].stop, START]) if self.steps else 0
        self._check((size - step_start) // self._ranks)
        size = 2 * size if size + PADDING > len(self.data) else len(self.data) - PADDING
        rows = len(self.rows) * (2 if self.count + 1 == len(self.rows) else 1)
        self._claim(size, rows)
        if size + PADDING > len(self.data):
            old, self.data = self.data, np.empty(size + PADDING, np.uint8)
            self.data[: self.used] = old[: self.used]
        self.rows = np.resize(self.rows, (rows, ROW_COLUMNS))

    def records(self, start: int, stop: int) -> Records:
        bounds = self.rows[start : stop + 1, START]
        first, last = int(bounds[0]), int(bounds[-1])
        self._check(last - first)
        return Records(self.data[first : last + PADDING], bounds - first)

    def origin(self, row: int) -> tuple[int, int, int]:
        """The record's file index, offset and number."""
        file, offset, number = self.rows[row, : NUMBER + 1].tolist()
        return file, offset, number

    def _check(self, size: int) -> None:
        self._limits.check("max_batch_bytes", size, "bytes of records in one batch")

    def _claim(self, size: int, rows: int) -> None:
        # By id, so that the allowance does not keep the block alive.
        self._allowance.claim(id(self), size + 8 * ROW_COLUMNS * rows)
