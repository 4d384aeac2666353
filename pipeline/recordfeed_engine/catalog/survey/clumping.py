"""Tells when files are stored in an order that the default shuffle buffer cannot undo."""

from collections.abc import Sequence
from dataclasses import dataclass

from recordfeed_engine.catalog.survey.census import Seen
from recordfeed_engine.core.errors import quoted
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.options.stream import StreamOptions

_BUFFER: int = StreamOptions.model_fields["file_buffer_size"].default
_FILES_AT_ONCE: int = StreamOptions.model_fields["file_parallelism"].default
_WELL_MIXED = 0.75  # the share of the records, or of the runs, that the buffer should hold
_ENOUGH_RUNS = 256  # a batch can then take each record from another run
_LEAST_PAIRS = 100
_LEAST_STEPS = 20  # all in one direction, before that is not chance
_NAMES_SHOWN = 5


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
        """How it looks, if a buffer would hold too little of its variety."""
        if self.pairs < _LEAST_PAIRS:
            return None
        rate = self.changes / self.pairs
        held = max(min(files, _FILES_AT_ONCE), _BUFFER * files / records) + _BUFFER * rate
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
    if not found:
        return []
    more = f", and {len(found) - _NAMES_SHOWN:,} more are alike" * (len(found) > _NAMES_SHOWN)
    message = (
        f"{', '.join(found[:_NAMES_SHOWN])}{more}. The default shuffle mixes only {_BUFFER:,} "
        f"records from {_FILES_AT_ONCE} files at a time, so each batch would hold few of the "
        'values; use shuffle: "global" or, for compressed files, a file_buffer_size as large as '
        "the dataset"
    )
    return [Notice(code="weak_shuffle", message=message)]
