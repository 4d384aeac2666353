"""Reads the JSON that users send, within the limits, and tells beforehand what that will take."""

import json
import sys
from collections import Counter
from itertools import chain
from mmap import mmap
from typing import Any, NamedTuple

from recordfeed_engine.core.errors import InvalidArgument, TooLarge, quoted
from recordfeed_engine.core.limits import MIB, Limits

# The cycle collector walks all of them at a time, with the GIL held.
MOST_CONTAINERS = 1 << 21
# The parser keeps the GIL unless it calls Python, so in a long text it does that for each number.
_YIELDING: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}


class Cost(NamedTuple):
    """In bytes. Both are upper bounds, from counting marks, even those inside strings."""

    value: int  # the objects that stay
    peak: int  # with the text, and the lists and arrays that reading those objects makes


def cost_of(text: bytes | mmap, size: int) -> Cost:
    """Of its first `size` bytes."""
    lists = objects = commas = quotes = 0
    is_ascii = True
    for start in range(0, size, MIB):  # in between, others get the GIL
        part = text[start : min(start + MIB, size)]
        lists, objects = lists + part.count(b"["), objects + part.count(b"{")
        commas, quotes = commas + part.count(b","), quotes + part.count(b'"')
        is_ascii &= part.isascii() and b"\\" not in part
    if lists + objects > MOST_CONTAINERS:
        raise TooLarge(
            f"the request opens {lists + objects:,} lists and objects, which is past the limit of "
            f"{MOST_CONTAINERS:,}; give a large tensor's values flat, with its tensor_shape"
        )
    values, strings, characters = commas + lists + 1, quotes // 2, size * (1 if is_ascii else 4)
    value = characters + 40 * values + 64 * strings + 88 * lists + 232 * objects
    return Cost(value, value + 2 * size + 2 * characters + 32 * values + 96 * strings)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidArgument(f"{quoted(name)} is given twice")
    return members


def parse_json(text: bytes | str, limits: Limits, name: str | None = None) -> Any:
    """A request's JSON or, given a name, the value of that one option."""
    numbers = _YIELDING if len(text) > MIB else {}
    try:
        value = json.loads(text, object_pairs_hook=without_repeats, **numbers)
    except RecursionError:
        limits.check("max_json_depth", sys.getrecursionlimit(), "levels of nesting, about")
    except ValueError as error:
        raise InvalidArgument(f"{name or 'the request'} is not JSON: {error}") from None
    is_object = name is None and isinstance(value, dict)
    for option, content in (value if is_object else {name or "the request": value}).items():
        _check_value(option, content, int(is_object), limits)
    return value


def _check_value(option: str, value: Any, depth: int, limits: Limits) -> None:
    level = [option, value]
    while level:
        # Half a surrogate pair is no text, except that it spells a file name's stray byte.
        errors = "surrogateescape" if option == "file_pattern" else "strict"
        try:
            "".join([each for each in level if type(each) is str]).encode(errors=errors)
        except UnicodeError:
            raise InvalidArgument(
                f"{quoted(option)} holds text that is not valid Unicode"
            ) from None
        if level := [each for each in level if type(each) is list or type(each) is dict]:
            limits.check("max_json_depth", depth := depth + 1, "levels of nesting, at least")
        values = [each.values() for each in level if type(each) is dict]
        level = list(chain.from_iterable(level + values))
