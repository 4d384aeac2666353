"""Infers feature specs from records, with the parser's own kernels."""

import difflib
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from pipeline.errors import InvalidArgument, quoted
from pipeline.limits import Limits
from pipeline.native.jit import Bytes, Ints, Table
from pipeline.options.features import FeatureOptions, Inferred, columns_of
from pipeline.parsing import column_kernels
from pipeline.parsing.columns import KIND_TAGS, Column
from pipeline.parsing.index import KeyIndex, entries_of, read_message
from pipeline.parsing.wire_kernels import BAD
from pipeline.records import Records
from pipeline.tensors.types import NO_BYTES, splits_of

_DTYPE_OF_TAG = {tag: dtype.name for dtype, tag in KIND_TAGS.items()}
_SECTIONS = {"features": False, "sequence_features": True}
_MOST_CELLS = 1 << 22
_GIVE_UP_AFTER = 1000  # records in a row that are no Examples, with none that is
_Key = tuple[bool, bytes]


def _widened(bounds: tuple[int, int] | None, values: Ints) -> tuple[int, int] | None:
    if not len(values):
        return bounds
    low, high = int(values.min()), int(values.max())
    return (min(low, bounds[0]), max(high, bounds[1])) if bounds else (low, high)


@dataclass
class _Seen:
    """One key's values. For a feature list, `lengths` are of steps."""

    dtypes: set[str] = field(default_factory=set)
    present: int = 0
    values: int = 0
    lengths: tuple[int, int] | None = None
    steps: tuple[int, int] | None = None

    def spec(self, records: int) -> dict[str, Any]:
        [dtype] = self.dtypes
        low, high = self.lengths or (0, 0)
        if self.present < records or low != high or not low:
            return {"dtype": dtype, "kind": "ragged"}
        return {"dtype": dtype, "kind": "dense", "shape": [] if low == 1 else [low]}

    def statistics(self) -> dict[str, Any]:
        low, high = self.lengths or (0, 0)
        steps = {"min_steps": self.steps[0], "max_steps": self.steps[1]} if self.steps else {}
        counts = {"present": self.present, "values": self.values, "min_len": low, "max_len": high}
        return {"dtypes": sorted(self.dtypes), **counts, **steps}


