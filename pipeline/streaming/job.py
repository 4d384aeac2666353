"""The work that one thread does in one go: a rank's slices of a few steps, parsed and rendered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import Error, quoted, reportable
from pipeline.limits import Limits
from pipeline.memory import Allowance
from pipeline.ordering.block import Block, Step
from pipeline.records import Unparsable
from pipeline.streaming.plan import StreamPlan
from pipeline.tensors.types import Features

Render = Callable[[Features], Any]


class Meter:
    """Admits a batch's allocations against the batch limit and against its owner's memory."""

    def __init__(self, limits: Limits, memory: Allowance) -> None:
        self._limits = limits
        self._memory = memory
        self._claimed = 0
        self.total = 0
        self.batch = 0

    def __call__(self, size: int) -> None:
        self.batch += size
        self.total += size
        if self.batch > self._limits.max_batch_bytes:
            self._limits.check("max_batch_bytes", self.batch, "bytes to parse one batch")
        if self.total > self._claimed:
            self._claimed = self.total + (1 << 18)  # so that small steps seldom take the lock
            self._memory.claim(self, self._claimed)

    def release(self) -> None:
        self._memory.release(self)


@dataclass(slots=True)
class Outcome:
    """What became of one step. Only a step that is `wanted` is parsed."""

    step: Step
    index: int
    wanted: bool
    body: Any = None
    size: int = 0
    unparsable: list[Error] = field(default_factory=list)
    failure: Error | None = None


def run_job(
    plan: StreamPlan, block: Block, outcomes: list[Outcome], render: Render, meter: Meter
) -> None:
    for outcome in outcomes:
        if outcome.wanted:
            try:
                _parse_step(plan, block, outcome, render, meter)
            except Exception as failure:
                outcome.failure = reportable(failure)
                return


def _parse_step(
    plan: StreamPlan, block: Block, outcome: Outcome, render: Render, meter: Meter
) -> None:
    options = plan.options
    start, stop = outcome.step.rows_of(options.rank, options.world_size)
    records, rows = block.records(start, stop), list[int]()
    while True:
        meter.batch = 0
        try:
            features, outcome.size = plan.assembler.assemble(records, meter)
            break
        except Unparsable as unparsable:
            faults = unparsable.faults
        rows = rows or list(range(start, stop))
        for index in sorted(faults)[: options.max_errors + 1]:
            error = _located(faults[index], plan, block, rows[index])
            if options.on_error == "fail":
                raise error
            outcome.unparsable.append(error)
        records = records.without(faults)
        rows = [row for index, row in enumerate(rows) if index not in faults]
    meter.total += int(records.bounds[-1])  # the body may point into the records
    outcome.body = render(features)


def _located(fault: Error, plan: StreamPlan, block: Block, row: int) -> Error:
    file, offset, number = block.origin(row)
    path = plan.feed.source.files[file].path
    message = f"{quoted(path)}, record {number} at offset {offset}: {fault.message}"
    return type(fault)(message, file=path, record=number, offset=offset, **fault.details)
