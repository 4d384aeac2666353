"""The work that one thread does in one go: a rank's slices of a few steps, made into messages."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.core.errors import Error, ResourceExhausted, reportable
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.core.tensors.types import Feature, Features, Strings, parts_of
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.order.reference_kernels import EPOCH, FILE, FIRST, NUMBER, OFFSET, SOURCE
from recordfeed_engine.order.steps import Block, Step
from recordfeed_engine.stream.clip_fetch import ClipFetch
from recordfeed_engine.stream.fetch import Fetch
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
    damaged_image: str | None = None  # describes an image that was decoded in spite of damage


class _Slice(NamedTuple):
    records: Table  # each once
    records_of_pieces: Ints | None  # unless they are the same
    pieces: Table  # as the units have them, so that a record which is cut may come again
    splits: Ints | None
    own_units: int  # the others are copies that pad a short step
    own_records: int

    def owners_among(self, survivors: Ints | None) -> Ints:
        """Where each piece's record stands among those that were parsed, or -1."""
        parsed_at = np.arange(len(self.records))
        if survivors is not None:
            parsed_at[:] = -1
            parsed_at[survivors] = np.arange(len(survivors))
        return parsed_at if self.records_of_pieces is None else parsed_at[self.records_of_pieces]


class Job:
    def __init__(
        self,
        plan: StreamPlan,
        block: Block,
        local: LocalFiles,
        outcomes: list[Outcome],
        render: Render,
        meter: Meter,
    ) -> None:
        self._plan = plan
        self._block = block
        self._local = local
        self._wanted = [outcome for outcome in outcomes if outcome.wanted]
        self._render = render
        self._meter = meter
        self.kept_bytes = 0  # by the finished batches; counted only where there are several ranks
        self._pads = plan.options.pad_remainder or plan.options.even_remainder
        self.looks_for_absent_keys = False
        self.absent: Sequence[Column] = ()  # those whose key the first batch lacks

    def run(self) -> bool:
        """Whether it is done. If not, await `fetch.read_missing`, and then call `finish`."""
        self._meter.total = self.kept_bytes = 0
        self._slices = [self._slice(outcome.step) for outcome in self._wanted]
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
        for number, (outcome, own) in enumerate(zip(self._wanted, self._slices, strict=True)):
            fetched = self.fetch.records(number)
            try:
                self._make_batch(outcome, own, *fetched)
            except ResourceExhausted:
                raise
            except Exception as failure:
                outcome.failure = reportable(failure)
                break
        self.fetch.check_files()

    def discard(self) -> None:
        """Let go of all that it has fetched and made, so that it can run again later."""
        self.__dict__.pop("fetch", None)
        for outcome in self._wanted:
            outcome.body = None
            outcome.skipped.clear()

    def _slice(self, step: Step) -> _Slice:
        options, size = self._plan.options, step.stop - step.start
        if self._pads and size < options.batch_size * options.world_size:
            width = options.batch_size if options.pad_remainder else -(-size // options.world_size)
            units, own_units = step.padded_slice_of(options.rank, width)
            pieces, splits = self._block.units_at(units)
            own_pieces = own_units if splits is None else splits.item(own_units)
            return _Slice(pieces, None, pieces, splits, own_units, own_pieces)
        start, stop = step.slice_of(options.rank, options.world_size)
        pieces, splits = self._block.units(start, stop)
        if self._plan.packer and pieces[:, FIRST].any():  # only a record that was cut comes twice
            records, records_of_pieces = _distinct_records(pieces)
            return _Slice(records, records_of_pieces, pieces, splits, stop - start, len(records))
        return _Slice(pieces, None, pieces, splits, stop - start, len(pieces))

    def _make_batch(
        self, outcome: Outcome, own: _Slice, records: Records, faults: dict[int, Error]
    ) -> None:
        plan = self._plan
        if self.looks_for_absent_keys:
            self.looks_for_absent_keys, self.absent = False, plan.absent_from(records)
        features, survivors = self._parse(outcome, own, records, faults)
        parsed = own.records if survivors is None else own.records[survivors]
        if features.damaged:
            row = min(features.damaged)
            outcome.damaged_image = self._located(features.damaged[row], parsed[row]).message
        if plan.clips:
            features = plan.clips.finish(features, parsed)
        if plan.extras:
            features = _with_outputs(features, plan.extras.outputs(parsed))
        rows = len(parsed)
        if plan.packer:
            row_splits = np.zeros(1, np.int64) if own.splits is None else own.splits
            owners = own.owners_among(survivors)
            features = plan.packer.pack(features, own.pieces, owners, row_splits, self._meter)
            rows, outcome.size = len(row_splits) - 1, own.own_units
        if plan.options.pad_remainder:
            features = _with_outputs(features, {"_valid": np.arange(rows) < outcome.size})
        before = self._meter.total
        outcome.body = self._render(features, self._meter)
        if plan.feed.members > 1:
            # Large strings are views, which keep up to as much again of their records alive.
            views = sum(each.nbytes for each in _strings_in(features))
            self.kept_bytes += features.nbytes + views + self._meter.total - before

    def _parse(
        self, outcome: Outcome, own: _Slice, fetched: Records, faults: dict[int, Error]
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
            if plan.seeds:
                records = replace(records, seeds=plan.seeds(references))
            if plan.options.sources:
                records = replace(records, sources=references[:, SOURCE])
            self._meter.batch = 0
            try:
                features, outcome.size = plan.parser.parse(records, self._meter)
                break
            except Unparsable as unparsable:
                faults = dict(unparsable.faults)
        if self._pads:
            outcome.size = own.own_records if sound is None else int(sum(sound < own.own_records))
        return features, rows

    def _skip(self, outcome: Outcome, own: _Slice, faults: dict[int, Error]) -> None:
        options, counts = self._plan.options, Counter[tuple[int, int]]()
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
                counts[source, epoch] += 1
                if counts[source, epoch] > options.max_errors:
                    return  # the stream fails at this step, so the rest would only fill the log

    def _located(self, error: Error, reference: Ints) -> Error:
        """The same error, with the source, the file and the record that it is about."""
        source, file, number, offset = reference[[SOURCE, FILE, NUMBER, OFFSET]].tolist()
        plan = self._plan.feed.sources[source]
        return error.at(plan.source.files[file].path, number, offset).within(plan.name)


def _strings_in(features: Features) -> Iterator[Strings]:
    for name, feature in features.loose.items():
        yield from (part for part in parts_of(name, feature).values() if isinstance(part, Strings))


def _with_outputs(features: Features, outputs: dict[str, Feature]) -> Features:
    return Features(features.loose | outputs, features.slabs, (*features.names, *outputs))


def _distinct_records(pieces: Table) -> tuple[Table, Ints]:
    """Each record once, as its earliest piece, and which of those each piece belongs to."""
    identities = pieces[:, [NUMBER, FILE, EPOCH, SOURCE]]
    order = np.lexsort((pieces[:, FIRST], *identities.T))
    is_new = np.diff(identities[order], axis=0, prepend=-1).any(axis=1)
    records_of_pieces = np.empty(len(pieces), np.int64)
    records_of_pieces[order] = np.cumsum(is_new) - 1
    return pieces[order[is_new]], records_of_pieces