class Survey:
    """What a sample of records holds. The order in which they are added does not matter."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._index = KeyIndex([], lists=True)
        self._seen: dict[_Key, _Seen] = {}
        self.records = 0
        self.others = 0  # records that are not Examples
        self.sample: dict[str, Any] = {}  # how much was read, for whoever chose the records to say

    @property
    def hopeless(self) -> bool:
        return self.others >= _GIVE_UP_AFTER and not self.records

    def add(self, records: Records) -> None:
        while len(records) and not self.hopeless:
            if len(records) > 1 and len(records) * len(self._index.columns) > _MOST_CELLS:
                half = len(records) // 2
                self.add(Records(records.data, records.bounds[: half + 1]))
                records = Records(records.data, records.bounds[half:])
                continue
            cells, notes, _ = self._index.locate(records, lambda _: None)
            unusual = notes == BAD
            if not unusual.any() and (notes == 1).any():
                if self._learn_keys(records, np.flatnonzero(notes == 1), unusual):
                    continue
            elif not unusual.any():
                measures = self._measure(records.data, cells, unusual)
                if not unusual.any():
                    self._accumulate(measures, len(records))
                    break
            records = self._canonical(records, np.flatnonzero(unusual).tolist())

    def _canonical(self, records: Records, unusual: list[int]) -> Records:
        """Another kind of message often reads as an Example that has lost all its content."""
        replacements, others = {}, []
        for index in unusual:
            message = read_message(records[index], lists=True)
            if message is None or not _has_values(message):
                others.append(index)
            else:
                replacements[index] = message.SerializeToString()
        self.others += len(others)
        return records.replacing(replacements).without(others)

    def _learn_keys(self, records: Records, strangers: Ints, unusual: Any) -> bool:
        """Read new keys from a few records, since the first usually shows them all."""
        known = list(self._index.columns)
        for index in strangers[: 1 + len(known) // 8].tolist():
            if (message := read_message(records[index], lists=True)) is None:
                unusual[strangers] = True
                return False
            known += [(each, key) for each in (False, True) for key in entries_of(message, each)]
        self._limits.check("max_features", len(set(known)), "different features in the records")
        self._index = KeyIndex(known, lists=True)
        return True

    def _measure(self, data: Bytes, cells: Table, unusual: Any) -> list[tuple[Ints, Ints, Ints]]:
        """For each key: every cell's kind tag and count, and the splits of cells into records."""
        measures = []
        for (is_list, _), column in self._index.columns.items():
            own, owners = cells[:, column].copy(), np.arange(len(cells) + 1)
            if is_list:
                column_kernels.split_steps(data, own, False, owners, own[:0])
                lists, own = own, np.empty(owners[-1], np.int64)
                column_kernels.split_steps(data, lists, False, owners, own)
                unusual |= lists == BAD
            has_kind = (own >= 0) & (own >> 32 != own & 0xFFFFFFFF)
            tags = np.where(has_kind, data[np.maximum(own >> 32, 0)], 0)
            counts, bad = np.zeros(len(own), np.int64), has_kind.copy()
            for tag in _DTYPE_OF_TAG:
                if (chosen := tags == tag).any():
                    picked, splits = own[chosen], np.empty(chosen.sum() + 1, np.int64)
                    column_kernels.count_values(data, picked, tag, 1, splits, NO_BYTES)
                    counts[chosen], bad[chosen] = np.diff(splits), picked == BAD
            unusual[np.searchsorted(owners, np.flatnonzero(bad), side="right") - 1] = True
            measures.append((tags, counts, owners))
        return measures

    def _accumulate(self, measures: list[tuple[Ints, Ints, Ints]], records: int) -> None:
        self.records += records
        for key, (tags, counts, owners) in zip(self._index.columns, measures, strict=True):
            seen = self._seen.setdefault(key, _Seen())
            present = np.diff(splits_of(tags != 0)[owners]) > 0
            seen.dtypes.update(name for tag, name in _DTYPE_OF_TAG.items() if (tags == tag).any())
            seen.present += int(present.sum())
            seen.values += int(counts.sum())
            seen.lengths = _widened(seen.lengths, counts if key[0] else counts[present])
            seen.steps = _widened(seen.steps, np.diff(owners)[present]) if key[0] else None

    def _section(self, is_list: bool) -> dict[str, _Seen]:
        found = {key: seen for (each, key), seen in self._seen.items() if each == is_list}
        return {key.decode(errors="backslashreplace"): found[key] for key in sorted(found)}

    def check_examples(self) -> None:
        if self.others > self.records:
            raise InvalidArgument(
                "the records are not Examples or SequenceExamples, so they have no features; "
                "stream them without features to get their bytes"
            )
        if not any(seen.dtypes for seen in self._seen.values()):
            raise InvalidArgument(
                f"no features can be inferred: the {self.records} records have none"
            )

    def statistics(self) -> dict[str, Any]:
        return {"records": self.records, "other_records": self.others, **self.sample} | {
            option: {name: seen.statistics() for name, seen in self._section(is_list).items()}
            for option, is_list in _SECTIONS.items()
        }

    def specs(self, options: FeatureOptions) -> dict[str, dict[str, Any]]:
        """The inferred part of `features` and of `sequence_features`, as JSON."""
        self.check_examples()
        specs: dict[str, dict[str, Any]] = {option: {} for option in _SECTIONS}
        wanted = {option: getattr(options, option) for option in _SECTIONS}
        taken = set(options.features) if isinstance(options.features, dict) else set()
        # `auto`, and a name that only a feature list has, reach the lists too.
        spill = isinstance(options.features, Inferred) and not options.sequence_features
        for option, is_list in _SECTIONS.items():
            request = options.features if is_list and spill else wanted[option]
            if not isinstance(request, Inferred):
                continue
            section = {name: seen for name, seen in self._section(is_list).items() if seen.dtypes}
            for name in section if request.names is None else request.names:
                if name in section:
                    output = name if name not in taken else f"{name}_steps"
                    specs[option][output] = self._spec(name, section[name], output)
                    taken.add(output)
        for option, request in wanted.items():
            for name in request.names or () if isinstance(request, Inferred) else ():
                if name not in taken:
                    raise self._absent(name, option)
        return specs

    def all_specs(self) -> dict[str, dict[str, Any]]:
        """As for `auto`, but passing over features whose type varies; the statistics show them."""
        self.check_examples()
        names: dict[str, Any] = {
            option: Inferred(
                tuple(
                    name for name, seen in self._section(is_list).items() if len(seen.dtypes) == 1
                )
            )
            for option, is_list in _SECTIONS.items()
        }
        return self.specs(FeatureOptions.model_construct(None, **names))

    def _spec(self, name: str, seen: _Seen, output: str) -> dict[str, Any]:
        if len(seen.dtypes) > 1:
            raise InvalidArgument(
                f"feature {quoted(name)} is {' in some records and '.join(sorted(seen.dtypes))} in "
                "others, so no spec fits it; name the features that you want",
                feature=name,
            )
        return seen.spec(self.records) | ({} if output == name else {"key": name})

    def _absent(self, name: str, option: str) -> InvalidArgument:
        known = [*self._section(False), *self._section(True)]
        nearest = difflib.get_close_matches(name[:100], known, 1, cutoff=0)[0]
        return InvalidArgument(
            f"{option}: {quoted(name)} has no value in the {self.records:,} records sampled; "
            f"the nearest name is {quoted(nearest)}",
            option=option,
            feature=name,
        )


def _has_values(message: Any) -> bool:
    steps = (step for entry in message.feature_lists.entries for step in entry.value.steps)
    features = (entry.value for entry in message.features.entries)
    return any(feature.WhichOneof("kind") for feature in chain(features, steps))


def columns_for(options: FeatureOptions, survey: Survey, limits: Limits) -> list[Column]:
    """The options' columns, with whatever they leave open taken from the survey."""
    sections = [options.features, options.sequence_features]
    if options.needs_inference:
        inferred = FeatureOptions.read(survey.specs(options), limits)
        found = [inferred.features, inferred.sequence_features]
        sections = [
            new if isinstance(given, Inferred) or not given else given
            for given, new in zip(sections, found, strict=True)
        ]
    return columns_of(sections[0], sections[1], limits)
