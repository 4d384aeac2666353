"""Receives a stream's pass on a background thread, a few batches ahead of the loop."""

import queue
import threading
import traceback
from collections.abc import Mapping
from contextlib import closing
from typing import TypeAlias

from recordfeed._core.position import interrupted
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Event, Plan
from recordfeed._link import Link

_End: TypeAlias = Mapping[str, str]


class _Failure:
    def __init__(self, error: BaseException) -> None:
        self.errors = [error]


class Prefetcher:
    def __init__(self, servers: Servers, plan: Plan[_End], depth: int) -> None:
        self.link = Link(servers)
        self._is_closed = False
        self._items: queue.SimpleQueue[Event | _End | _Failure] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(depth):
            self._room.put(None)
        threading.Thread(target=self._run, args=(plan,), name="recordfeed", daemon=True).start()

    def get(self) -> Event | _End:
        """Return the next batch or warning or, after the last, the fields of the end message."""
        item = self._items.get()
        self._room.put(None)
        if isinstance(item, _Failure):
            raise item.errors.pop()  # a variable for it would make a cycle that holds batches
        return item

    def close(self) -> None:
        self._is_closed = True
        if not self.link.inherited:
            self.link.stop()
            self._room.put(None)

    def _run(self, plan: Plan[_End]) -> None:
        try:
            self._items.put(self._receive(plan))
        except BaseException as failure:
            # The traceback refers to the queue, and that cycle would keep the unread batches alive.
            traceback.clear_frames(failure.__traceback__)
            self._items.put(_Failure(interrupted() if self._is_closed else failure))

    def _receive(self, plan: Plan[_End]) -> _End:
        with closing(self.link.run(plan)) as events:
            try:
                while not self._is_closed:
                    self._items.put(next(events))
                    self._room.get()
            except StopIteration as finished:
                return dict(finished.value)
        raise interrupted()
