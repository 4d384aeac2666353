"""Positions in the buffered order."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.order.replay import Removals, read_removals, removal_numbers

_HAS_CHECKSUM = 2  # a position's third number, which 0.1.0 wrote as 0 or 1


class Checkpoint(NamedTuple):
    """Where the readers stood when `entered` records of an epoch had entered the buffer."""

    entered: int
    lane: int
    turn_left: int
    next_ordinal: int  # an ordinal is a place in the epoch's file list
    lanes: tuple[tuple[int, Place], ...]  # each open file's ordinal and next record


class Position(NamedTuple):
    """The first two fields say where. The others let a resume get there, cheaply and exactly."""

    epoch: int
    emitted: int = 0
    checkpoint: Checkpoint | None = None  # None is the epoch's start
    # Of the records that have entered since the checkpoint. A cursor of 0.1.0 has neither.
    checksum: int | None = None
    removals: Removals = None

    def numbers(self) -> list[int]:
        numbers = [self.epoch, self.emitted, 0]
        if self.checksum is not None:
            numbers[2:] = _HAS_CHECKSUM, self.checksum, *removal_numbers(self.removals)
        if checkpoint := self.checkpoint:
            numbers += checkpoint[:4]
            for ordinal, (offset, number) in checkpoint.lanes:
                numbers += ordinal, offset, number
        return numbers

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Self:
        epoch, emitted, form = numbers[:3]
        rest, checksum, removals, checkpoint = numbers[3:], None, None, None
        if form == _HAS_CHECKSUM:
            checksum, *rest = rest
            removals, rest = read_removals(rest)
        if rest:
            entered, lane, turn_left, next_ordinal, *places = rest
            triples = zip(places[::3], places[1::3], places[2::3], strict=True)
            lanes = tuple((ordinal, Place(*place)) for ordinal, *place in triples)
            checkpoint = Checkpoint(entered, lane, turn_left, next_ordinal, lanes)
        return cls(epoch, emitted, checkpoint, checksum, removals)


class Turns(NamedTuple):
    """How files take turns, and what they take turns to fill."""

    files: int
    lanes: int
    turn_size: int
    capacity: int = 0  # of the buffer; 0 shuffles nothing

    def first_checkpoint(self) -> Checkpoint:
        lanes = tuple((ordinal, Place()) for ordinal in range(min(self.lanes, self.files)))
        return Checkpoint(0, 0, self.turn_size, len(lanes), lanes)

    def allows(self, position: Position) -> bool:
        if (checkpoint := position.checkpoint) is None:
            return True
        ordinals = {ordinal for ordinal, _ in checkpoint.lanes}
        return (
            checkpoint.entered <= position.emitted
            and position.emitted > 0
            and checkpoint.lane < len(checkpoint.lanes) == len(ordinals) <= self.lanes
            and 1 <= checkpoint.turn_left <= self.turn_size
            and max(ordinals) < checkpoint.next_ordinal <= self.files
        )
