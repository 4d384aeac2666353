"""Lets the framework adapters know that a pass is over as they hand out its last batch."""

from collections.abc import Callable, Iterable, Iterator

from recordfeed._batch import Batch
from recordfeed._errors import Error


def looking_ahead(batches: Iterable[Batch], finish: Callable[[], None]) -> Iterator[Batch]:
    """Calls `finish` before yielding the last batch: a loop that counts steps asks for no more."""
    held: list[Batch] = []
    try:
        for batch in batches:
            yield from held
            held = [batch]
    except Error:
        yield from held
        raise
    finish()
    yield from held
