"""Accounts for the memory of all streams, so that only the one that does not fit is refused."""

import threading

from pipeline.runtime.errors import ResourceExhausted
from pipeline.runtime.limits import MIB, Limits


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0
        self.peak = 0  # since whoever watches it last lowered it
        self.lock = threading.Lock()


class Allowance:
    """One owner's share of the budget: the sum of its claims, and never less than `floor`.

    The floor covers ordinary work. It is reserved at the start, so a greedy neighbour cannot
    take it later; with `keep_peak` it rises to the most that was ever claimed. Claims that
    arrive after `close`, from an abandoned thread, are ignored.
    """

    def __init__(
        self, budget: Budget, purpose: str, floor: int = 0, keep_peak: bool = False
    ) -> None:
        self._keep_peak = keep_peak
        self._budget = budget
        self._purpose = purpose
        self._floor = floor
        self._claims: dict[object, int] = {}
        self._claimed = 0
        self._closed = False
        self.reserved = 0
        self.claim(self, 0)

    def claim(self, holder: object, size: int) -> None:
        """Set what `holder` holds to `size` bytes, before it allocates them."""
        budget = self._budget
        with budget.lock:
            if self._closed:
                return
            claimed = self._claimed + size - self._claims.get(holder, 0)
            growth = max(claimed, self._floor) - self.reserved
            if growth > 0 and budget.reserved + growth > budget.limit:
                raise ResourceExhausted(
                    f"no memory for {self._purpose}: it needs {growth / MIB:,.1f} MiB more, and "
                    f"{(budget.limit - budget.reserved) / MIB:,.1f} MiB of --memory-limit is "
                    "free; lower file_buffer_size or batch_size, or try again later"
                )
            budget.reserved += growth
            budget.peak = max(budget.peak, budget.reserved)
            self.reserved += growth
            self._claimed = claimed
            if self._keep_peak:
                self._floor = self.reserved
            if size:
                self._claims[holder] = size
            else:
                self._claims.pop(holder, None)

    def release(self, holder: object) -> None:
        self.claim(holder, 0)

    def close(self) -> None:
        with self._budget.lock:
            self._closed = True
            self._budget.reserved -= self.reserved
            self.reserved = 0
            self._claims.clear()


class Meter:
    """Admits a batch's allocations against the batch limit and against its owner's memory."""

    def __init__(self, limits: Limits, memory: Allowance) -> None:
        self._limits = limits
        self._memory = memory
        self._claimed = 0
        self.total = 0
        self.batch = 0

    def __call__(self, size: int) -> None:
        self.batch += size
        self.total += size
        if self.batch > self._limits.max_batch_bytes:
            self._limits.check("max_batch_bytes", self.batch, "bytes to parse one batch")
        if self.total > self._claimed:
            self._claimed = self.total + (1 << 18)  # so that small steps seldom take the lock
            self._memory.claim(self, self._claimed)

    def release(self) -> None:
        self._memory.release(self)
