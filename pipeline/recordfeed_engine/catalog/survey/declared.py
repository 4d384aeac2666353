"""Specs that a dataset declares, which stand in for those inferred from a survey."""

from collections.abc import Mapping
from typing import Any, Self

from recordfeed_engine.catalog.survey.names import matching, nearest
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.options.features import FeatureOptions, Inferred

Specs = dict[str, dict[str, Any]]
"""`features` and `sequence_features`, as JSON."""


class Declared:
    def __init__(self, features: Mapping[str, Any]) -> None:
        self._features = features
        self._disputes: dict[str, str] = {}  # by name, how the sources differ

    @classmethod
    def merged(cls, sources: Mapping[str, Mapping[str, Any]]) -> Self:
        """From each source's `features`. One that they declare unalike is refused if chosen."""
        holders = {name: source for source in sorted(sources)[::-1] for name in sources[source]}
        merged = cls({name: sources[source][name] for name, source in sorted(holders.items())})
        for name, holder in holders.items():
            for other in sorted(sources):
                if (spec := sources[other].get(name)) != sources[holder][name]:
                    merged._disputes[name] = (
                        f"is {quoted(sources[holder][name])} in the source {quoted(holder)}, "
                        f"but {quoted(spec) if spec else 'absent'} in {quoted(other)}"
                    )
        return merged

    def specs(self, options: FeatureOptions) -> Specs:
        """For the part of the options that is left to inference."""
        if isinstance(options.sequence_features, Inferred):
            message = "sequence_features: a TFDS dataset has no feature lists; use features"
            raise InvalidArgument(message, option="sequence_features")
        if not isinstance(options.features, Inferred) or options.features.names is None:
            return self.all_specs()
        chosen = []
        for wanted in options.features.names:
            if not (names := matching(wanted, self._features)):
                raise self._absent(wanted)
            chosen += names
        return self._of(chosen)

    def all_specs(self) -> Specs:
        return self._of(list(self._features))

    def _of(self, names: list[str]) -> Specs:
        if not names:
            raise InvalidArgument("tfds: the dataset declares no features", option="tfds")
        for name in names:
            if dispute := self._disputes.get(name):
                raise disputed(name, dispute)
        return {"features": {name: self._features[name] for name in names}, "sequence_features": {}}

    def _absent(self, wanted: str) -> InvalidArgument:
        group = f"{wanted}/*"
        near = group if matching(group, self._features) else nearest(wanted, self._features)
        problem = f"is not among the dataset's features; the nearest name is {quoted(near)}"
        message = f"features: {quoted(wanted)} {problem}"
        return InvalidArgument(message, option="features", feature=wanted)


def disputed(name: str, dispute: str) -> InvalidArgument:
    message = f"sources: feature {quoted(name)} {dispute}; name the features that you want"
    return InvalidArgument(message, option="sources", feature=name)
