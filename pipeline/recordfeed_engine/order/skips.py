"""Records that `on_error: "skip"` has left out, and the limit on their number."""

import logging
from collections import Counter
from typing import NamedTuple

from recordfeed_engine.core.errors import DataLoss, Error

log = logging.getLogger("recordfeed")


class Skipped(NamedTuple):
    error: Error
    source: int
    epoch: int

    def log(self) -> None:
        log.warning("skipped %s", self.error.message, extra={"fields": self.error.as_json()})


class SkipLimit:
    """Applies `max_errors` to each epoch of each source.

    A stream has one for all that it skips. A step that is being cut or parsed has one too, so that
    the work stops as soon as the stream is sure to fail.
    """

    def __init__(self, max_errors: int) -> None:
        self._max_errors = max_errors
        self._counts = Counter[tuple[int, int]]()

    def count(self, skipped: Skipped) -> None:
        """Raises if this is one too many."""
        _, source, epoch = skipped
        self._counts[source, epoch] += 1
        self._counts.pop((source, epoch - 2), None)
        if self._counts[source, epoch] > self._max_errors:
            raise DataLoss(
                f"more than max_errors ({self._max_errors}) records were skipped in epoch {epoch}; "
                "the server's log lists them",
                option="max_errors",
            )
