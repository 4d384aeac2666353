"""`split`: slices of the records in stored order, written and rounded as in TFDS."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from recordfeed_engine.core.errors import InvalidArgument, quoted

MOST_CHARACTERS = 10_000
ALL = "all"

_PART = re.compile(r"(?P<name>[\w-]+)?\s*\[(?P<slice>[^\[\]]*)\]|(?P<alone>[\w-]+)")
# A query string turns a + into a space.
_SEPARATOR = re.compile(r"\s*\+\s*|\s+")
_BOUNDARY = re.compile(
    r"(?P<percent>-?([0-9]{1,19}(\.[0-9]{0,19})?|\.[0-9]{1,19}))\s*%"
    r"|(?P<whole>-?[0-9]{1,19})\s*(?P<shard>shard)?"
)
_FORMS = "it is written as [:90%], [1000:2000] or [:10%]+[-10%:], with tfds after a split's name"

Unit = Literal["", "%", "shard"]


def refusal(problem: str) -> InvalidArgument:
    return InvalidArgument(f"split: {problem}", option="split")


@dataclass(frozen=True)
class Part:
    """One slice. A boundary of None is that end of the records."""

    name: str | None
    start: float | None = None
    stop: float | None = None
    unit: Unit = ""

    def __str__(self) -> str:
        start, stop = (
            "" if boundary is None else str(boundary).removesuffix(".0") + self.unit
            for boundary in (self.start, self.stop)
        )
        return self.name if self.name and not start + stop else f"{self.name or ''}[{start}:{stop}]"

    def among(self, shard_counts: Sequence[int]) -> range:
        """Return the numbers of its records, counting through shards of these sizes."""
        count = len(shard_counts) if self.unit == "shard" else sum(shard_counts)
        start = 0 if self.start is None else self._place(self.start, count)
        stop = count if self.stop is None else self._place(self.stop, count)
        if self.unit == "shard":
            return range(sum(shard_counts[:start]), sum(shard_counts[:stop]))
        return range(start, stop)

    def _place(self, boundary: float, count: int) -> int:
        place = round(boundary * count / 100) if self.unit == "%" else int(boundary)
        if abs(place) > count:
            things = "shards" if self.unit == "shard" else "records"
            raise refusal(f"{quoted(str(self))} reaches past the {count:,} {things} that there are")
        return place + count if place < 0 else place


class Split:
    def __init__(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise refusal(f"{len(text):,} characters are past the limit of {MOST_CHARACTERS:,}")
        self.parts = _parts(text.strip())
        self.canonical = "+".join(map(str, self.parts))
        self.is_named = any(part.name for part in self.parts)

    def __repr__(self) -> str:
        return f"Split({self.canonical!r})"

    def ranges(self, count: int) -> list[range]:
        """The records that unnamed parts choose among `count`, in the order written."""
        for part in self.parts:
            if part.name:
                raise refusal(f"the name {quoted(part.name)} needs tfds; without it, {_FORMS}")
            if part.unit == "shard":
                raise refusal(f"{quoted(str(part))} counts shards, which needs tfds")
        chosen = [(part, part.among([count])) for part in self.parts]
        return [records for _, records in self.checked(chosen, count)]

    def checked(self, chosen: Sequence[tuple[Part, range]], count: int) -> list[tuple[Part, range]]:
        """Return the parts that are not empty. Refuse an overlap, and a choice of nothing."""
        filled = [(part, records) for part, records in chosen if records]
        if not filled:
            raise refusal(f"{quoted(self.canonical)} chooses none of the {count:,} records")
        in_order = sorted(filled, key=lambda each: (each[0].name or "", each[1].start))
        for (first, earlier), (second, later) in pairwise(in_order):
            if first.name == second.name and later.start < earlier.stop:
                raise refusal(f"{quoted(str(first))} and {quoted(str(second))} overlap")
        return filled


class LenientSplit(Split):
    """Passes over the TFDS shards that are missing, for looking at a partial download."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.canonical += " (as far as it is present)"


def _parts(text: str) -> list[Part]:
    if ":" in text and not set("[]+") & set(text):
        return [_sliced(None, text)]
    parts, at = [], 0
    while found := _PART.match(text, at):
        if found["alone"]:
            parts.append(Part(found["alone"]))
        else:
            parts.append(_sliced(found["name"], found["slice"]))
        if found.end() == len(text):
            return parts
        if not (separator := _SEPARATOR.match(text, found.end())):
            break
        at = separator.end()
    raise refusal(f"{quoted(text[at:] or text)} is not understood; {_FORMS}")


def _sliced(name: str | None, text: str) -> Part:
    written = quoted(f"{name or ''}[{text}]")
    boundaries = [_boundary(each, written) for each in text.split(":")]
    if name == ALL and any(boundary is not None for boundary, _ in boundaries):
        raise refusal(f"{written}: {ALL} takes no slice; slice each split, as in a[:5]+b[:5]")
    match boundaries:
        case [(shard, "shard")] if shard is not None:
            return Part(name, shard or None, shard + 1 or None, "shard")
        case [(start, start_unit), (stop, stop_unit)]:
            if start and stop and start_unit != stop_unit:
                raise refusal(f"{written} mixes units; give both of its ends the same one")
            return Part(name, start or None, stop, start_unit if start else stop_unit)
    raise refusal(f"{written} is not a start and a stop around one colon; {_FORMS}")


def _boundary(text: str, written: str) -> tuple[float | None, Unit]:
    if not (text := text.strip()):
        return None, ""
    if not (found := _BOUNDARY.fullmatch(text.replace("_", ""))):
        raise refusal(f"{quoted(text)} in {written} is not a whole number or a percentage")
    if not found["percent"]:
        return int(found["whole"]), "shard" if found["shard"] else ""
    if abs(percent := float(found["percent"])) > 100:
        raise refusal(f"{quoted(text)} in {written} is past 100%")
    return percent, "%"
