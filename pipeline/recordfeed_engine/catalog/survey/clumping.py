"""Tells when files are stored in an order that a shuffle buffer cannot undo.

`weak_shuffle` judges a whole sample, for `inspect` and the page. `weak_shuffle_at_start` is the
quick look that a stream can afford.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import anyio
import numpy as np

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.selection.facts import Facts
from recordfeed_engine.batch.selection.strings import PackedSpans, fingerprints
from recordfeed_engine.catalog.survey.census import Seen
from recordfeed_engine.catalog.survey.first_records import first_records
from recordfeed_engine.core.errors import Error, quoted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.dtypes import FLOAT32
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.stream import StreamOptions

_BUFFER: int = StreamOptions.model_fields["file_buffer_size"].default
_FILES_AT_ONCE: int = StreamOptions.model_fields["file_parallelism"].default
_WELL_MIXED = 0.75  # the share of the records, or of the runs, that the buffer should hold
_ENOUGH_RUNS = 256  # a batch can then take each record from another run
_LEAST_PAIRS = 100
_LEAST_STEPS = 20  # all in one direction, before that is not chance
_NAMES_SHOWN = 5
_FILES_PROBED, _RECORDS_PROBED, _BYTES_PROBED = 8, 128, MIB  # the last two are for each file
_LEAST_RECORDS_PROBED = 4


@dataclass(frozen=True)
class Runs:
    """How a feature's value goes from each sampled record to the next in its file."""

    seen: Seen
    pairs: int
    rises: int
    falls: int
    alone: int  # values that differ from both neighbours, as a rare one does in any order

    @property
    def changes(self) -> int:
        return self.rises + self.falls

    def looks(self, records: float, files: int) -> str | None:
        """Say how it is stored, if the default buffer would hold too little of its variety."""
        if self.pairs < _LEAST_PAIRS:
            return None
        rate = self.changes / self.pairs
        held = _files_mixed(files, records, _FILES_AT_ONCE, _BUFFER) + _BUFFER * rate
        if held >= _WELL_MIXED * (files + records * rate):
            return None
        if 4 * self.alone <= self.changes and held < _ENOUGH_RUNS:
            return "is stored in long runs" if self.changes else "is constant within each file"
        is_number = self.seen.dtypes != ["string"] and self.seen.lengths[1] == 1
        # An integer that never repeats is a counter, which says nothing about the records.
        is_counter = self.seen.dtypes == ["int64"] and self.changes == self.pairs
        is_sorted = self.changes >= _LEAST_STEPS and not (self.rises and self.falls)
        return "is sorted" if is_number and is_sorted and not is_counter else None


def weak_shuffle(features: Sequence[Runs], records: float, files: int) -> list[Notice]:
    """`records` and `files` are those of the whole source."""
    found = [
        f"{quoted(runs.seen.name)} {look}"
        for runs in features
        if (look := runs.looks(records, files))
    ]
    return _warning(found, _FILES_AT_ONCE, _BUFFER)


async def weak_shuffle_at_start(
    source: Source, columns: Sequence[Column], options: StreamOptions, resources: Resources
) -> list[Notice]:
    """Warn if each file holds one value of a column, such as one class, and few files are mixed.

    It reads only the first records of a few files. Failures are left for the stream to report.
    """
    files, at_once, buffer = len(source.files), options.file_parallelism, options.file_buffer_size
    labels = [each for each in columns if each.dtype is not FLOAT32 and not each.is_list]
    if options.shuffle is not True or not labels or at_once >= _WELL_MIXED * files:
        return []
    starts: list[list[bytes]] = []

    async def probe(index: int) -> None:
        with suppress(Error):
            file, disk = source.files[index], resources.disk
            records = await first_records(source, file, _RECORDS_PROBED, _BYTES_PROBED, disk)
            if len(records) >= _LEAST_RECORDS_PROBED:
                starts.append(records)

    async with anyio.create_task_group() as group:
        for index in {nth * files // _FILES_PROBED for nth in range(_FILES_PROBED)}:
            group.start_soon(probe, index)
    if len(starts) < 2:
        return []
    record_bytes = sum(len(each) + 16 for start in starts for each in start) / sum(map(len, starts))
    mixed = _files_mixed(files, source.total_bytes / record_bytes, at_once, buffer)
    if mixed >= min(_WELL_MIXED * files, _ENOUGH_RUNS):
        return []
    names = await resources.compute.run(_constant_within_each, starts, labels)
    found = [f"{quoted(name)} is constant at the start of each file" for name in names]
    return _warning(found, at_once, buffer)


def _constant_within_each(starts: list[list[bytes]], columns: Sequence[Column]) -> list[str]:
    """Name the columns that have one value in each group of records, but not the same in all."""
    records = Records.of([record for start in starts for record in start])
    sizes = list(map(len, starts))
    first_of_group = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    facts = Facts(KeyIndex([(False, each.key) for each in columns], False), records, lambda _: None)
    names = []
    for column in columns:
        items, present = facts.values((False, column.key), column.dtype, np.zeros(1, bool))
        if present.all():
            values = fingerprints(items) if isinstance(items, PackedSpans) else items
            if (values == values[first_of_group]).all() and (values != values[0]).any():
                names.append(column.name)
    return names


def _files_mixed(files: int, records: float, at_once: int, buffer: int) -> float:
    """Return how many files have records in the shuffle buffer at one time."""
    return max(min(files, at_once), buffer * files / records)


def _warning(found: Sequence[str], at_once: int, buffer: int) -> list[Notice]:
    if not found:
        return []
    more = f", and {len(found) - _NAMES_SHOWN:,} more are alike" * (len(found) > _NAMES_SHOWN)
    message = (
        f"{', '.join(found[:_NAMES_SHOWN])}{more}. The shuffle buffer mixes only {buffer:,} "
        f"records from {at_once} files at a time, so each batch would hold few of the "
        'values; use shuffle: "global" or, for compressed files, a file_buffer_size as large as '
        "the dataset"
    )
    return [Notice(code="weak_shuffle", message=message)]
