"""Counts all streams' memory, so that only a stream which does not fit is refused.

The server has one `Budget`. Each owner, such as a feed or a stream, draws on it through an
`Allowance`. A `Hold` claims bytes for as long as it is referred to, and a `Meter` claims what one
job allocates. Nothing here allocates memory: callers claim first, and then allocate.
"""

import gc
import threading
from collections import deque

from recordfeed_engine.core.errors import ResourceExhausted
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.machine import IS_FREE_THREADED

_LOOK_AHEADS_IN_FREE_MEMORY = 96


class Budget:
    """The server's `--memory-limit`, and how much of it all allowances have reserved."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0
        self.peak = 0  # the most that was reserved since a monitor last reset this
        self.releases = 0  # counts the times that memory was given back; waiting jobs watch it
        self.lock = threading.Lock()

    @property
    def free(self) -> int:
        return self.limit - self.reserved

    def look_ahead(self, wanted: int) -> int:
        """Return how many bytes a stage may read ahead: `wanted`, or less if memory is short.

        The order of the records never depends on this number.
        """
        return max(min(wanted, self.free // _LOOK_AHEADS_IN_FREE_MEMORY), 0)


class Allowance:
    """One owner's share of the budget: the sum of its claims, and never less than `floor`.

    The floor covers ordinary work. It is reserved at the start, so another stream cannot take it
    later. With `keep_peak`, the floor rises to the most that was ever claimed. Claims that arrive
    after `close`, from an abandoned thread, are ignored.
    """

    def __init__(
        self,
        budget: Budget,
        purpose: str,
        floor: int = 0,
        keep_peak: bool = False,
        remedy: str = "lower file_buffer_size or batch_size",
        overdraft: int = 0,
    ) -> None:
        self._overdraft = overdraft  # how far past the budget's limit this owner may go
        self._keep_peak = keep_peak
        self._budget = budget
        self._purpose = purpose
        self._remedy = remedy
        self._floor = floor
        self._claims: dict[object, int] = {}
        self._freed_sizes: deque[int] = deque()  # of holds that have ended, yet to be subtracted
        self._closed = False
        self.claimed = self.reserved = 0
        self.claim(self, 0)

    def claim(self, holder: object, size: int) -> None:
        """Set `holder`'s claim to `size` bytes, or raise ResourceExhausted."""
        with self._budget.lock:
            self._add(size - self._claims.get(holder, 0))
            if size and not self._closed:
                self._claims[holder] = size
            else:
                self._claims.pop(holder, None)

    def hold(self, size: int, contents: object = None) -> "Hold":
        """Claim `size` bytes for as long as anything refers to the result."""
        try:
            with self._budget.lock:
                self._add(size)
        except ResourceExhausted:
            if not IS_FREE_THREADED:
                raise
            # Without the GIL, a hold that was made by a thread which has since gone idle ends only
            # when that thread wakes, or in a collection. A stream must not fail for such a one.
            gc.collect()
            with self._budget.lock:
                self._add(size)
        return Hold(size, contents, self._freed_sizes)

    def release(self, holder: object) -> None:
        self.claim(holder, 0)

    def close(self) -> None:
        with self._budget.lock:
            self._closed = True
            self._budget.reserved -= self.reserved
            self._budget.releases += 1
            self.reserved = 0
            self._claims.clear()

    def _add(self, size: int) -> None:
        if self._closed:
            return
        while self._freed_sizes:
            self.claimed -= self._freed_sizes.pop()
        budget, needed = self._budget, max(self.claimed + size, self._floor)
        growth = needed - self.reserved
        if growth > 0 and budget.reserved + growth > budget.limit + self._overdraft:
            raise self._refusal(needed)
        budget.reserved += growth
        budget.releases += growth < 0
        budget.peak = max(budget.peak, budget.reserved)
        self.reserved = needed
        self.claimed += size
        if self._keep_peak:
            self._floor = needed

    def _refusal(self, needed: int) -> ResourceExhausted:
        budget = self._budget
        hope = "raise that limit" if needed > budget.limit else "try again later"
        return ResourceExhausted(
            f"no memory for {self._purpose}: it needs {(needed - self.reserved) / MIB:,.1f} MiB "
            f"more, and {budget.free / MIB:,.1f} MiB of --memory-limit is free; "
            f"{self._remedy}, or {hope}"
        )


class Hold:
    """Keeps `contents` alive, and `size` bytes claimed, until nothing refers to the hold."""

    __slots__ = ("_contents", "_freed_sizes", "size")

    def __init__(self, size: int, contents: object, let_go: deque[int]) -> None:
        self.size = size
        self._contents = contents
        self._freed_sizes = let_go

    def __del__(self) -> None:
        # This takes no lock, because the collector may run it while the budget's lock is held.
        self._freed_sizes.append(self.size)


class Meter:
    """Counts one job's allocations. Call it with a size before allocating that many bytes.

    `batch` is checked against `--max-batch-bytes`, and `total` is claimed from the allowance.
    """

    def __init__(self, limits: Limits, memory: Allowance) -> None:
        self._limits = limits
        self._memory = memory
        self._claimed = 0
        self.total = 0
        self.batch = 0

    def __call__(self, size: int) -> None:
        self.batch += size
        if self.batch > self._limits.max_batch_bytes:
            self._limits.check("max_batch_bytes", self.batch, "bytes to parse one batch")
        self.charge(size)

    def charge(self, size: int) -> None:
        """Count bytes against the memory limit, but not against the batch limit."""
        self.total += size
        if self.total > self._claimed:
            self.claim(self.total + (1 << 18))  # so that small steps seldom take the lock

    def claim(self, size: int) -> None:
        """Set the claim directly, to reserve ahead of charges or to give back what was freed."""
        self._memory.claim(self, size)
        self._claimed = size

    def release(self) -> None:
        self.claim(0)
