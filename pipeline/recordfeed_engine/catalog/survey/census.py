"""Counts what records hold, key by key, at the speed of the parser's kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordfeed_engine.batch.parsing.columns import KIND_TAGS
from recordfeed_engine.batch.parsing.index import (
    KeyIndex,
    entries_of,
    in_canonical_form,
    read_message,
)
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.catalog.survey import census_kernels
from recordfeed_engine.catalog.survey.census_kernels import KINDS, MAX_LEN, MIN_LEN, TALLY_COLUMNS
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.dtypes import DType, dtype_named
from recordfeed_engine.core.tensors.records import Records

_MOST_CELLS = 1 << 20
_UNSET = np.iinfo(np.int64).max
_COMBINING: list[tuple[slice, np.ufunc]] = [
    (slice(MIN_LEN), np.add),
    (slice(MIN_LEN, MAX_LEN), np.minimum),
    (slice(MAX_LEN, KINDS), np.maximum),
    (slice(KINDS, None), np.bitwise_or),
]


@dataclass(frozen=True)
class Seen:
    """One key's values. The lengths of a feature list are those of its steps."""

    key: bytes
    is_list: bool
    dtypes: list[str]
    present: int
    values: int
    lengths: tuple[int, int]
    steps: tuple[int, int]

    @property
    def name(self) -> str:
        return self.key.decode(errors="backslashreplace")

    def statistics(self) -> dict[str, Any]:
        steps = {"min_steps": self.steps[0], "max_steps": self.steps[1]} if self.is_list else {}
        counts = {"dtypes": self.dtypes, "present": self.present, "values": self.values}
        return counts | {"min_len": self.lengths[0], "max_len": self.lengths[1]} | steps


class Census:
    """Counts of each key in the records added so far. Their order does not matter."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._index = KeyIndex([], lists=True)
        self._is_list = np.empty(0, np.int64)
        self._tallies = _empty_tallies(0)
        self.records = 0
        self.others = 0  # records that are not Examples
        self.damage: Error | None = None  # the first spot in the first file that has any
        self.damaged_spots = 0
        self.unskippable: dict[int, Error] = {}  # by file, damage that `skip` does not get past
        self._damaged_file = 0

    def add(self, records: Records) -> None:
        while len(records):
            count = min(len(records), max(1, _MOST_CELLS // max(len(self._is_list), 1)))
            if self._add_piece(part_of(records, 0, count)):
                records = part_of(records, count, len(records))

    def add_from(self, file: int, records: Records) -> None:
        """The next records of a file, for a subclass to which their order matters."""
        self.add(records)

    def end_file(self, file: int) -> None:
        """Note that no more records will come from this file."""

    def note_damage(self, file: int, error: Error, skippable: bool) -> None:
        self.damaged_spots += 1
        if not self.damage or file < self._damaged_file:
            self.damage, self._damaged_file = error, file
        if not skippable:
            self.unskippable[file] = error

    def absorb(self, other: "Census") -> None:
        """Add another census's counts, as if its records had been added here."""
        self._extend(other._index.columns)
        rows = [self._index.columns[key] for key in other._index.columns]
        for part, combine in _COMBINING:
            self._tallies[rows, part] = combine(self._tallies[rows, part], other._tallies[:, part])
        self.records += other.records
        self.others += other.others

    def seen(self, is_list: bool) -> list[Seen]:
        """Return the counts of each feature, or of each feature list, sorted by key."""
        found = []
        for (each, key), column in sorted(self._index.columns.items()):
            tally = np.where(self._tallies[column] == _UNSET, 0, self._tallies[column]).tolist()
            listed, present, values, min_len, min_steps, max_len, max_steps, kinds = tally
            if each == is_list and listed:
                dtypes = sorted(dtype.name for dtype, tag in KIND_TAGS.items() if kinds >> tag & 1)
                lengths, steps = (min_len, max_len), (min_steps, max_steps)
                found.append(Seen(key, is_list, dtypes, present, values, lengths, steps))
        return found

    def stored_types(self) -> dict[tuple[bool, bytes], DType | None]:
        """Return each key's type, which is None where it has several types or none."""
        return {
            (seen.is_list, seen.key): dtype_named(seen.dtypes[0]) if len(seen.dtypes) == 1 else None
            for seen in [*self.seen(False), *self.seen(True)]
        }

    def _add_piece(self, records: Records) -> bool:
        """Count these records, or else learn of new keys and return False, to be called again."""
        others = 0
        while len(records):
            cells, notes, bad = self._index.locate(records, lambda _: None)
            if not bad and notes.any() and self._learn_keys(records, notes):
                return False
            if not notes.any():
                tallies, scratch = self._tallies.copy(), np.empty(8, np.uint8)
                if not census_kernels.tally_records(
                    records.data, cells, self._is_list, tallies, notes, scratch
                ):
                    self._tallies = tallies
                    self._tallied(records, cells)
                    break
            unusual = np.flatnonzero(notes == BAD).tolist()
            records, not_examples = in_canonical_form(records, unusual, lists=True)
            records, others = records.without(not_examples), others + len(not_examples)
        self.records += len(records)
        self.others += others
        return True

    def _tallied(self, records: Records, cells: Table) -> None:
        """For subclasses: called once for all counted records, in a form that kernels accept."""

    def _learn_keys(self, records: Records, notes: Ints) -> bool:
        """Add the keys of a few records, and return whether any is new. Mark malformed ones BAD."""
        keys = dict.fromkeys(self._index.columns)
        known, enough = len(keys), 1 + len(keys) // 8
        for index in np.flatnonzero(notes).tolist():
            if (message := read_message(records[index], lists=True)) is None:
                notes[index] = BAD
                continue
            keys |= {
                (each, key): None for each in (False, True) for key in entries_of(message, each)
            }
            if not (enough := enough - 1):
                break
        self._extend(keys)
        return len(keys) > known

    def _extend(self, more: Iterable[tuple[bool, bytes]]) -> None:
        keys, known = dict.fromkeys([*self._index.columns, *more]), len(self._index.columns)
        self._limits.check("max_features", len(keys), "different features in the records")
        self._index = KeyIndex(keys, lists=True)
        self._is_list = np.array([is_list for is_list, _ in keys], np.int64)
        self._tallies = np.concatenate([self._tallies, _empty_tallies(len(keys) - known)])


def part_of(records: Records, start: int, stop: int) -> Records:
    seeds = None if records.seeds is None else records.seeds[start:stop]
    return Records(records.data, records.bounds[start : stop + 1], seeds)


def _empty_tallies(keys: int) -> Table:
    tallies = np.zeros((keys, TALLY_COLUMNS), np.int64)
    tallies[:, MIN_LEN:MAX_LEN] = _UNSET
    return tallies
