"""The record order, as docs/order.md defines it. Saved cursors depend on every detail here."""

from __future__ import annotations

import numpy as np

from pipeline.native.intrinsics import (
    bit_length,
    bytes_at,
    cast_int,
    copy,
    load64,
    prefetch,
    shift_right,
    signed,
    store64,
    wrapping_add,
    wrapping_multiply,
)
from pipeline.native.jit import PADDING, Bytes, Ints, MutableBytes, Table, inline, kernel

# Columns that say where a record came from, shared by all three tables.
FILE, OFFSET, NUMBER = range(3)
# A lane is an open file: its next record's origin, then its current chunk.
ORDINAL, DATA, DATA_SIZE, BOUNDS, COUNT, NEXT, HEAD, TAIL, LANE_COLUMNS = range(3, 12)
# A slot of the buffer. ENTRY counts from 1, and is 0 while the slot is empty.
AT, SIZE, ENTRY, SLOT_COLUMNS = range(3, 7)
# A row of the output. The row after the last says where that one ends.
START, ROW_COLUMNS = range(3, 5)
# The counters that a call continues from.
LANE, TURN_LEFT, ENTERED, ROWS, NEEDED, COUNTERS = range(6)
# The arena's bookkeeping: two totals, then the first free block of each size class, or -1.
TOP, LIVE, HEAP_SIZE = 0, 1, 512
# Why a call returned. The last two leave the bytes that they need in NEEDED.
DONE, NEED_CHUNK, NEED_SLOTS, NEED_ARENA, NEED_OUTPUT = range(5)

_AHEAD, _PREFETCHED_BYTES = 3, 1024

