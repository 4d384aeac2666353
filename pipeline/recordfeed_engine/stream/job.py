"""The work that one thread does in one go: a rank's slices of a few steps, made into messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.core.errors import Error, ResourceExhausted, reportable
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.core.tensors.types import Features, Strings, parts_of
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.order.reference_kernels import EPOCH, FILE, FIRST, NUMBER, OFFSET, SOURCE
from recordfeed_engine.order.skips import SkipLimit, Skipped
from recordfeed_engine.order.steps import Block, Step
from recordfeed_engine.stream.clip_fetch import ClipFetch
from recordfeed_engine.stream.fetch import Fetch
from recordfeed_engine.stream.packing import cut_into_batches
from recordfeed_engine.stream.plan import StreamPlan
from recordfeed_engine.stream.slices import Slice, joined, slice_of

# Of the records in one group. More would leave the CPU's cache between copying and parsing.
_GROUP_BYTES = 3 * MIB


@dataclass(slots=True)
class Outcome:
    """What became of one step. Only a step that is `wanted` is parsed."""

    step: Step
    index: int
    wanted: bool
    body: Any = None
    size: int = 0
    rows: int = 0  # that were parsed, with the copies that pad a short batch
    skipped: list[Skipped] = field(default_factory=list)
    failure: Error | None = None
    damaged_image: str | None = None  # describes an image that was decoded in spite of damage


class Output(NamedTuple):
    """What a stream's consumer wants of its batches."""

    render: Render
    may_shorten: bool  # `render` takes the integers of `core/tensors/shortened.py`
    # It keeps some batches much longer than others, so they must not share any memory.
    keeps_apart: bool


