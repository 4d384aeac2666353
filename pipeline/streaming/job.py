"""The work that one thread does in one go: a rank's slices of a few steps, parsed and rendered."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.messages.base import Render
from pipeline.ordering.block import Block, Step
from pipeline.runtime.errors import Error, quoted, reportable
from pipeline.runtime.memory import Meter
from pipeline.streaming.plan import StreamPlan
from pipeline.tensors.records import Unparsable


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
            features, outcome.size = plan.parser.parse(records, meter)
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
    outcome.body = render(features, meter)


def _located(fault: Error, plan: StreamPlan, block: Block, row: int) -> Error:
    file, offset, number = block.origin(row)
    path = plan.feed.source.files[file].path
    message = f"{quoted(path)}, record {number} at offset {offset}: {fault.message}"
    return type(fault)(message, file=path, record=number, offset=offset, **fault.details)
