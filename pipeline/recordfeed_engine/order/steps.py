"""Cuts an order's units into steps, and each step into one slice for every rank."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.order.events import End, Event, Run, Skip, State, TooLong, Wait
from recordfeed_engine.order.reference_kernels import ADDRESS, held_bytes, stored_bytes
from recordfeed_engine.order.references import new_references
from recordfeed_engine.order.skips import SkipLimit, Skipped

# Small steps travel together, so that a hop between threads is paid once for all of them.
BLOCK_BYTES = 8 * MIB
_MOST_STEPS_PER_BLOCK = 128
_UNHELD_DISCOUNT = 8  # a record that is not in memory counts as its size divided by this


class Schedule(NamedTuple):
    batch_size: int  # in units
    world_size: int
    drop_remainder: bool
    max_errors: int | None  # None: a fault fails the stream


@dataclass(slots=True)
class Step:
    """Units `start` to `stop` of a block. An empty step only reports how the stream ended."""

    before: State
    after: State
    start: int
    stop: int
    epoch: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    too_long: TooLong = TooLong(0, 0)  # noqa: RUF009 (a tuple)
    dropped: int = 0
    end: End | None = None
    failure: Error | None = None

    @property
    def is_last(self) -> bool:
        return self.end is not None or self.failure is not None

    def slice_of(self, rank: int, world_size: int) -> tuple[int, int]:
        """Return the range of a rank's units. A short step is shared as evenly as possible."""
        share, extra = divmod(self.stop - self.start, world_size)
        first = self.start + rank * share + min(rank, extra)
        return first, first + share + (rank < extra)

    def padded_slice_of(self, rank: int, width: int) -> tuple[Ints, int]:
        """Return a rank's `width` units, and how many of them are real rather than copies.

        The ranks are filled in order, and the copies start again from the step's first unit. So
        when the ranks' batches are gathered, the real rows come first.
        """
        size, first = self.stop - self.start, rank * width
        units = self.start + np.arange(first, first + width) % size
        return units, min(max(size - first, 0), width)


@dataclass(frozen=True, slots=True)
class Block:
    """A few whole steps with their references. All members of a feed read the same block."""

    steps: list[Step]
    references: Table
    splits: Ints | None  # as in a Run
    holds: object
    nbytes: int  # the memory that its references and held records take

    def without_bytes(self, memory: Allowance) -> "Block":
        """Return a copy that keeps no record in memory, so that jobs must fetch them again."""
        references = self.references.copy()
        references[references[:, ADDRESS] > 0, ADDRESS] = 0
        size = references.nbytes
        return Block(self.steps, references, self.splits, memory.hold(size), size)

    def units(self, start: int, stop: int) -> tuple[Table, Ints | None]:
        """Return the references of a range of units, and where each unit begins among them."""
        if self.splits is None:
            return self.references[start:stop], None
        splits = self.splits[start : stop + 1]
        return self.references[splits[0] : splits[-1]], splits - splits[0]

    def units_at(self, units: Ints) -> tuple[Table, Ints | None]:
        """Like `units`, but for a list of units, which may repeat."""
        if self.splits is None:
            return self.references[units], None
        starts, sizes = self.splits[units], self.splits[units + 1] - self.splits[units]
        splits = splits_of(sizes)
        rows = np.arange(splits[-1]) + np.repeat(starts - splits[:-1], sizes)
        return self.references[rows], splits


