"""One epoch of the buffered order as it runs: the lanes, the buffer, and their checkpoints."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.order import buffer_kernels
from recordfeed_engine.order.buffer import ShuffleBuffer
from recordfeed_engine.order.buffer_kernels import (
    AT_NUMBER,
    AT_OFFSET,
    COUNT,
    ENTERED,
    FRAMING,
    LANE,
    LANE_HOLD,
    NEXT,
    ORDINAL,
    TABLE,
    TURN_LEFT,
)
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Entries, Event, Reader, Run, Skip, Wait, misplaced
from recordfeed_engine.order.positions import Checkpoint, Position, Turns
from recordfeed_engine.order.references import Fault, Found, new_references

SHORTEST_CHECKPOINT_GAP = 1024
_RECORDS_PER_RUN, _BYTES_PER_DRAINED_RUN = 4096, 4 * MIB
_NO_LIMIT = 1 << 62


class Interleaving:
    def __init__(
        self, source: int, turns: Turns, draws: Draws, start: Position, reader: Reader
    ) -> None:
        self._source = source
        self._turns = turns
        self._draws = draws
        self._reader = reader
        self._epoch, self._emitted, self._anchor, self._passed_large_damage = start
        self._last = start
        self._key = draws.key("buffer", start.epoch)
        self._buffer = ShuffleBuffer(turns.capacity, reader.memory, reader.spare_bytes)
        self._gap = max(turns.capacity // 2, SHORTEST_CHECKPOINT_GAP)
        # The anchor is the last checkpoint before the oldest record held. These come after it.
        self._checkpoints: deque[Checkpoint] = deque()

        first = start.checkpoint or turns.first_checkpoint()
        self._counters = np.zeros(buffer_kernels.COUNTERS, np.int64)
        self._counters[[LANE, TURN_LEFT, ENTERED]] = first.lane, first.turn_left, first.entered
        self._next_ordinal = first.next_ordinal
        self._lanes = np.zeros((len(first.lanes), buffer_kernels.LANE_COLUMNS), np.int64)
        for lane, (ordinal, place) in enumerate(first.lanes):
            self._lanes[lane, : AT_NUMBER + 1] = ordinal, *place
        self._files: list[Entries] = []
        self._tables: dict[int, Table] = {}  # by ordinal; keeps alive what the lanes point into

    def open_lanes(self) -> Iterator[Wait]:
        self._files = []
        self._lanes[:, [COUNT, NEXT]] = 0
        for _ in range(len(self._lanes)):
            self._files.append((yield from self._reader.take()))

    def replay(self) -> Iterator[Event]:
        """Rebuild the buffer as it was at the start position."""
        capacity = self._turns.capacity
        yield from self._take_turns(self._emitted + capacity, replaying=True)
        filled = self._buffer.filled()
        if filled != min(self._entered, capacity) or not 0 <= self._drained <= filled:
            raise misplaced()

    def through_buffer(self) -> Iterator[Event]:
        return self._take_turns(_NO_LIMIT, replaying=False)

    def drain(self, check_epoch: Callable[[int], None]) -> Iterator[Run]:
        """`check_epoch` is told how many records there were, before the last one is given.

        These runs have their own bytes, or the last step would keep this buffer beside the next.
        """
        filled = min(self._entered, self._turns.capacity)
        slots = self._draws.permutation("drain", self._epoch, filled)[self._drained :]
        each = min(self._buffer.records_in(_BYTES_PER_DRAINED_RUN), _RECORDS_PER_RUN)
        for start in range(0, len(slots) - 1, each):
            yield self._run(*self._buffer.copied_out(slots[:-1][start : start + each]))
        check_epoch(self._entered)
        if len(slots):
            yield self._run(*self._buffer.copied_out(slots[-1:]), Position(self._epoch + 1))

    def checkpoint(self) -> Checkpoint:
        places = self._lanes[:, [ORDINAL, AT_OFFSET, AT_NUMBER]].tolist()
        lanes = tuple((ordinal, Place(offset, number)) for ordinal, offset, number in places)
        lane, turn_left = self._counters[[LANE, TURN_LEFT]].tolist()
        return Checkpoint(self._entered, lane, turn_left, self._next_ordinal, lanes)

    @property
    def _entered(self) -> int:
        return self._counters.item(ENTERED)

    @property
    def _drained(self) -> int:
        return self._emitted - max(self._entered - self._turns.capacity, 0)

    def _take_turns(self, entry_limit: int, replaying: bool) -> Iterator[Event]:
        buffer, out = self._buffer, new_references(0)
        while len(self._lanes) and self._entered < entry_limit:
            next_checkpoint = (self._entered // self._gap + 1) * self._gap
            out = out if len(out) else new_references(_RECORDS_PER_RUN)
            need, given = buffer_kernels.take_turns(
                self._lanes,
                self._turns.turn_size,
                buffer.slots,
                buffer.capacity,
                self._key,
                self._counters,
                min(entry_limit, next_checkpoint),
                out,
            )
            if self._entered == next_checkpoint:
                self._note_checkpoint()
            if given and not replaying:
                yield self._run(out[:given], buffer.holds)
                out = out[given:]
            if need == buffer_kernels.NEED_RECORDS:
                yield from self._refill(self._counters.item(LANE), replaying)
            elif need == buffer_kernels.NEED_SLOTS:
                buffer.add_slots()

    def _note_checkpoint(self) -> None:
        self._checkpoints.append(self.checkpoint())
        oldest = self._buffer.oldest_entry() if self._buffer.capacity else self._entered
        while self._checkpoints and self._checkpoints[0].entered <= oldest:
            self._anchor = self._checkpoints.popleft()

    def _run(self, references: Table, holds: object, last: Position | None = None) -> Run:
        """Only its last record can move the anchor, since runs end at checkpoints."""
        before = self._last
        self._emitted += len(references)
        self._last = last or Position(
            self._epoch, self._emitted, self._anchor, self._passed_large_damage
        )
        states = partial(
            _position_within, before, self._last, len(references), self._passed_large_damage
        )
        return Run(references, None, states, holds, self._epoch)

    def _refill(self, lane: int, replaying: bool) -> Iterator[Event]:
        row = self._lanes[lane]
        row[LANE_HOLD] = 0
        for entry in self._files[lane]:
            if isinstance(entry, Found):
                references = self._tables[row.item(ORDINAL)] = entry.references
                serial = self._buffer.keep(entry.hold, self._lanes[:, LANE_HOLD].tolist())
                row[TABLE], row[COUNT], row[NEXT] = references.ctypes.data, len(references), 0
                row[FRAMING], row[LANE_HOLD] = entry.framing, serial
                return
            if isinstance(entry, Fault):
                self._passed_large_damage |= entry.hidden_from_skimming
                yield Skip(entry.error, self._source, self._epoch, is_new=not replaying)
            else:
                yield entry
        yield from self._replace(lane)

    def _replace(self, lane: int) -> Iterator[Wait]:
        """A file's end is also its turn's end. The next file, if any, gets the lane."""
        self._tables.pop(self._lanes.item(lane, ORDINAL), None)
        if self._next_ordinal < self._turns.files:
            self._lanes[lane, : AT_NUMBER + 1] = self._next_ordinal, *Place()
            self._next_ordinal += 1
            self._files[lane] = yield from self._reader.take()
            lane += 1
        else:
            self._lanes = np.delete(self._lanes, lane, axis=0)
            del self._files[lane]
        self._counters[LANE] = lane if lane < len(self._lanes) else 0
        self._counters[TURN_LEFT] = self._turns.turn_size


def _position_within(
    before: Position, after: Position, count: int, passed_large_damage: bool, given: int
) -> Position:
    if given in (0, count):
        return after if given else before
    return Position(before.epoch, before.emitted + given, before.checkpoint, passed_large_damage)
