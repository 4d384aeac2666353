"""Turns what a sample of records holds into feature specs."""

import difflib
from collections.abc import Mapping
from typing import Any

from pipeline.options.features import FeatureOptions, Inferred, columns_of
from pipeline.parsing.columns import Column
from pipeline.runtime.errors import InvalidArgument, quoted
from pipeline.runtime.limits import Limits
from pipeline.survey.census import Census, Seen
from pipeline.survey.specless import SECTIONS

Specs = dict[str, dict[str, Any]]
"""`features` and `sequence_features`, as JSON."""


class Survey(Census):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.sample: dict[str, Any] = {}  # how much was read, for whoever chose the records to say

    def statistics(self) -> dict[str, Any]:
        return {"records": self.records, "other_records": self.others, **self.sample} | {
            option: {seen.name: seen.statistics() for seen in self.seen(is_list)}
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
            by_name = {seen.name: seen for seen in reversed(within)}
            for name in request.names:
                if name not in by_name:
                    raise self._absent(name, option, found)
                chosen.append(by_name[name])
        spelled_out = {name for specs in given if isinstance(specs, Mapping) for name in specs}
        if not chosen and not spelled_out:
            message = "sequence_features: the records have no feature lists; use features"
            raise InvalidArgument(message, option="sequence_features")
        for seen in chosen:
            if obstacle := _obstacle(seen):
                message = f"{obstacle}, so no spec fits it; name the features that you want"
                raise InvalidArgument(f"feature {quoted(seen.name)} {message}", feature=seen.name)
        return self._named(chosen, spelled_out)

    def all_specs(self) -> Specs:
        """As for `auto`, but passing over features that no spec fits; the statistics show them."""
        return self._named([seen for seen in self._typed() if not _obstacle(seen)], set())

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

    def _named(self, chosen: list[Seen], taken: set[str]) -> Specs:
        """A feature list gives way to a feature of the same name."""
        specs: Specs = {option: {} for option in SECTIONS}
        taken = taken | {seen.name for seen in chosen if not seen.is_list}
        reserved = taken | {seen.name for seen in chosen}
        for seen in chosen:
            output, spec = seen.name, _spec(seen, self.records)
            if seen.is_list and output in taken:
                while output in reserved:
                    output += "_steps"
                reserved.add(output)
                spec["key"] = seen.name
            specs["sequence_features" if seen.is_list else "features"][output] = spec
        return specs

    def _absent(self, name: str, option: str, found: list[Seen]) -> InvalidArgument:
        nearest = difflib.get_close_matches(name[:100], [seen.name for seen in found], 1, 0)[0]
        if name == nearest:
            [other] = SECTIONS.keys() - {option}
            problem = f"belongs in {other}"
        else:
            problem = (
                f"has no value in the {self.records:,} records sampled; "
                f"the nearest name is {quoted(nearest)}"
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
