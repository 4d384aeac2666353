"""A stream as a blocking loop sees it."""

from collections.abc import Iterator
from typing import Any, Self

from recordfeed._batch import Batch
from recordfeed._core.position import Position, interrupted
from recordfeed._errors import Warning
from recordfeed._link import complete
from recordfeed._notices import warn_once
from recordfeed._pace import PaceReporter
from recordfeed._prefetch import Prefetcher


class Stream(Position):
    """Made by `Client.stream`. Nothing is requested until it is iterated.

    Iterating again goes on from the last batch yielded or, once a pass has finished, with the
    next `num_epochs` epochs.
    """

    _prefetcher: Prefetcher | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        self.close()
        prefetcher, pace = self._start()
        try:
            while self._prefetcher is prefetcher:
                if prefetcher.link.inherited:  # its thread stayed behind in the parent
                    prefetcher, pace = self._start()
                item = prefetcher.get()
                if isinstance(item, Batch):
                    self._pass_by(item)
                    pace.took(item.size)
                    yield item
                elif isinstance(item, Warning):
                    self._warn(item)
                else:
                    self._finish(item)
                    return
            raise interrupted()
        finally:
            prefetcher.close()

    def __len__(self) -> int:
        """The batches in one whole pass. The server reads the files once to count them."""
        return complete(self._servers, self._count(), self._warned)

    def close(self) -> None:
        """Drop the connection. The position stays, so the stream can be iterated again."""
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None

    def _interrupt(self) -> None:
        self.close()

    def _warn(self, warning: Warning) -> None:
        warn_once(warning, self._warned)

    def _pass_options(self) -> dict[str, Any]:
        return complete(self._servers, self._settled_options(), self._warned)

    def _start(self) -> tuple[Prefetcher, PaceReporter]:
        attempts = self._attempts()
        plan = self._rest_of_pass(self._pass_options(), attempts)
        self._prefetcher = Prefetcher(self._servers, plan, self._prefetch)
        return self._prefetcher, PaceReporter(self._servers, attempts)
