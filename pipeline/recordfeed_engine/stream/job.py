"""The work that one thread does in one go: a rank's slices of a few steps, made into messages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.core.tensors.types import Features
from recordfeed_engine.order.reference_kernels import EPOCH, FILE, FIRST, NUMBER, OFFSET, SOURCE
from recordfeed_engine.order.steps import Block, Step
from recordfeed_engine.stream.fetch import Changed, Fetch
from recordfeed_engine.stream.plan import StreamPlan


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
    records_of_pieces: Ints | None  # unless they are the same
    pieces: Table  # as the units have them, so that a record which is cut may come again
    splits: Ints | None

    def owners_among(self, survivors: Ints | None) -> Ints:
        """Where each piece's record stands among those that were parsed, or -1."""
        parsed_at = np.arange(len(self.records))
        if survivors is not None:
            parsed_at[:] = -1
            parsed_at[survivors] = np.arange(len(survivors))
        return parsed_at if self.records_of_pieces is None else parsed_at[self.records_of_pieces]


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
        if self._plan.packer and pieces[:, FIRST].any():  # only a record that was cut comes twice
            return _Slice(*_distinct_records(pieces), pieces, splits)
        return _Slice(pieces, None, pieces, splits)

    def _make_batch(
        self, outcome: Outcome, own: _Slice, records: Records, faults: dict[int, Error]
    ) -> None:
        plan, survivors = self._plan, None  # the records' rows, once some have been removed
        if plan.seeds:
            records = replace(records, seeds=plan.seeds(own.records))
        if self.looks_for_absent_keys:
            self.looks_for_absent_keys, self.absent = False, plan.absent_from(records)
        while True:
            if faults:
                survivors = np.arange(len(records)) if survivors is None else survivors
                self._skip(outcome, own.records[survivors], faults)
                records, survivors = records.without(faults), np.delete(survivors, list(faults))
            self._meter.batch = 0
            try:
                features, outcome.size = plan.parser.parse(records, self._meter)
                break
            except Unparsable as unparsable:
                faults = dict(unparsable.faults)
        if plan.extras:
            parsed = own.records if survivors is None else own.records[survivors]
            loose = features.loose | plan.extras.outputs(parsed)
            features = Features(loose, features.slabs, (*features.names, *plan.extras.names))
        if plan.packer:
            row_splits = np.zeros(1, np.int64) if own.splits is None else own.splits
            owners = own.owners_among(survivors)
            features = plan.packer.pack(features, own.pieces, owners, row_splits, self._meter)
            outcome.size = len(row_splits) - 1
        outcome.body = self._render(features, self._meter)

    def _skip(self, outcome: Outcome, references: Table, faults: dict[int, Error]) -> None:
        options, counts = self._plan.options, Counter[tuple[int, int]]()
        for row in sorted(faults):
            columns = [SOURCE, EPOCH, FILE, NUMBER, OFFSET, FIRST]
            source, epoch, file, number, offset, first = references[row, columns].tolist()
            own = self._plan.feed.sources[source]
            error = faults[row].at(own.source.files[file].path, number, offset).within(own.name)
            if options.on_error == "fail":
                raise error
            if not first:  # a record that is cut counts once, where it begins
                outcome.skipped.append(Skipped(error, source, epoch))
                counts[source, epoch] += 1
                if counts[source, epoch] > options.max_errors:
                    return  # the stream fails at this step, so the rest would only fill the log


def _distinct_records(pieces: Table) -> tuple[Table, Ints]:
    """Each record once, as its earliest piece, and which of those each piece belongs to."""
    identities = pieces[:, [NUMBER, FILE, EPOCH, SOURCE]]
    order = np.lexsort((pieces[:, FIRST], *identities.T))
    is_new = np.diff(identities[order], axis=0, prepend=-1).any(axis=1)
    records_of_pieces = np.empty(len(pieces), np.int64)
    records_of_pieces[order] = np.cumsum(is_new) - 1
    return pieces[order[is_new]], records_of_pieces