class Cutter:
    """Collects an order's events into steps, and the steps into blocks."""

    def __init__(
        self, schedule: Schedule, start: State, limits: Limits, memory: Allowance, block_bytes: int
    ) -> None:
        self._block_bytes = block_bytes
        self._schedule = schedule
        self._limits = limits
        self._memory = memory
        self._most_steps = 1  # the first batch should not wait for others
        self._begin_block(start)

    def blocks(self, events: Iterator[Event | End]) -> Iterator[Block | Wait | None]:
        """Yield blocks, and the order's waits. None only gives other work a turn on the thread."""
        try:
            for event in events:
                if isinstance(event, End):
                    self._end(event)
                    break
                # A full block is yielded only now, so that an End can be put on its last step.
                if self._is_full():
                    yield self._block()
                if isinstance(event, Run):
                    yield from self._cut(event)
                elif isinstance(event, Skip):
                    self._skip(event)
                elif isinstance(event, TooLong):
                    records, tokens = self._step.too_long
                    self._step.too_long = TooLong(records + event.records, tokens + event.tokens)
                else:
                    yield event
        except Exception as failure:
            self._step.failure, self._step.stop = reportable(failure), self._step.start
            self._steps.append(self._step)
        yield self._block()

    def _begin_block(self, start: State) -> None:
        self._steps: list[Step] = []
        self._tables: list[Table] = []
        self._sizes: list[Ints] = []  # of the units, if they are not single records
        self._holds: list[object] = []
        self._bytes = 0.0
        self._begin_step(start, 0)

    def _begin_step(self, start: State, unit: int) -> None:
        self._step, self._step_bytes = Step(start, start, unit, unit), 0
        self._skip_limit: SkipLimit | None = None

    def _is_full(self) -> bool:
        enough = len(self._steps) >= self._most_steps or self._bytes >= self._block_bytes
        return enough and bool(self._steps) and self._step.stop == self._step.start

    def _cut(self, run: Run) -> Iterator[Block | None]:
        if not (units := len(run)):
            yield None
            return
        stored = stored_bytes(run.references)
        # Records that are not held cost a block no memory, so it may refer to more of them.
        is_held = run.references.item(0, ADDRESS) > 0
        size = (stored if is_held else stored // _UNHELD_DISCOUNT) + run.references.nbytes
        step_size = self._schedule.batch_size * self._schedule.world_size
        at = kept = 0
        while at < units:
            if self._is_full():
                self._keep(run, kept, at)
                kept = at
                yield self._block()
            step = self._step
            if step.stop == step.start:
                step.epoch = step.before.epoch if run.epoch is None else run.epoch
            taken = min(units - at, step.start + step_size - step.stop)
            at, step.stop = at + taken, step.stop + taken
            self._bytes += size * taken / units
            if step.stop - step.start == step_size:
                step.after = run.state_after(at)
                self._steps.append(step)
                self._begin_step(step.after, step.stop)
            elif taken == units and run.splits is None:
                self._refuse_huge_step(stored)
        self._keep(run, kept, at)

    def _keep(self, run: Run, start: int, stop: int) -> None:
        """Add units `start` to `stop` of the run to the block that is being built."""
        if start == stop:
            return
        if run.splits is not None:
            self._sizes.append(np.diff(run.splits[start : stop + 1]))
            start, stop = run.splits.item(start), run.splits.item(stop)
        self._tables.append(table := run.references[start:stop])
        # The run's holds come first: if the claim fails, the steps already cut are still delivered.
        self._holds.append(run.holds)
        self._holds.append(self._memory.hold(table.nbytes))

    def _refuse_huge_step(self, more: int) -> None:
        """Raise as soon as a step passes `--max-batch-bytes`, before all of it has been read."""
        self._step_bytes += more
        each = self._step_bytes // self._schedule.world_size
        self._limits.check("max_batch_bytes", each, "bytes of records in one batch")

    def _skip(self, skip: Skip) -> None:
        if (max_errors := self._schedule.max_errors) is None:
            raise skip.error.copy()
        if skip.is_new:
            self._step.skipped.append(skipped := Skipped(skip.error, skip.source, skip.epoch))
            skipped.log()
            self._skip_limit = self._skip_limit or SkipLimit(max_errors)
            self._skip_limit.count(skipped)

    def _end(self, end: End) -> None:
        step = self._step
        has_nothing_to_report = step == Step(end.state, end.state, step.start, step.start)
        if has_nothing_to_report and self._steps:
            self._steps[-1].end = end
            return
        step.after, step.end = end.state, end
        if self._schedule.drop_remainder:
            step.dropped, step.stop = step.stop - step.start, step.start
        self._steps.append(step)

    def _block(self) -> Block:
        references = np.concatenate(self._tables or [new_references(0)])
        splits = splits_of(np.concatenate(self._sizes)) if self._sizes else None
        nbytes = references.nbytes + held_bytes(references)
        block, step = Block(self._steps, references, splits, self._holds, nbytes), self._step
        self._most_steps = min(2 * self._most_steps, _MOST_STEPS_PER_BLOCK)
        self._begin_block(step.before)
        return block
