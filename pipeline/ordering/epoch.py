"""One epoch's records, in order, from any position.

Methods that may have to wait are generators: they yield the file queue that has run dry, or None
for a file that no reader has begun, and go on when resumed.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from pipeline.native.jit import Ints
from pipeline.ordering import kernels
from pipeline.ordering.block import Block
from pipeline.ordering.buffer import ShuffleBuffer
from pipeline.ordering.kernels import (
    DATA,
    ENTERED,
    FILE,
    LANE,
    NEEDED,
    NUMBER,
    OFFSET,
    ORDINAL,
    ROWS,
    TURN_LEFT,
)
from pipeline.ordering.order import Checkpoint, Order, Position
from pipeline.reading.items import Chunk, Damage, Place
from pipeline.reading.pool import FileQueue
from pipeline.runtime.errors import Error, InvalidArgument

Waits: TypeAlias = Iterator[FileQueue | None]

SHORTEST_CHECKPOINT_GAP = 1024
_REPLAY = -1
_NO_LIMIT = 1 << 62
_NO_DATA, _NO_ROWS = np.empty(0, np.uint8), np.empty((0, kernels.ROW_COLUMNS), np.int64)


class Epoch:
    def __init__(
        self,
        order: Order,
        start: Position,
        buffer: ShuffleBuffer,
        take_file: Callable[[], FileQueue | None],
        on_damage: Callable[[Damage], None],
    ) -> None:
        self.number = start.epoch
        self.emitted = start.emitted
        self._order = order
        self._buffer = buffer
        self._take_file = take_file
        self._on_damage = on_damage
        self._key = order.key("buffer", start.epoch)
        self._gap = max(order.capacity // 2, SHORTEST_CHECKPOINT_GAP)
        self._anchor = start.checkpoint  # the last checkpoint before the oldest record held
        self._checkpoints: deque[Checkpoint] = deque()
        self._undrained: Ints | None = None

        first = start.checkpoint or order.first_checkpoint()
        self._counters = np.zeros(kernels.COUNTERS, np.int64)
        self._counters[[LANE, TURN_LEFT, ENTERED]] = first.lane, first.turn_left, first.entered
        self._next_ordinal = first.next_ordinal
        self._lanes = np.zeros((len(first.lanes), kernels.LANE_COLUMNS), np.int64)
        self._lanes[:, ORDINAL] = [ordinal for ordinal, _ in first.lanes]
        self._queues: list[FileQueue] = []
        self._chunks: dict[int, Chunk] = {}  # keeps alive what the lanes point into
        buffer.clear()

    @property
    def position(self) -> Position:
        return Position(self.number, self.emitted, self._anchor)

    @property
    def entered(self) -> int:
        return int(self._counters[ENTERED])

    @property
    def finished(self) -> bool:
        return self._undrained is not None and not len(self._undrained)

    def open(self) -> Waits:
        """Open the first files and, when resuming, rebuild the buffer by replaying."""
        for lane in range(len(self._lanes)):
            yield from self._open_lane(lane)
        if not self.emitted:
            return
        capacity = self._order.capacity
        yield from self._mix(None, self.emitted + capacity, _REPLAY)
        drained = self.emitted - max(self.entered - capacity, 0)
        held = self._buffer.held()
        if held != min(self.entered, capacity) or not 0 <= drained <= held:
            raise InvalidArgument("the cursor is no position in these files", option="cursor")
        if self._undrained is not None:
            self._undrained = self._undrained[drained:]

    def emit(self, block: Block, row_limit: int) -> Waits:
        """Add records to the block until it has `row_limit` rows or the epoch is finished."""
        counters, before = self._counters, block.count
        counters[ROWS] = before
        yield from self._mix(block, _NO_LIMIT, row_limit)
        while self._undrained is not None and len(self._undrained) and block.count < row_limit:
            order, buffer = self._undrained[: row_limit - block.count], self._buffer
            need = kernels.drain(
                order, buffer.slots, buffer.arena, block.data, block.rows, counters
            )
            self._undrained = self._undrained[counters[ROWS] - block.count :]
            block.count = int(counters[ROWS])
            if need:
                block.grow(int(counters[NEEDED]))
        self.emitted += block.count - before

    def _mix(self, block: Block | None, entry_limit: int, row_limit: int) -> Waits:
        counters, buffer = self._counters, self._buffer
        while len(self._lanes):
            next_checkpoint = (self.entered // self._gap + 1) * self._gap
            need = kernels.mix(
                self._lanes,
                self._order.turn_size,
                buffer.slots,
                buffer.arena,
                buffer.heap,
                buffer.capacity,
                self._key,
                block.data if block else _NO_DATA,
                block.rows if block else _NO_ROWS,
                counters,
                min(entry_limit, next_checkpoint),
                row_limit,
            )
            if block:
                block.count = int(counters[ROWS])
            if need == kernels.DONE:
                if self.entered < next_checkpoint:
                    return
                self._note_checkpoint()
            elif need == kernels.NEED_CHUNK:
                yield from self._refill(int(counters[LANE]))
            elif need == kernels.NEED_SLOTS:
                buffer.add_slots()
            elif need == kernels.NEED_ARENA:
                buffer.make_room(int(counters[NEEDED]))
            elif block:
                block.grow(int(counters[NEEDED]))
        if self._undrained is None:
            held = min(self.entered, buffer.capacity, len(buffer.slots))
            self._undrained = self._order.permutation("drain", self.number, held)

    def _note_checkpoint(self) -> None:
        lanes = tuple(
            (ordinal, Place(offset, number))
            for ordinal, offset, number in self._lanes[:, [ORDINAL, OFFSET, NUMBER]].tolist()
        )
        lane, turn_left = self._counters[[LANE, TURN_LEFT]].tolist()
        self._checkpoints.append(
            Checkpoint(self.entered, lane, turn_left, self._next_ordinal, lanes)
        )
        oldest = self._buffer.oldest_entry() if self._buffer.capacity else self.entered
        while self._checkpoints and self._checkpoints[0].entered <= oldest:
            self._anchor = self._checkpoints.popleft()

    def _open_lane(self, lane: int) -> Waits:
        while (queue := self._take_file()) is None:
            yield None
        self._queues[lane : lane + 1] = [queue]
        self._lanes[lane, [FILE, OFFSET, NUMBER]] = queue.index, *queue.place

    def _refill(self, lane: int) -> Waits:
        queue = self._queues[lane]
        self._chunks.pop(queue.index, None)
        while not queue.items:
            yield queue
        item = queue.items.popleft()
        if isinstance(item, Chunk):
            self._chunks[queue.index] = item
            row, data = self._lanes[lane], item.data
            row[OFFSET : NUMBER + 1] = item.first
            addresses = data.ctypes.data, len(data), item.bounds.ctypes.data
            row[DATA:] = *addresses, len(item), 0, item.head, item.tail
        elif isinstance(item, Damage):
            self._on_damage(item)
        elif isinstance(item, Error):
            raise item
        else:
            yield from self._replace(lane)

    def _replace(self, lane: int) -> Waits:
        """A file's end is also its turn's end. The next file, if any, gets the lane."""
        if self._next_ordinal < self._order.files:
            self._lanes[lane, ORDINAL] = self._next_ordinal
            self._next_ordinal += 1
            yield from self._open_lane(lane)
            lane += 1
        else:
            self._lanes = np.delete(self._lanes, lane, axis=0)
            del self._queues[lane]
        self._counters[LANE] = lane if lane < len(self._lanes) else 0
        self._counters[TURN_LEFT] = self._order.turn_size
