"""Finds the record files that a pattern means."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import attrgetter
from posixpath import splitext

from recordfeed_engine.core.errors import NotFound, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.heads import Verdict, judge_heads
from recordfeed_engine.files.reading.suspicions import warnings_about
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.patterns import Matcher, Matches, slash_hint

_PATH = attrgetter("path")
_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Listing:
    files: Sequence[File]  # sorted by path
    warnings: Sequence[Notice] = ()
    # What the first release found for the same pattern, if that differs. Its cursors go on there.
    released: Sequence[File] | None = None


async def find_files(
    storage: Storage, pattern: str | Sequence[str], limits: Limits, disk: Pool
) -> Listing:
    """Every part of the pattern must match something."""
    parts = await disk.run(_match, storage, pattern, limits)
    doubts = (odd.file for matches in parts.values() for odd in matches.oddities if odd.doubtful)
    verdicts = await judge_heads(storage, doubts, disk)
    return await disk.run(_listing, storage, parts, verdicts, limits)


def _match(storage: Storage, pattern: str | Sequence[str], limits: Limits) -> dict[str, Matches]:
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
    odd_now: list[File] = []
    odd_then: list[File] = []
    release_found_all = True
    for part, matches in parts.items():
        now, then = _odd_data(matches, verdicts), _released_odd_data(matches, verdicts)
        if not matches.files and not now:
            if len(parts) == 1 or not then:
                example = min((odd.file for odd in matches.oddities), key=_PATH)
                what = verdicts[example].instead or f"{quoted(example.path)} holds no records"
                raise _nothing_matches(storage, part, f": {what}")
            now = then  # reading them says what they are, and a stored cursor may skip them
        release_found_all &= bool(matches.files or then)
        odd_now += now
        odd_then += then
    ordinary = [matches.files for matches in parts.values()]
    files = _in_order(chain(*ordinary, odd_now))
    limits.check("max_files", len(files), "files matched")
    released = None
    if release_found_all and odd_then != odd_now:
        released = _in_order(chain(*ordinary, odd_then))
    return Listing(files, warnings_about(storage, files), None if released == files else released)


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


def _released_odd_data(matches: Matches, verdicts: Mapping[File, Verdict]) -> list[File]:
    return [
        odd.file
        for odd in matches.oddities
        if odd.released == "read" or (odd.released == "doubted" and verdicts[odd.file].was_data)
    ]


def _in_order(files: Iterable[File]) -> list[File]:
    """Each path once."""
    ordered = sorted(files, key=_PATH)
    return ordered[:1] + [file for last, file in pairwise(ordered) if file.path != last.path]


def _nothing_matches(storage: Storage, part: str, detail: str = "") -> NotFound:
    shown = "." if part == storage.root else part.removeprefix(storage.root.rstrip("/") + "/")
    message = f"no record files match {quoted(shown)}{detail or slash_hint(shown)}"
    return NotFound(message, option="file_pattern")