class Job:
    def __init__(
        self,
        plan: StreamPlan,
        block: Block,
        local: LocalFiles,
        outcomes: list[Outcome],
        output: Output,
        meter: Meter,
    ) -> None:
        self._plan = plan
        self._block = block
        self._local = local
        self._wanted = [outcome for outcome in outcomes if outcome.wanted]
        self._render = output.render
        self._may_shorten = output.may_shorten and not plan.clips
        self._group_bytes = 0 if output.keeps_apart else _GROUP_BYTES
        self._meter = meter
        self.kept_bytes = 0  # by the finished batches; counted only where there are several ranks
        self._pads = plan.options.pad_remainder or plan.options.even_remainder
        self.looks_for_absent_keys = False
        self.absent: Sequence[Column] = ()  # those whose key the first batch lacks

    def run(self) -> bool:
        """Whether it is done. If not, await `fetch.read_missing`, and then call `finish`."""
        self._meter.total = self.kept_bytes = 0
        self._slices = [
            slice_of(self._block, each.step, self._plan.options) for each in self._wanted
        ]
        references = np.concatenate([each.records for each in self._slices])
        sizes = [len(each.records) for each in self._slices]
        plan = self._plan
        wanted = references, sizes, plan.feed.sources, self._local, self._meter.charge
        self.fetch = (
            ClipFetch(*wanted, plan.clips, plan.recent_layouts) if plan.clips else Fetch(*wanted)
        )
        if not self.fetch.missing:
            self.finish()
        return not self.fetch.missing

    def finish(self) -> None:
        """Raises if a file has changed, or memory is short. Any other failure is its step's."""
        for group in self.fetch.groups(self._group_bytes):
            if not self._make_batches(group, *self.fetch.records(group)):
                break
        self.fetch.check_files()

    def discard(self) -> None:
        """Let go of all that it has fetched and made, so that it can run again later."""
        self.__dict__.pop("fetch", None)
        for outcome in self._wanted:
            outcome.body = None
            outcome.skipped.clear()

    def _make_batches(self, group: range, records: Records, faults: dict[int, Error]) -> bool:
        """Returns False if one of them has failed, which ends the stream."""
        outcomes = self._wanted[group.start : group.stop]
        slices = self._slices[group.start : group.stop]
        batch_splits = [0, *accumulate(len(own.records) for own in slices)]
        together = []
        if len(group) > 1 and not faults:
            together = self._features_together(outcomes, slices, records, batch_splits)
        for place, (outcome, own) in enumerate(zip(outcomes, slices, strict=True)):
            try:
                if self.looks_for_absent_keys:
                    self.looks_for_absent_keys, self.absent = False, self._plan.absent_from(records)
                self._meter.batch = 0
                if together:
                    features = together[place]
                else:
                    start, stop = batch_splits[place : place + 2]
                    own_faults = {row - start: faults[row] for row in faults if start <= row < stop}
                    parsed = self._parse(outcome, own, records.between(start, stop), own_faults)
                    features = self._assemble(outcome, own, *parsed)
                self._render_batch(outcome, own, features)
            except ResourceExhausted:
                raise
            except Exception as failure:
                outcome.failure = reportable(failure)
                return False
        return True

    def _features_together(
        self,
        outcomes: Sequence[Outcome],
        slices: Sequence[Slice],
        records: Records,
        batch_splits: Sequence[int],
    ) -> list[Features]:
        """Make several batches with few calls to kernels, since a call gives up the GIL.

        The list is empty if anything is wrong. Making them one by one then finds what, and where.
        """
        meter, parse = self._meter, self._plan.parser.parse_batches
        before, meter.batch = meter.total, 0
        try:
            records = self._with_origins(records, [own.records for own in slices])
            if self._plan.packer:  # its rows are all alike, so they can be cut into batches after
                [(whole, _)] = parse(records, [0, len(records)], meter, self._may_shorten)
                rows = self._assemble(outcomes[0], joined(slices), whole, None)
                return cut_into_batches(rows, [own.units for own in slices])
            batches = []
            parsed = parse(records, batch_splits, meter, self._may_shorten)
            for outcome, own, (features, size) in zip(outcomes, slices, parsed, strict=True):
                outcome.size = own.own_records if self._pads else size
                batches.append(self._assemble(outcome, own, features, None))
            return batches
        except Exception:
            meter.total = before
            return []

    def _with_origins(self, records: Records, references: Sequence[Table]) -> Records:
        """Add the records' seeds and sources, if the parser needs them."""
        seeds, is_mix = self._plan.seeds, self._plan.options.sources
        if not seeds and not is_mix:
            return records
        table = np.concatenate(references)
        sources = table[:, SOURCE] if is_mix else None
        return replace(records, seeds=seeds(table) if seeds else None, sources=sources)

    def _assemble(
        self, outcome: Outcome, own: Slice, features: Features, survivors: Ints | None
    ) -> Features:
        """Apply the stages that follow parsing."""
        plan = self._plan
        parsed = own.records if survivors is None else own.records[survivors]
        outcome.rows = len(parsed)
        if features.damaged:
            row = min(features.damaged)
            outcome.damaged_image = self._located(features.damaged[row], parsed[row]).message
        if plan.clips:
            features = plan.clips.finish(features, parsed)
        if plan.extras:
            features = features.with_outputs(plan.extras.outputs(parsed))
        if plan.packer:
            owners = own.owners_among(survivors)
            features = plan.packer.pack(features, own.pieces, owners, own.unit_splits, self._meter)
        return features

    def _render_batch(self, outcome: Outcome, own: Slice, features: Features) -> None:
        plan = self._plan
        if plan.packer:
            outcome.size = own.own_units
        if plan.options.pad_remainder:
            rows = own.units if plan.packer else outcome.rows
            features = features.with_outputs({"_valid": np.arange(rows) < outcome.size})
        before = self._meter.total
        outcome.body = self._render(features, self._meter)
        if plan.feed.members > 1:
            # Large strings are views, which keep up to as much again of the job's records alive.
            views = sum(each.nbytes for each in _strings_in(features))
            self.kept_bytes += features.nbytes + views + self._meter.total - before

    def _parse(
        self, outcome: Outcome, own: Slice, fetched: Records, faults: dict[int, Error]
    ) -> tuple[Features, Ints | None]:
        """Parse until no record is at fault. If any was, also return the rows that were parsed."""
        plan, records, references = self._plan, fetched, own.records
        sound: Ints | None = None
        rows: Ints | None = None
        while True:
            if faults:
                sound = np.arange(len(fetched)) if sound is None else sound
                by_row = {row if rows is None else rows.item(row): faults[row] for row in faults}
                self._skip(outcome, own, by_row)
                rows = sound = np.setdiff1d(sound, list(by_row))
                if self._pads and not plan.packer and len(sound):
                    rows = np.resize(sound, len(fetched))  # copies of the others fill the gaps
                records, references = Records.of([fetched[row] for row in rows]), own.records[rows]
            records, self._meter.batch = self._with_origins(records, [references]), 0
            try:
                [(features, outcome.size)] = plan.parser.parse_batches(
                    records, [0, len(records)], self._meter, self._may_shorten
                )
                break
            except Unparsable as unparsable:
                faults = dict(unparsable.faults)
        if self._pads:
            outcome.size = own.own_records if sound is None else int(sum(sound < own.own_records))
        return features, rows

    def _skip(self, outcome: Outcome, own: Slice, faults: dict[int, Error]) -> None:
        options, limit = self._plan.options, SkipLimit(self._plan.options.max_errors)
        counted: set[tuple[int, ...]] = set()  # where a record has many clips
        for row in sorted(faults):
            error = self._located(faults[row], own.records[row])
            if options.on_error == "fail":
                raise error
            source, epoch, first = own.records[row, [SOURCE, EPOCH, FIRST]].tolist()
            # A record counts once: not for its copies and, if it is cut, only where it begins.
            is_first = not first
            if options.clips:
                record = tuple(own.records[row, [SOURCE, EPOCH, FILE, NUMBER]].tolist())
                is_first = record not in counted
                counted.add(record)
            if is_first and row < own.own_records:
                outcome.skipped.append(Skipped(error, source, epoch))
                limit.count(outcome.skipped[-1])

    def _located(self, error: Error, reference: Ints) -> Error:
        """The same error, with the source, the file and the record that it is about."""
        source, file, number, offset = reference[[SOURCE, FILE, NUMBER, OFFSET]].tolist()
        plan = self._plan.feed.sources[source]
        return error.at(plan.source.files[file].path, number, offset).within(plan.name)


def _strings_in(features: Features) -> Iterator[Strings]:
    for name, feature in features.loose.items():
        yield from (part for part in parts_of(name, feature).values() if isinstance(part, Strings))
