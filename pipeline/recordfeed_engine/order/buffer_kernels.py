"""Turns among the files, and the shuffle buffer. Saved cursors depend on every detail here."""

from __future__ import annotations

from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import bytes_at, copy, prefetch, wrapping_add
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, kernel
from recordfeed_engine.order.draw_kernels import draw, split_mix
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    COLUMNS,
    FILE,
    NUMBER,
    OFFSET,
    SIZE,
    copy_row,
    load_row,
)

# A lane is an open file: its place in the epoch's list, where its next record is looked for, and
# the references that it is giving out, with their hold's serial number.
ORDINAL, AT_OFFSET, AT_NUMBER, TABLE, COUNT, NEXT, FRAMING, LANE_HOLD, LANE_COLUMNS = range(9)
# A slot is a reference, then these. ENTRY counts from 1, and is 0 while the slot is empty.
ENTRY, HOLD, SLOT_COLUMNS = range(COLUMNS, COLUMNS + 3)
# The counters that a call continues from.
# CHECKSUM adds up a hash of each record that enters.
LANE, TURN_LEFT, ENTERED, CHECKSUM, COUNTERS = range(5)
# Why a call returned.
DONE, NEED_RECORDS, NEED_SLOTS = range(3)

_AHEAD = 8
_SLOT_BYTES, _MOST_MISALIGNMENT = 8 * SLOT_COLUMNS, 56  # within a cache line


@kernel
def take_turns(
    lanes: Table,
    turn_size: int,
    slots: Table,
    capacity: int,
    key: int,
    counters: Ints,
    entry_limit: int,
    out: Table,
    checksums: Ints,
) -> tuple[int, int]:
    """Move references from the lanes, in turn, through the buffer into `out`.

    A `capacity` of 0 is no buffer. `checksums` gets CHECKSUM as it is after each that comes out.
    Returns why it stopped, and how many came out.
    """
    given = 0
    while counters[ENTERED] < entry_limit and given < len(out):
        lane, entered = counters[LANE], counters[ENTERED]
        if lanes[lane, NEXT] == lanes[lane, COUNT]:
            return NEED_RECORDS, given
        if capacity:
            target, row = slots, entered if entered < capacity else draw(key, entered, capacity)
            if row >= len(slots):
                return NEED_SLOTS, given
            if entered >= capacity:  # draws are arithmetic, so cache misses can overlap
                soon = draw(key, entered + _AHEAD, capacity)
                prefetch(slots, _SLOT_BYTES * soon, _SLOT_BYTES + _MOST_MISALIGNMENT)
            if slots[row, ENTRY]:
                copy_row(out, given, slots, row)
                given += 1
            slots[row, ENTRY], slots[row, HOLD] = entered + 1, lanes[lane, LANE_HOLD]
        else:
            target, row = out, given
            given += 1
        load_row(target, row, lanes[lane, TABLE], lanes[lane, NEXT])

        lanes[lane, NEXT] += 1
        lanes[lane, AT_NUMBER] = target[row, NUMBER] + 1
        lanes[lane, AT_OFFSET] = target[row, OFFSET] + target[row, SIZE] + lanes[lane, FRAMING]
        identity = split_mix(target[row, FILE] << 40, target[row, NUMBER])
        counters[CHECKSUM] = wrapping_add(counters[CHECKSUM], identity)
        if given:
            checksums[given - 1] = counters[CHECKSUM]
        counters[ENTERED] += 1
        counters[TURN_LEFT] -= 1
        if not counters[TURN_LEFT]:
            counters[LANE] = lane + 1 if lane + 1 < len(lanes) else 0
            counters[TURN_LEFT] = turn_size
    return DONE, given


@kernel
def find_held(slots: Table, first: int, is_swept: Bytes, rows: Ints) -> tuple[int, int]:
    """The slots with bytes in a swept hold: how many, and their size. Flags start at `first`."""
    count = size = 0
    for row in range(len(slots)):
        serial = slots[row, HOLD] - first
        if 0 <= serial < len(is_swept) and is_swept[serial] and slots[row, ADDRESS] > 0:
            rows[count] = row
            count, size = count + 1, size + slots[row, SIZE]
    return count, size


@kernel
def move_held(slots: Table, rows: Ints, serial: int, out: MutableBytes) -> None:
    """Copy these slots' records end to end into another hold."""
    at = 0
    for row in rows:
        size = slots[row, SIZE]
        copy(out, at, bytes_at(slots[row, ADDRESS], size), 0, size)
        slots[row, ADDRESS], slots[row, HOLD] = address_of(out) + at, serial
        at += size
