"""The shuffle buffer's memory, which grows only as records arrive."""

import numpy as np

from pipeline.ordering import kernels
from pipeline.ordering.kernels import ENTRY, HEAP_SIZE, LIVE, SLOT_COLUMNS, TOP
from pipeline.runtime.limits import KIB
from pipeline.runtime.memory import Allowance

_FIRST_SLOTS = 1024
_SPARE_BYTES = 64 * KIB
_HEADROOM = 1.35  # for free blocks of sizes that are not wanted just now


class ShuffleBuffer:
    """A table of slots, and an arena that holds their records in blocks of a few sizes."""

    def __init__(self, capacity: int, allowance: Allowance) -> None:
        self.capacity = capacity
        self._allowance = allowance
        self.slots = np.zeros((0, SLOT_COLUMNS), np.int64)
        self.arena = np.empty(0, np.uint8)
        self.heap = np.empty(HEAP_SIZE, np.int64)
        self._empty_heap()

    def clear(self) -> None:
        self.slots[:, ENTRY] = 0
        self._empty_heap()

    def held(self) -> int:
        return int(np.count_nonzero(self.slots[:, ENTRY]))

    def oldest_entry(self) -> int:
        """How many records entered before the oldest one held; -1 while a slot is empty."""
        return int(self.slots[:, ENTRY].min()) - 1 if len(self.slots) == self.capacity else -1

    def add_slots(self) -> None:
        size = min(self.capacity, max(2 * len(self.slots), _FIRST_SLOTS))
        self._allowance.claim("slots", 8 * SLOT_COLUMNS * size + self.slots.nbytes)
        self.slots = np.pad(self.slots, ((0, size - len(self.slots)), (0, 0)))
        self._allowance.claim("slots", self.slots.nbytes)

    def make_room(self, block: int) -> None:
        """Repack into a new arena: doubled while filling, but never past what a full one needs."""
        needed = int(self.heap[LIVE]) + block
        when_full = needed * max(1, self.capacity / (self.held() + 1)) * _HEADROOM
        size = max(int(min(2 * needed, when_full)) + _SPARE_BYTES, len(self.arena))
        self._allowance.claim("arena", size + len(self.arena))
        old, self.arena = self.arena, np.empty(size, np.uint8)
        self._empty_heap()
        kernels.repack(self.slots, old, self.arena, self.heap)
        self._allowance.claim("arena", size)

    def _empty_heap(self) -> None:
        self.heap[:] = -1
        self.heap[[TOP, LIVE]] = 0
