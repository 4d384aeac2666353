"""Positions in the buffered order."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from recordfeed_engine.files.reading.items import Place


class Checkpoint(NamedTuple):
    """Where the readers stood when `entered` records of an epoch had entered the buffer."""

    entered: int
    lane: int
    turn_left: int
    next_ordinal: int  # an ordinal is a place in the epoch's file list
    lanes: tuple[tuple[int, Place], ...]  # each open file's ordinal and next record


class Position(NamedTuple):
    """The first two fields say where; the others only make getting there cheap."""

    epoch: int
    emitted: int = 0
    checkpoint: Checkpoint | None = None  # None is the epoch's start
    passed_large_damage: bool = False  # which a replay that reads only headers would not see

    def numbers(self) -> list[int]:
        numbers = [self.epoch, self.emitted, int(self.passed_large_damage)]
        if checkpoint := self.checkpoint:
            numbers += checkpoint[:4]
            for ordinal, place in checkpoint.lanes:
                numbers += ordinal, *place
        return numbers

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Self:
        epoch, emitted, passed_large_damage, *rest = numbers
        checkpoint = None
        if rest:
            entered, lane, turn_left, next_ordinal, *places = rest
            triples = zip(places[::3], places[1::3], places[2::3], strict=True)
            lanes = tuple((ordinal, Place(*place)) for ordinal, *place in triples)
            checkpoint = Checkpoint(entered, lane, turn_left, next_ordinal, lanes)
        return cls(epoch, emitted, checkpoint, bool(passed_large_damage))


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
