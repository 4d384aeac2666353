"""Lays epochs end to end and cuts them into steps."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pipeline.ordering.block import Block, Step
from pipeline.ordering.buffer import ShuffleBuffer
from pipeline.ordering.epoch import Epoch, Waits
from pipeline.ordering.order import Order, Position
from pipeline.reading.items import Damage
from pipeline.reading.pool import FileQueue
from pipeline.reading.source import Source
from pipeline.runtime.errors import DataLoss, Error, InvalidArgument, reportable
from pipeline.runtime.limits import KIB, MIB
from pipeline.runtime.memory import Allowance

log = logging.getLogger("recordfeed")

# Small steps travel together, so that a hop between threads is paid once for all of them.
BLOCK_BYTES = 4 * MIB
_MOST_STEPS_A_BLOCK = 128
_FIRST_BLOCK_BYTES, _FIRST_BLOCK_ROWS = 64 * KIB, 1024


@dataclass(frozen=True)
class Schedule:
    """Everything that decides a stream's steps, whichever rank asks for them."""

    order: Order
    batch_size: int
    world_size: int
    end_epoch: int | None
    drop_remainder: bool
    max_errors: int | None  # None: damage fails the stream

    def is_over(self, position: Position) -> bool:
        return self.end_epoch is not None and position.epoch >= self.end_epoch


def too_many_errors(max_errors: int, epoch: int) -> DataLoss:
    return DataLoss(
        f"more than max_errors ({max_errors}) records were skipped in epoch {epoch}; "
        "the server's log lists them",
        option="max_errors",
    )


class Sequencer:
    def __init__(
        self,
        source: Source,
        schedule: Schedule,
        start: Position,
        take_file: Callable[[], FileQueue | None],
        buffer_memory: Allowance,
        block_memory: Allowance,
    ) -> None:
        self._source = source
        self._schedule = schedule
        self._position = start
        self._take_file = take_file
        self._block_memory = block_memory
        self._buffer = ShuffleBuffer(schedule.order.capacity, buffer_memory)
        self._epoch: Epoch | None = None
        self._skipped: list[int] = []
        self._replaying = False

    def blocks(self) -> Iterator[Block | FileQueue | None]:
        """Yields blocks, and between them whatever it must wait for."""
        try:
            yield from self._blocks()
        finally:
            self._epoch = None  # it refers back to us, which would keep the buffer alive

    def _blocks(self) -> Iterator[Block | FileQueue | None]:
        size, rows, most_steps = _FIRST_BLOCK_BYTES, _FIRST_BLOCK_ROWS, 1
        ranks = self._schedule.world_size
        while True:
            block = Block(size, rows, self._block_memory, self._source.limits, ranks)
            while len(block.steps) < most_steps and block.used < BLOCK_BYTES:
                before = self._position
                step = Step(before, before, before.epoch, block.count, block.count)
                self._skipped = step.skipped
                try:
                    yield from self._fill(block, step)
                except Exception as failure:
                    step.failure = reportable(failure)
                block.steps.append(step)
                if step.failure or self._schedule.is_over(step.after):
                    self._epoch = None
                    yield block
                    return
            yield block
            size, rows = block.used + block.used // 4, block.count + block.count // 4
            most_steps = min(2 * most_steps, _MOST_STEPS_A_BLOCK)

    def _fill(self, block: Block, step: Step) -> Waits:
        schedule = self._schedule
        full = step.start + schedule.batch_size * schedule.world_size
        while block.count < full and not schedule.is_over(self._position):
            if self._epoch is None:
                self._epoch = Epoch(
                    schedule.order, self._position, self._buffer, self._take_file, self._on_damage
                )
                self._replaying = True
                yield from self._epoch.open()
                self._replaying = False
            if block.count == step.start:
                step.epoch = self._epoch.number
            yield from self._epoch.emit(block, full)
            self._position = self._epoch.position
            if self._epoch.finished:
                self._position, self._epoch = self._after(self._epoch), None
        step.after = self._position
        if block.count < full and schedule.drop_remainder:
            step.dropped = block.count - step.start
        else:
            step.stop = block.count

    def _after(self, epoch: Epoch) -> Position:
        self._source.check_epoch(epoch.entered)
        if epoch.entered:
            return Position(epoch.number + 1)
        if self._schedule.end_epoch is None:
            raise InvalidArgument("an endless stream needs records, and these files hold none")
        return Position(self._schedule.end_epoch)

    def _on_damage(self, damage: Damage) -> None:
        max_errors, epoch = self._schedule.max_errors, self._position.epoch
        if max_errors is None or not damage.skippable:
            raise damage.error
        if self._replaying:  # reported when it was first passed
            return
        log_skipped(damage.error)
        self._skipped.append(epoch)
        if len(self._skipped) > max_errors and self._skipped[-max_errors - 1] == epoch:
            raise too_many_errors(max_errors, epoch)


def log_skipped(error: Error) -> None:
    log.warning("skipped %s", error.message, extra={"fields": error.as_json()})
