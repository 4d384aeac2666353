"""The order of `shuffle: true`, in which files take turns to fill a shuffle buffer.

`shuffle: false` is the same order with one lane and no buffer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import numpy as np

from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Event, Reader, Wanted
from recordfeed_engine.order.interleaving import Interleaving
from recordfeed_engine.order.positions import Checkpoint, Position, Turns

RECORDS_PER_TURN = 16


@dataclass(frozen=True)
class BufferedOrder:
    source: int
    turns: Turns
    draws: Draws
    end_epoch: int | None  # nothing is read ahead beyond it
    check_epoch: Callable[[int], None]  # is given each epoch's number of records, and may raise
    shift_ratio: float = 0

    def first(self, epoch: int) -> Position:
        return Position(epoch)

    def restore(self, numbers: Sequence[int]) -> Position:
        position = Position.of(numbers)
        if not self.turns.allows(position):
            raise ValueError("no such checkpoint")
        return position

    def epoch(self, start: Position, reader: Reader) -> Iterator[Event]:
        checkpoint = start.checkpoint or self.turns.first_checkpoint()
        if not reader.has_begun:
            # If the cursor does not list the skipped records, the replay must find them again.
            must_find_damage = start.emitted > 0 and start.removals is None
            yield reader.begin(self._plan(start.epoch, checkpoint), must_find_damage)
        files = Interleaving(self.source, self.turns, self.draws, start, reader)
        yield from files.replay() if start.emitted else files.open_lanes()
        yield from files.through_buffer()
        yield from files.drain(self.check_epoch)

    def file_order(self, epoch: int) -> Ints:
        """Return the indexes of the source's parts, in the order that this epoch opens them."""
        files = self.turns.files
        if not self.turns.capacity:
            return np.arange(files)
        # The ratio as typed: 0.29 of 100 files is 29, where binary floats give 28.
        shift = math.floor(Fraction(repr(self.shift_ratio)) * files)
        return np.roll(self.draws.permutation("files", epoch, files), -shift)

    def _plan(self, first_epoch: int, checkpoint: Checkpoint) -> Iterator[Wanted]:
        """Yield every part that is needed from the checkpoint on, in the order of need."""
        epochs = (
            count(first_epoch) if self.end_epoch is None else range(first_epoch, self.end_epoch)
        )
        for epoch in epochs if self.turns.files else ():
            files = self.file_order(epoch)
            for ordinal, place in checkpoint.lanes:
                yield Wanted(int(files[ordinal]), epoch, place)
            for file in files[checkpoint.next_ordinal :]:
                yield Wanted(int(file), epoch)
            checkpoint = self.turns.first_checkpoint()
