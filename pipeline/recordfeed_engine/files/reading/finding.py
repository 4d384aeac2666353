"""Finds the record files that a pattern means."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from posixpath import splitext

from recordfeed_engine.core.errors import NotFound, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.heads import Verdict, judge_heads
from recordfeed_engine.files.reading.suspicions import Found, warnings_about
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.patterns import Matcher, Matches, slash_hint

_PATH = attrgetter("path")
_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Listing:
    files: Sequence[File]  # sorted by path
    warnings: Sequence[Notice] = ()


async def find_files(
    storage: Storage, pattern: str | Sequence[str], limits: Limits, disk: Pool
) -> Listing:
    """Every part of the pattern must match something."""
    parts = await disk.run(match_parts, storage, pattern, limits)
    doubts = (odd.file for matches in parts.values() for odd in matches.oddities if odd.doubtful)
    verdicts = await judge_heads(storage, doubts, disk)
    return await disk.run(_listing, storage, parts, verdicts, limits)


def match_parts(
    storage: Storage, pattern: str | Sequence[str], limits: Limits
) -> dict[str, Matches]:
    """Return what each part of the pattern matches, by name alone. This blocks."""
    matcher = Matcher(storage, limits)
    parts: dict[str, Matches] = {}
    seen: set[str] = set()
    patterns = matcher.split(pattern)
    for part, matches in zip(patterns, matcher.match_all(patterns), strict=True):
        if not matches.files and not matches.oddities:
            raise _nothing_matches(storage, part)
        parts[part] = matches
        if len(patterns) > 1:
            seen.update(map(_PATH, matches.files))
            limits.check("max_files", len(seen), "files matched")
    return parts


def _listing(
    storage: Storage, parts: dict[str, Matches], verdicts: Mapping[File, Verdict], limits: Limits
) -> Listing:
    found: list[Found] = []
    for part, matches in parts.items():
        files = matches.files + _odd_data(matches, verdicts)
        if not files:
            # Beside other parts these are kept. Reading them then says what they are.
            files = [
                odd.file
                for odd in matches.oddities
                if not odd.has_unasked_underscore and not odd.is_from_folder
            ]
            if len(parts) == 1 or not files:
                example = min((odd.file for odd in matches.oddities), key=_PATH)
                what = verdicts[example].instead or f"{quoted(example.path)} holds no records"
                raise _nothing_matches(storage, part, f": {what}")
        found.append(Found(part, files, matches.is_named_in_full))
    files = in_order(file for each in found for file in each.files)
    limits.check("max_files", len(files), "files matched")
    return Listing(files, warnings_about(storage, files, found))


def _odd_data(matches: Matches, verdicts: Mapping[File, Verdict]) -> list[File]:
    """Where `part-0.pb` holds records, a `part-1.pb` that does not is damaged, not a side file."""

    def family(file: File) -> str:
        return _NUMBER.sub("0", file.path)

    families = {
        family(odd.file) for odd in matches.oddities if odd.doubtful and verdicts[odd.file].is_data
    }
    data = [odd for odd in matches.oddities if not odd.doubtful or family(odd.file) in families]
    # Scio's `_stats.pb` is a TFRecord file. Such a one is data only if it ends as the shards do.
    shards = matches.files + [odd.file for odd in data if not odd.is_marked_twice]
    if not shards or not any(odd.is_marked_twice for odd in data):
        return [odd.file for odd in data]
    endings = {splitext(file.path)[1] for file in shards}
    return [odd.file for odd in data if splitext(odd.file.path)[1] in endings]


def in_order(files: Iterable[File]) -> list[File]:
    """Return the files sorted by path, each path once."""
    ordered = sorted(files, key=_PATH)
    return ordered[:1] + [file for last, file in pairwise(ordered) if file.path != last.path]


def _nothing_matches(storage: Storage, part: str, detail: str = "") -> NotFound:
    shown = "." if part == storage.root else part.removeprefix(storage.root.rstrip("/") + "/")
    message = f"no record files match {quoted(shown)}{detail or slash_hint(shown)}"
    return NotFound(message, option="file_pattern")
