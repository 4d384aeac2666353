"""The shuffle buffer: slots of references, and the chunks of bytes that they point into.

A record stays in the chunk that it was read into. By the time that a chunk is old, most of its
records have left the buffer. The few that remain are then copied out, and the chunk is freed.
Records of mapped files have no chunk, and so need none of this.
"""

from collections.abc import Collection
from itertools import count

import numpy as np

from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.memory import Allowance, Hold
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.order.buffer_kernels import ENTRY, SLOT_COLUMNS, find_held, move_held
from recordfeed_engine.order.reference_kernels import COLUMNS, ROW_BYTES, held_bytes
from recordfeed_engine.order.references import claimed_bytes, relocated

_FIRST_SLOTS = 1024
_HEADROOM = 1.35  # the chunks may take this many times the bytes of the records still in them
_EXTRA_SHARE_FREED = 1 / 8  # of the allowed bytes; freeing this much extra keeps compactions rare
# Every run refers to all the holds. So a small hold counts as this size, lest many pile up.
_LEAST_WEIGHT = 32 * KIB


class ShuffleBuffer:
    def __init__(self, capacity: int, memory: Allowance, spare_bytes: int) -> None:
        self.capacity = capacity
        self._memory = memory
        self._spare_bytes = self._allowed_bytes = spare_bytes if capacity else 0
        self._holds: dict[int, Hold] = {}  # by serial number, oldest first
        self._serials = count(1)
        self._held_bytes = 0
        self._slots_hold: Hold | None = None
        self.slots = np.zeros((0, SLOT_COLUMNS), np.int64)
        # Keeps alive the bytes of every record that is in the buffer now, or in a lane. It is
        # never changed in place, so a run can keep it as it was.
        self.holds: object = None

    def filled(self) -> int:
        return int(np.count_nonzero(self.slots[:, ENTRY]))

    def oldest_entry(self) -> int:
        """Return how many records entered before the oldest one here, or -1 until it is full."""
        return int(self.slots[:, ENTRY].min()) - 1 if len(self.slots) == self.capacity else -1

    def records_in(self, size: int) -> int:
        """Estimate how many of the buffer's records add up to `size` bytes."""
        return max(size * self.filled() // (held_bytes(self.slots) + 1), 1)

    def copied_out(self, slots: Ints) -> tuple[Table, Hold]:
        """Copy these slots' records, and return references to the copies and the copies' hold."""
        references = self.slots[slots, :COLUMNS]
        return references, relocated(references, self._memory)

    def clear(self) -> None:
        """Let go of the records now. Without the GIL, an object that was made by a thread which
        has since gone idle is freed only when that thread wakes."""
        self._holds.clear()
        self.holds = None

    def add_slots(self) -> None:
        """Double the slots. They grow as records arrive, so unused capacity costs nothing."""
        size = min(self.capacity, max(2 * len(self.slots), _FIRST_SLOTS))
        self._slots_hold = self._memory.hold(8 * SLOT_COLUMNS * size)
        self.slots = np.pad(self.slots, ((0, size - len(self.slots)), (0, 0)))

    def keep(self, hold: Hold, in_lanes: Collection[int]) -> int:
        """Keep a new chunk alive, free old ones if need be, and return the new serial number.

        `in_lanes` gives the serial numbers of the chunks that lanes are still taking records from.
        Those are never freed.
        """
        waiting = sum(_weight(self._holds[serial]) for serial in in_lanes if serial)
        if self._held_bytes - waiting > self._allowed_bytes:
            needed = held_bytes(self.slots) + ROW_BYTES * len(self.slots)
            self._allowed_bytes = int(_HEADROOM * needed) + self._spare_bytes
            if (excess := self._held_bytes - waiting - self._allowed_bytes) > 0:
                self._free_oldest(excess + int(_EXTRA_SHARE_FREED * self._allowed_bytes), in_lanes)
        return self._add(hold)

    def _add(self, hold: Hold) -> int:
        self._holds[serial := next(self._serials)] = hold
        self._held_bytes += _weight(hold)
        self.holds = hold, self.holds
        return serial

    def _free_oldest(self, size: int, in_lanes: Collection[int]) -> None:
        """Free about `size` bytes of the oldest holds, after copying their records out."""
        oldest = []
        for serial, hold in self._holds.items():
            if size > 0 and serial not in in_lanes:
                oldest.append(serial)
                size -= _weight(hold)
        if self.capacity and oldest:
            self._copy_survivors(oldest)
        for serial in oldest:
            self._held_bytes -= _weight(self._holds.pop(serial))
        self.holds = tuple(self._holds.values())

    def _copy_survivors(self, serials: list[int]) -> None:
        """Copy the records that remain in these holds into a new one."""
        first, rows = serials[0], np.empty(len(self.slots), np.int64)
        is_swept = np.zeros(serials[-1] - first + 1, np.uint8)
        is_swept[[serial - first for serial in serials]] = True
        count, size = find_held(self.slots, first, is_swept, rows)
        hold, data = claimed_bytes(size, self._memory)
        move_held(self.slots, rows[:count], self._add(hold), data)


def _weight(hold: Hold) -> int:
    return max(hold.size, _LEAST_WEIGHT)
