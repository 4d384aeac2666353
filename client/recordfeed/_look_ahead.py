"""Lets the framework adapters know that a pass is over as they hand out its last batch."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yield each item, and whether it is the last.

    A loop that counts its steps never asks for the item after the last, so that is too late to
    learn of the end. An error is raised only after the items that came before it.
    """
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
