"""The settings that decide the record order, and positions within that order."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from typing import NamedTuple

import numpy as np

from pipeline.native.jit import Ints
from pipeline.ordering import kernels
from pipeline.reading.items import Place

RECORDS_A_TURN = 16


class Checkpoint(NamedTuple):
    """Where the readers stood when `entered` records of an epoch had entered the buffer."""

    entered: int
    lane: int
    turn_left: int
    next_ordinal: int  # an ordinal is a place in the epoch's file list
    lanes: tuple[tuple[int, Place], ...]  # each open file's ordinal and next record


class Position(NamedTuple):
    """The first two fields say where; the checkpoint only makes getting there cheap."""

    epoch: int
    emitted: int = 0
    checkpoint: Checkpoint | None = None  # None is the epoch's start


@dataclass(frozen=True)
class Order:
    files: int
    lanes: int
    turn_size: int
    capacity: int = 0  # of the buffer; 0 shuffles nothing
    seed: int = 0
    shift_ratio: float = 0

    def key(self, purpose: str, epoch: int) -> int:
        digest = hashlib.sha256(f"{purpose}:{self.seed}:{epoch}".encode()).digest()
        return int.from_bytes(digest[:8], "little", signed=True)

    def permutation(self, purpose: str, epoch: int, size: int) -> Ints:
        items = np.arange(size)
        kernels.permute(items, self.key(purpose, epoch))
        return items

    def file_order(self, epoch: int) -> Ints:
        if not self.capacity:
            return np.arange(self.files)
        # The ratio as typed: 0.29 of 100 files is 29, where binary floats give 28.
        shift = math.floor(Fraction(repr(self.shift_ratio)) * self.files)
        return np.roll(self.permutation("files", epoch, self.files), -shift)

    def first_checkpoint(self) -> Checkpoint:
        lanes = tuple((ordinal, Place()) for ordinal in range(min(self.lanes, self.files)))
        return Checkpoint(0, 0, self.turn_size, len(lanes), lanes)

    def reading_plan(self, start: Position, end_epoch: int | None) -> Iterator[tuple[int, Place]]:
        """Every file that is needed from `start` on, in the order in which it will be."""
        checkpoint = start.checkpoint
        for epoch in count(start.epoch) if end_epoch is None else range(start.epoch, end_epoch):
            files = self.file_order(epoch).tolist()
            checkpoint = checkpoint or self.first_checkpoint()
            yield from ((files[ordinal], place) for ordinal, place in checkpoint.lanes)
            yield from ((index, Place()) for index in files[checkpoint.next_ordinal :])
            checkpoint = None
