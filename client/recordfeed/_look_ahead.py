"""Lets the framework adapters know that a pass is over as they hand out its last batch."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last: a loop that counts steps asks for no more."""
    held: list[T] = []
    try:
        for item in items:
            if held:
                yield held.pop(), False
            held.append(item)
    except Exception:
        if held:
            yield held.pop(), False
        raise
    if held:
        yield held.pop(), True
