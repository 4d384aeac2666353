"""One epoch of the buffered order as it runs: the lanes, the buffer, and their checkpoints."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.errors import DataLoss
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.order import buffer_kernels
from recordfeed_engine.order.buffer import ShuffleBuffer
from recordfeed_engine.order.buffer_kernels import (
    AT_NUMBER,
    AT_OFFSET,
    CHECKSUM,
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
from recordfeed_engine.order.reference_kernels import CHECKSUM_MASK
from recordfeed_engine.order.references import Fault, Found, new_references
from recordfeed_engine.order.replay import MOST_LISTED, Removal, listed, other_records

SHORTEST_CHECKPOINT_GAP = 1024
_RECORDS_PER_RUN, _BYTES_PER_DRAINED_RUN = 8192, 4 * MIB
_NO_LIMIT = 1 << 62


class _OpenFile(NamedTuple):
    read: Entries  # as the reader gives them
    entries: Iterator[Found | Fault | Removal | Wait]  # the same, with a replay's removals


class Interleaving:
    def __init__(
        self, source: int, turns: Turns, draws: Draws, start: Position, reader: Reader
    ) -> None:
        self._source = source
        self._turns = turns
        self._draws = draws
        self._reader = reader
        self._epoch, self._emitted, self._anchor = start.epoch, start.emitted, start.checkpoint
        self._checksum_at_anchor = 0
        self._removals = set(start.removals or ())  # since the anchor
        self._last = start
        self._key = draws.key("buffer", start.epoch)
        self._buffer = ShuffleBuffer(turns.capacity, reader.memory, reader.spare_bytes)
        self._gap = max(turns.capacity // 2, SHORTEST_CHECKPOINT_GAP)
        # The anchor is the last checkpoint before the oldest record held. These come after it,
        # each with the running checksum there.
        self._checkpoints: deque[tuple[Checkpoint, int]] = deque()

        first = start.checkpoint or turns.first_checkpoint()
        self._counters = np.zeros(buffer_kernels.COUNTERS, np.int64)
        self._counters[[LANE, TURN_LEFT, ENTERED]] = first.lane, first.turn_left, first.entered
        self._next_ordinal = first.next_ordinal
        self._lanes = np.zeros((len(first.lanes), buffer_kernels.LANE_COLUMNS), np.int64)
        for lane, (ordinal, place) in enumerate(first.lanes):
            self._lanes[lane, : AT_NUMBER + 1] = ordinal, *place
        self._files: list[_OpenFile] = []
        self._found: dict[int, Found] = {}  # by ordinal; keeps alive what the lanes point into

    def open_lanes(self) -> Iterator[Wait]:
        for ordinal in self._lanes[:, ORDINAL].tolist():
            self._files.append((yield from self._open(ordinal)))

    def replay(self) -> Iterator[Event]:
        """Open the lanes, and rebuild the buffer as it was at the start position."""
        start, capacity = self._last, self._turns.capacity
        self._reader.replay.begin(start.removals)
        yield from self.open_lanes()
        yield from self._take_turns(self._emitted + capacity, replaying=True)
        if start.checksum not in (None, self._counters.item(CHECKSUM) & CHECKSUM_MASK):
            raise other_records()
        filled = self._buffer.filled()
        if filled != min(self._entered, capacity) or not 0 <= self._drained <= filled:
            raise misplaced()
        self._reader.replay.end()

    def through_buffer(self) -> Iterator[Event]:
        return self._take_turns(_NO_LIMIT, replaying=False)

    def drain(self, check_epoch: Callable[[int], None]) -> Iterator[Run]:
        """`check_epoch` is told how many records there were, before the last one is given.

        These runs have their own bytes, or the last step would keep this buffer beside the next.
        """
        filled = min(self._entered, self._turns.capacity)
        slots = self._draws.permutation("drain", self._epoch, filled)[self._drained :]
        each = min(self._buffer.records_in(_BYTES_PER_DRAINED_RUN), _RECORDS_PER_RUN)
        checksums = np.full(each, self._counters[CHECKSUM])
        for start in range(0, len(slots) - 1, each):
            references, hold = self._buffer.copied_out(slots[:-1][start : start + each])
            yield self._run(references, hold, checksums)
        check_epoch(self._entered)
        if len(slots):
            references, hold = self._buffer.copied_out(slots[-1:])
            self._buffer.clear()
            yield self._run(references, hold, checksums, Position(self._epoch + 1))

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
        buffer, out, checksums = self._buffer, new_references(0), np.empty(0, np.int64)
        while len(self._lanes) and self._entered < entry_limit:
            next_checkpoint = (self._entered // self._gap + 1) * self._gap
            if not len(out):  # a run ends at the checkpoint in any case
                out = new_references(min(next_checkpoint - self._entered, _RECORDS_PER_RUN))
                checksums = np.empty(len(out), np.int64)
            need, given = buffer_kernels.take_turns(
                self._lanes,
                self._turns.turn_size,
                buffer.slots,
                buffer.capacity,
                self._key,
                self._counters,
                min(entry_limit, next_checkpoint),
                out,
                checksums,
            )
            if self._entered == next_checkpoint:
                self._checkpoints.append((self.checkpoint(), self._counters.item(CHECKSUM)))
            if given and not replaying:
                yield self._run(out[:given], buffer.holds, checksums)
                out, checksums = out[given:], checksums[given:]
            if need == buffer_kernels.NEED_RECORDS:
                yield from self._refill(self._counters.item(LANE))
            elif need == buffer_kernels.NEED_SLOTS:
                buffer.add_slots()

    def _move_anchor(self) -> None:
        """Call this at a checkpoint. A resume need not go back beyond the oldest record held."""
        oldest = self._buffer.oldest_entry() if self._buffer.capacity else self._entered
        while self._checkpoints and self._checkpoints[0][0].entered <= oldest:
            self._anchor, self._checksum_at_anchor = self._checkpoints.popleft()
            self._removals = {each for each in self._removals if each.at >= self._anchor.entered}

    def _run(
        self, references: Table, holds: object, checksums: Ints, last: Position | None = None
    ) -> Run:
        """Only its last record can move the anchor, since runs end at checkpoints."""
        before, count = self._last, len(references)
        within = self._positions(checksums)
        if self._checkpoints and self._checkpoints[-1][0].entered == self._entered:
            self._move_anchor()
        self._last = last or self._positions(checksums)(count)
        self._emitted += count
        states = partial(_position_within, before, within, self._last, count)
        return Run(references, None, states, holds, self._epoch)

    def _positions(self, checksums: Ints) -> Callable[[int], Position]:
        """Gives the position after so many more records, as long as the anchor stays."""
        removals = listed(self._removals) if len(self._removals) <= MOST_LISTED else None
        start = Position(
            self._epoch, self._emitted, self._anchor, self._checksum_at_anchor, removals
        )
        return partial(_position_after, start, checksums)

    def _open(self, ordinal: int) -> Generator[Wait, None, _OpenFile]:
        read = yield from self._reader.take()
        return _OpenFile(read, self._reader.replay.as_before(ordinal, read))

    def _refill(self, lane: int) -> Iterator[Event]:
        row, replay = self._lanes[lane], self._reader.replay
        row[LANE_HOLD], ordinal = 0, row.item(ORDINAL)
        for entry in self._files[lane].entries:
            if isinstance(entry, Fault) and replay.knows_removals:
                # It was sound when the cursor was saved, so it has to keep its place.
                if entry.stand_in is None:
                    raise _lost_since(entry)
                if not replay.guess_chosen():
                    continue
                entry = entry.stand_in
            if isinstance(entry, Found):
                self._found[ordinal], references = entry, entry.references
                row[TABLE], row[COUNT], row[NEXT] = references.ctypes.data, len(references), 0
                row[FRAMING] = entry.framing
                if entry.hold:
                    in_lanes = self._lanes[:, LANE_HOLD].tolist()
                    row[LANE_HOLD] = self._buffer.keep(entry.hold, in_lanes)
                return
            if isinstance(entry, Fault):
                removal = Removal(self._entered, ordinal, entry.number, entry.loses_rest)
                self._removals.add(removal)
                yield Skip(entry.error, self._source, self._epoch, removal, not replay.is_active)
            elif isinstance(entry, Removal):
                self._removals.add(entry)
            else:
                yield entry
        yield from self._replace(lane)

    def _replace(self, lane: int) -> Iterator[Wait]:
        """A file's end is also its turn's end. The next file, if any, gets the lane."""
        self._files[lane].read.close()
        self._found.pop(self._lanes.item(lane, ORDINAL), None)
        if self._next_ordinal < self._turns.files:
            self._lanes[lane, : AT_NUMBER + 1] = self._next_ordinal, *Place()
            self._next_ordinal += 1
            self._files[lane] = yield from self._open(self._next_ordinal - 1)
            lane += 1
        else:
            self._lanes = np.delete(self._lanes, lane, axis=0)
            del self._files[lane]
        self._counters[LANE] = lane if lane < len(self._lanes) else 0
        self._counters[TURN_LEFT] = self._turns.turn_size


def _position_after(start: Position, checksums: Ints, given: int) -> Position:
    """`start.checksum` is the running checksum at the anchor, from which a position's counts."""
    epoch, emitted, anchor, at_anchor, removals = start
    checksum = checksums.item(given - 1) - (at_anchor or 0) & CHECKSUM_MASK
    return Position(epoch, emitted + given, anchor, checksum, removals)


def _position_within(
    before: Position, within: Callable[[int], Position], after: Position, count: int, given: int
) -> Position:
    if given in (0, count):
        return after if given else before
    return within(given)


def _lost_since(fault: Fault) -> DataLoss:
    message = (
        f"{fault.error.message}. It was sound when the cursor was saved, so the position cannot "
        "be found again; restore the file, or start at the next epoch"
    )
    return DataLoss(message, **fault.error.details)
