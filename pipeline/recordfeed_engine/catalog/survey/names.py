"""Chooses features by the names in a list, which may hold `*`."""

import difflib
import re
from collections.abc import Collection, Iterable


def matching(wanted: str, names: Collection[str]) -> list[str]:
    """The name itself if it is there; otherwise those that it fits, `*` standing for any text."""
    if wanted in names:
        return [wanted]
    if "*" not in wanted:
        return []
    first, *middle, last = re.split(r"\*+", wanted)
    return [name for name in names if _fits(name, first, middle, last)]


def _fits(name: str, first: str, middle: list[str], last: str) -> bool:
    """Piece by piece, since a regular expression could take exponential time."""
    at, end = len(first), len(name) - len(last)
    if at > end or not (name.startswith(first) and name.endswith(last)):
        return False
    for piece in middle:
        if (found := name.find(piece, at, end)) < 0:
            return False
        at = found + len(piece)
    return True


def nearest(wanted: str, names: Iterable[str]) -> str | None:
    """Letter case counts only where it tells two names apart."""
    names = list(names)
    if wanted in names:
        return wanted
    by_folded = {name[:100].casefold(): name for name in reversed(names)}
    found = difflib.get_close_matches(wanted[:100].casefold(), by_folded, 1, cutoff=0)
    return by_folded[found[0]] if found else None
