"""The work that one thread does in one go: a rank's slices of a few steps, made into messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.messages.base import Render
from pipeline.native.jit import Ints, Table
from pipeline.ordering.reference_kernels import EPOCH, FILE, FIRST, NUMBER, OFFSET, SOURCE
from pipeline.ordering.steps import Block, Step
from pipeline.parsing.columns import Column
from pipeline.runtime.errors import Error, reportable
from pipeline.runtime.memory import Meter
from pipeline.streaming.fetch import Changed, Fetch
from pipeline.streaming.plan import StreamPlan
from pipeline.tensors.records import Records, Unparsable
from pipeline.tensors.types import Features


class Skipped(NamedTuple):
    error: Error
    source: int
    epoch: int


@dataclass(slots=True)
class Outcome:
    """What became of one step. Only a step that is `wanted` is parsed."""

    step: Step
    index: int
    wanted: bool
    body: Any = None
    size: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    failure: Error | None = None


class _Slice(NamedTuple):
    records: Table  # each once
    pieces: Table  # as the units have them, so that a record which is cut may come again
    records_of_pieces: Ints | None  # unless they are the same
    splits: Ints | None


class Job:
    def __init__(
        self, plan: StreamPlan, block: Block, outcomes: list[Outcome], render: Render, meter: Meter
    ) -> None:
        self._plan = plan
        self._block = block
        self._wanted = [outcome for outcome in outcomes if outcome.wanted]
        self._render = render
        self._meter = meter
        self.looks_for_absent_keys = False
        self.absent: Sequence[Column] = ()  # those whose key the first batch lacks

    def run(self) -> bool:
        """Whether it is done. If not, call `fetch.read_rest`, and then `finish`."""
        self._slices = [self._slice(outcome.step) for outcome in self._wanted]
        references = np.concatenate([each.records for each in self._slices])
        sizes = [len(each.records) for each in self._slices]
        self.fetch = Fetch(references, sizes, self._plan.feed.sources, self._meter.charge)
        if is_at_hand := self.fetch.read_cached():
            self.finish()
        return is_at_hand

    def finish(self) -> None:
        """Raises Changed. Any other failure is its step's."""
        for number, (outcome, own) in enumerate(zip(self._wanted, self._slices, strict=True)):
            try:
                self._make_batch(outcome, own, *self.fetch.records(number))
            except Changed:
                raise
            except Exception as failure:
                outcome.failure = reportable(failure)
                return

    def _slice(self, step: Step) -> _Slice:
        options = self._plan.options
        pieces, splits = self._block.units(*step.slice_of(options.rank, options.world_size))
        if not self._plan.packer or not pieces[:, FIRST].any():
            return _Slice(pieces, pieces, None, splits)
        places = pieces[:, [NUMBER, FILE, EPOCH, SOURCE]]
        order = np.lexsort((pieces[:, FIRST], *places.T))  # a record stands for its first piece
        is_new = np.diff(places[order], axis=0, prepend=-1).any(axis=1)
        owners = np.empty(len(pieces), np.int64)
        owners[order] = np.cumsum(is_new) - 1
        return _Slice(pieces[order[is_new]], pieces, owners, splits)

    def _make_batch(
        self, outcome: Outcome, own: _Slice, records: Records, faults: dict[int, Error]
    ) -> None:
        plan, rows = self._plan, np.arange(len(records))
        if plan.is_random and plan.extras:
            records = replace(records, seeds=plan.extras.seeds(own.records))
        if self.looks_for_absent_keys:
            self.looks_for_absent_keys, self.absent = False, plan.absent_from(records)
        while True:
            if faults:
                self._skip(outcome, own.records[rows], faults)
                records, rows = records.without(faults), np.delete(rows, list(faults))
            self._meter.batch = 0
            try:
                features, outcome.size = plan.parser.parse(records, self._meter)
                break
            except Unparsable as unparsable:
                faults = dict(unparsable.faults)
        if plan.extras and plan.extras.names:
            loose = features.loose | plan.extras.outputs(own.records[rows])
            features = Features(loose, features.slabs, (*features.names, *plan.extras.names))
        if plan.packer:
            splits = np.zeros(1, np.int64) if own.splits is None else own.splits
            places = np.full(len(own.records), -1)
            places[rows] = np.arange(len(rows))
            owners = places if own.records_of_pieces is None else places[own.records_of_pieces]
            features = plan.packer.pack(features, own.pieces, owners, splits, self._meter)
            outcome.size = len(splits) - 1
        outcome.body = self._render(features, self._meter)

    def _skip(self, outcome: Outcome, references: Table, faults: dict[int, Error]) -> None:
        options = self._plan.options
        for row in sorted(faults)[: options.max_errors + 1]:
            columns = [SOURCE, EPOCH, FILE, NUMBER, OFFSET, FIRST]
            source, epoch, file, number, offset, first = references[row, columns].tolist()
            own = self._plan.feed.sources[source]
            error = faults[row].at(own.source.files[file].path, number, offset).within(own.name)
            if options.on_error == "fail":
                raise error
            if not first:  # a record that is cut counts once, where it begins
                outcome.skipped.append(Skipped(error, source, epoch))
