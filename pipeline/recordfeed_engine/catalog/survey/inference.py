"""Turns what a sample of records holds into feature specs."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.catalog.survey.census import Census, Seen
from recordfeed_engine.catalog.survey.declared import Declared, Specs, disputed
from recordfeed_engine.catalog.survey.names import matching, nearest
from recordfeed_engine.catalog.survey.specless import SECTIONS
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.options.features import FeatureOptions, Inferred, columns_of

_MOST_WARNINGS = 20
_SAMPLE_FIELDS: dict[str, Any] = {"files": sum, "bytes": sum, "complete": all}


@dataclass(frozen=True)
class Findings:
    """What a closer look at a survey's sample shows."""

    values: Mapping[tuple[bool, bytes], dict[str, Any]]  # more statistics, by key
    warnings: Sequence[Notice]


class Survey(Census):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.sample: dict[str, Any] = {}  # how much was read, for whoever chose the records to say
        self.findings: Findings | None = None  # once someone has asked for them
        self._disputes: dict[tuple[bool, bytes], str] = {}  # how the sources' types differ

    @classmethod
    def merged(cls, sources: Mapping[str, "Survey"]) -> Self:
        """Of all these sources. A feature whose type differs among them is refused if chosen."""
        surveys = [sources[name] for name in sorted(sources)]
        merged = cls(surveys[0]._limits)
        first_seen: dict[tuple[bool, bytes], tuple[str, str]] = {}
        for name, survey in zip(sorted(sources), surveys, strict=True):
            merged.absorb(survey)
            for key, dtype in survey.stored_types().items():
                if dtype is None:
                    continue
                first_type, first = first_seen.setdefault(key, (dtype.name, name))
                if dtype.name != first_type:
                    merged._disputes[key] = (
                        f"is {first_type} in the source {quoted(first)}, "
                        f"but {dtype.name} in {quoted(name)}"
                    )
        merged.damage = next((survey.damage for survey in surveys if survey.damage), None)
        merged.sample = {
            field: combine(survey.sample.get(field, 0) for survey in surveys)
            for field, combine in _SAMPLE_FIELDS.items()
        }
        return merged

    def renamed(self, keys: Mapping[str, str | None]) -> "Survey":
        """Return the survey as a stream sees it under a source's `keys`.

        With `{"input_ids": "inputs"}`, what is stored as `inputs` is also seen as `input_ids`, and
        whatever is stored as `input_ids` is hidden. A value of None only hides.
        """
        if not keys:
            return self
        stored_as = {
            name.encode(): None if key is None else key.encode() for name, key in keys.items()
        }
        rows = {key: row for key, row in self._index.columns.items() if key[1] not in stored_as}
        for name, key in stored_as.items():
            for is_list in False, True:
                if key is not None and (is_list, key) in self._index.columns:
                    rows[is_list, name] = self._index.columns[is_list, key]
        renamed = copy(self)
        renamed.findings = None
        renamed._index, renamed._tallies = KeyIndex([], lists=True), self._tallies[:0]
        renamed._extend(rows)
        renamed._tallies = self._tallies[list(rows.values())]
        return renamed

    def statistics(self, findings: Findings | None = None) -> dict[str, Any]:
        values = findings.values if findings else {}
        return {"records": self.records, "other_records": self.others, **self.sample} | {
            option: {
                seen.name: seen.statistics() | values.get((is_list, seen.key), {})
                for seen in self.seen(is_list)
            }
            for option, is_list in SECTIONS.items()
        }

    def specs(self, options: FeatureOptions) -> Specs:
        """For the part of the options that is left to inference."""
        found = self._typed()
        chosen: list[Seen] = []
        given = [options.features, options.sequence_features]
        for (option, is_list), request in zip(SECTIONS.items(), given, strict=True):
            if not isinstance(request, Inferred):
                continue
            # `auto`, and a name that only a feature list has, reach the lists too.
            reached = (False, True) if not is_list and not options.sequence_features else (is_list,)
            within = [seen for seen in found if seen.is_list in reached]
            if request.names is None:
                chosen += within
                continue
            by_name = dict(sorted({seen.name: seen for seen in reversed(within)}.items()))
            for wanted in request.names:
                if not (names := matching(wanted, by_name)):
                    raise self._absent(wanted, option, found)
                chosen += [by_name[name] for name in names]
        chosen = list({(seen.is_list, seen.key): seen for seen in chosen}.values())
        self._refuse_disputes(chosen)
        spelled_out = {name for specs in given if isinstance(specs, Mapping) for name in specs}
        if not chosen and not spelled_out:
            message = "sequence_features: the records have no feature lists; use features"
            raise InvalidArgument(message, option="sequence_features")
        for seen in chosen:
            if obstacle := _obstacle(seen):
                message = f"{obstacle}, so no spec fits it; name the features that you want"
                raise InvalidArgument(f"feature {quoted(seen.name)} {message}", feature=seen.name)
        # Clips take a record that lacks a feature list for an episode with no frames.
        return self._named(chosen, spelled_out, bool(getattr(options, "clips", None)))

    def all_specs(self) -> Specs:
        """As for `auto`, but passing over features that no spec fits; the statistics show them."""
        self._refuse_disputes(self._typed())
        return self._named([seen for seen in self._typed() if not _obstacle(seen)], set())

    def absent_features(self, columns: Sequence[Column]) -> list[Notice]:
        """A warning for each column whose key the sample lacks, up to a screenful."""
        stored = self.stored_types() if self.records else {}
        absent = [column for column in columns if (column.is_list, column.key) not in stored]
        names = {key.decode(errors="backslashreplace"): is_list for is_list, key in stored}
        warnings = []
        for column in absent[: _MOST_WARNINGS if self.records else 0]:
            key = column.key.decode(errors="backslashreplace")
            message = (
                f"feature{' list' * column.is_list} {quoted(key)} is in none of the "
                f"{self.records:,} records sampled"
            )
            if (near := nearest(key, names)) is not None:
                message += f"; the nearest key is {quoted(near)}"
                if (column.is_list, near.encode()) not in stored:
                    message += f", which belongs in {'sequence_' * names[near]}features"
            warnings.append(Notice(code="absent_feature", message=message))
        return warnings

    def _refuse_disputes(self, chosen: list[Seen]) -> None:
        for seen in chosen:
            if dispute := self._disputes.get((seen.is_list, seen.key)):
                raise disputed(seen.name, dispute)

    def _typed(self) -> list[Seen]:
        if self.others > self.records:
            raise InvalidArgument(
                "the records are not Examples or SequenceExamples, so they have no features; "
                "stream them without features to get their bytes"
            )
        if found := [seen for seen in [*self.seen(False), *self.seen(True)] if seen.dtypes]:
            return found
        why = f"none of the {self.records:,} records has one" if self.records else "no records"
        raise InvalidArgument(f"no features can be inferred: {why}")

    def _named(
        self, chosen: list[Seen], taken: set[str], lists_may_be_absent: bool = False
    ) -> Specs:
        """A feature list gives way to a feature of the same name."""
        specs: Specs = {option: {} for option in SECTIONS}
        taken = taken | {seen.name for seen in chosen if not seen.is_list}
        reserved = taken | {seen.name for seen in chosen}
        for seen in chosen:
            is_required = not (seen.is_list and lists_may_be_absent)
            output, spec = seen.name, _spec(seen, self.records if is_required else 0)
            if seen.is_list and output in taken:
                while output in reserved:
                    output += "_steps"
                reserved.add(output)
                spec["key"] = seen.name
            specs["sequence_features" if seen.is_list else "features"][output] = spec
        return specs

    def _absent(self, name: str, option: str, found: list[Seen]) -> InvalidArgument:
        names = dict.fromkeys(seen.name for seen in found)
        if matching(name, names):
            [other] = SECTIONS.keys() - {option}
            problem = f"belongs in {other}"
        else:
            problem = (
                f"has no value in the {self.records:,} records sampled; "
                f"the nearest name is {quoted(nearest(name, names))}"
            )
        return InvalidArgument(f"{option}: {quoted(name)} {problem}", option=option, feature=name)


def _obstacle(seen: Seen) -> str | None:
    if len(seen.dtypes) > 1:
        return f"is {' in some records and '.join(seen.dtypes)} in others"
    return None if seen.name.encode() == seen.key else "has a name that is not UTF-8"


def _spec(seen: Seen, records: int) -> dict[str, Any]:
    [dtype], (low, high) = seen.dtypes, seen.lengths
    if seen.present < records or low != high or not low:
        return {"dtype": dtype, "kind": "ragged"}
    return {"dtype": dtype, "kind": "dense", "shape": [] if low == 1 else [low]}


def columns_for(options: FeatureOptions, survey: Survey | Declared, limits: Limits) -> list[Column]:
    """The options' columns, with whatever they leave open taken from the survey.

    Declared specs also apply where the options give none.
    """
    sections = [options.features, options.sequence_features]
    if options.needs_inference or (isinstance(survey, Declared) and not any(sections)):
        inferred = FeatureOptions.read(survey.specs(options), limits)
        found = [inferred.features, inferred.sequence_features]
        sections = [
            new if isinstance(given, Inferred) or not given else given
            for given, new in zip(sections, found, strict=True)
        ]
    return columns_of(sections[0], sections[1], limits)