_GOLDEN = signed(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = signed(0xBF58476D1CE4E5B9), signed(0x94D049BB133111EB)


@inline
def _draw(key: int, counter: int, below: int) -> int:
    """SplitMix64's output number `counter` from the state `key`, modulo `below`."""
    word = wrapping_add(key, wrapping_multiply(counter + 1, _GOLDEN))
    word = wrapping_multiply(word ^ shift_right(word, 30), _MIX_1)
    word = wrapping_multiply(word ^ shift_right(word, 27), _MIX_2)
    return cast_int(np.uint64(word ^ shift_right(word, 31)) % np.uint64(below))


@kernel
def permute(items: Ints, key: int) -> None:
    for first in range(len(items) - 1):
        other = first + _draw(key, first, len(items) - first)
        items[first], items[other] = items[other], items[first]


@inline
def _size_class(size: int) -> tuple[int, int]:
    """The class and its block size. Eight classes a doubling waste a sixteenth on average."""
    last = max(size, 1) - 1
    shift = max(bit_length(last) - 4, 3)
    units = (last >> shift) + 1
    return 8 * shift + units, units << shift


@inline
def _free(arena: MutableBytes, heap: Ints, at: int, size: int) -> None:
    size_class, block = _size_class(size)
    store64(arena, at, heap[size_class])
    heap[size_class] = at
    heap[LIVE] -= block


@inline
def _allocate(arena: MutableBytes, heap: Ints, size: int) -> int:
    size_class, block = _size_class(size)
    heap[LIVE] += block
    at: int = heap[size_class]
    if at >= 0:
        heap[size_class] = load64(arena, at)
    else:
        at = heap[TOP]
        heap[TOP] += block
    return at


@inline
def _copy_origin(target: Table, to: int, source: Table, row: int) -> None:
    for column in range(NUMBER + 1):
        target[to, column] = source[row, column]


@inline
def _emit(data: Bytes, at: int, size: int, out: MutableBytes, rows: Table, counters: Ints) -> bool:
    row = counters[ROWS]
    end = rows[row, START] + size
    if end + PADDING > len(out) or row + 1 == len(rows):
        counters[NEEDED] = end
        return False
    copy(out, rows[row, START], data, at, size)
    rows[row + 1, START] = end
    counters[ROWS] += 1
    return True


@inline
def _prefetch_evictions(slots: Table, arena: Bytes, key: int, entered: int) -> None:
    """Draws are arithmetic, so the slots to come are known, and their cache misses can overlap."""
    prefetch(
        slots, 8 * SLOT_COLUMNS * _draw(key, entered + 2 * _AHEAD, len(slots)), 8 * SLOT_COLUMNS
    )
    soon = _draw(key, entered + _AHEAD, len(slots))
    prefetch(arena, slots[soon, AT], min(slots[soon, SIZE], _PREFETCHED_BYTES))


@kernel
def mix(
    lanes: Table,
    turn_size: int,
    slots: Table,
    arena: MutableBytes,
    heap: Ints,
    capacity: int,
    key: int,
    out: MutableBytes,
    rows: Table,
    counters: Ints,
    entry_limit: int,
    row_limit: int,
) -> int:
    """Move records from the lanes, in turn, through the buffer into the output.

    A `capacity` of 0 is no buffer. A negative `row_limit` replays: what leaves is thrown away.
    A call that returns a need has not touched the record that caused it.
    """
    while counters[ENTERED] < entry_limit and counters[ROWS] != row_limit:
        lane, entered = counters[LANE], counters[ENTERED]
        index = lanes[lane, NEXT]
        if index == lanes[lane, COUNT]:
            return NEED_CHUNK
        data = bytes_at(lanes[lane, DATA], lanes[lane, DATA_SIZE])
        bounds = bytes_at(lanes[lane, BOUNDS], 8 * lanes[lane, COUNT] + 8)
        frame, frame_end = load64(bounds, 8 * index), load64(bounds, 8 * index + 8)
        start = frame + lanes[lane, HEAD]
        size = frame_end - lanes[lane, TAIL] - start

        if capacity:
            slot = entered if entered < capacity else _draw(key, entered, capacity)
            if slot >= len(slots):
                return NEED_SLOTS
            _prefetch_evictions(slots, arena, key, entered)
            prefetch(data, frame_end + _PREFETCHED_BYTES, min(size, _PREFETCHED_BYTES))
            size_class, block = _size_class(size)
            if heap[size_class] < 0 and heap[TOP] + block > len(arena):
                counters[NEEDED] = block
                return NEED_ARENA
            if slots[slot, ENTRY]:
                if row_limit >= 0:
                    if not _emit(arena, slots[slot, AT], slots[slot, SIZE], out, rows, counters):
                        return NEED_OUTPUT
                    _copy_origin(rows, counters[ROWS] - 1, slots, slot)
                _free(arena, heap, slots[slot, AT], slots[slot, SIZE])
            at = _allocate(arena, heap, size)
            copy(arena, at, data, start, size)
            slots[slot, AT], slots[slot, SIZE], slots[slot, ENTRY] = at, size, entered + 1
            _copy_origin(slots, slot, lanes, lane)
        elif row_limit >= 0:
            if not _emit(data, start, size, out, rows, counters):
                return NEED_OUTPUT
            _copy_origin(rows, counters[ROWS] - 1, lanes, lane)

        lanes[lane, NEXT] += 1
        lanes[lane, NUMBER] += 1
        lanes[lane, OFFSET] += frame_end - frame
        counters[ENTERED] += 1
        counters[TURN_LEFT] -= 1
        if not counters[TURN_LEFT]:
            counters[LANE] = lane + 1 if lane + 1 < len(lanes) else 0
            counters[TURN_LEFT] = turn_size
    return DONE


@kernel
def drain(
    order: Ints, slots: Table, arena: Bytes, out: MutableBytes, rows: Table, counters: Ints
) -> int:
    """Output the slots listed in `order`, until done or the output is full."""
    for slot in order:
        if not _emit(arena, slots[slot, AT], slots[slot, SIZE], out, rows, counters):
            return NEED_OUTPUT
        _copy_origin(rows, counters[ROWS] - 1, slots, slot)
    return DONE


@kernel
def repack(slots: Table, old: Bytes, arena: MutableBytes, heap: Ints) -> None:
    """Move every record to the start of a new arena, whose `heap` is empty."""
    for slot in range(len(slots)):
        if slots[slot, ENTRY]:
            at = _allocate(arena, heap, slots[slot, SIZE])
            copy(arena, at, old, slots[slot, AT], slots[slot, SIZE])
            slots[slot, AT] = at
