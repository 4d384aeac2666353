"""A named stream as a blocking loop sees it."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Self

from recordfeed._batch import Batch
from recordfeed._core.consuming import Membership
from recordfeed._core.servers import Servers
from recordfeed._link import Link, complete
from recordfeed._notices import warn_once


class Queue(Membership):
    """Made by `Client.queue`. A batch is acknowledged when the loop asks for the next one.

    So a batch whose consumer dies, or leaves its loop, goes to another: at least once. Each process
    and thread that iterates it is a consumer. It talks only to the first URL.
    """

    def __init__(self, servers: Servers, name: str, transport: str, prefetch: int) -> None:
        super().__init__(servers, name, transport, prefetch)
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Queue, (self._servers, self.name, self._transport, self._window)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        while True:
            self._links.add(link := Link(self._servers))
            plan = self._consume((os.getpid(), threading.get_ident()))
            with closing(link.run(plan)) as events:
                for event in events:
                    if not isinstance(event, Batch):
                        warn_once(event, self._warned)
                        continue
                    yield event
                    if link.inherited:  # that batch is the parent's to acknowledge
                        break
                else:
                    return

    def status(self) -> dict[str, Any]:
        return complete(self._servers, self._call("GET"), self._warned)

    def delete(self) -> None:
        """End the stream for all its consumers."""
        complete(self._servers, self._call("DELETE"))

    def close(self) -> None:
        for link in list(self._links):
            link.close()
