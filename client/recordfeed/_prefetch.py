"""Receives a stream on a background thread, reconnecting by cursor whenever it is cut."""

import queue
import threading
import traceback
from collections.abc import Mapping
from typing import Any

from recordfeed._batch import Batch
from recordfeed._errors import Error
from recordfeed._json import plain_option
from recordfeed._safetensors import Decoder
from recordfeed._servers import CUT, Link
from recordfeed._transports import TRANSPORTS


def continuing(options: Mapping[str, Any], cursor: str, delivered: int) -> dict[str, Any] | None:
    """The options that ask for what follows a batch; None if that was the last one wanted."""
    limit, stride = plain_option(options, "max_batches", 0), plain_option(options, "step_stride", 1)
    if limit and delivered >= limit:
        return None
    rest = {"cursor": cursor, "step_offset": stride - 1, "max_batches": limit and limit - delivered}
    return {**options, **rest}


class Prefetcher:
    def __init__(self, link: Link, transport: str, options: Mapping[str, Any], depth: int) -> None:
        self._link = link
        self._transport = TRANSPORTS[transport]
        self._options = options
        self._items: queue.SimpleQueue[Batch | Mapping[str, str] | BaseException] = (
            queue.SimpleQueue()
        )
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(depth):
            self._room.put(None)
        threading.Thread(target=self._run, name="recordfeed", daemon=True).start()

    def get(self) -> Batch | Mapping[str, str]:
        """A batch, or at last the fields of the end message."""
        item = self._items.get()
        self._room.put(None)
        if not isinstance(item, BaseException):
            return item
        try:
            raise item
        finally:
            del item  # it refers to this frame, and the cycle would keep the caller's batch

    def close(self) -> None:
        self._link.stop()
        self._room.put(None)

    def _run(self) -> None:
        try:
            self._items.put(self._receive_all())
        except BaseException as failure:
            # Its frames refer to the queue, and the cycle would keep the unread batches.
            traceback.clear_frames(failure.__traceback__)
            self._items.put(_closed() if self._link.stopped.is_set() else failure)
        finally:
            self._link.close()

    def _receive_all(self) -> Mapping[str, str]:
        link, decoder, received, cursor = self._link, Decoder(), 0, ""
        while not link.stopped.is_set():
            options = continuing(self._options, cursor, received) if received else self._options
            if options is None:
                return {"reason": "max_batches"}
            try:
                transport = self._transport(link, options)
                while not link.stopped.is_set():
                    message = decoder.decode(transport.receive())
                    if isinstance(message, Batch):
                        received, cursor = received + 1, message.cursor
                        link.succeeded()
                        self._items.put(message)
                        self._room.get()
                    elif message["type"] == "end":
                        return message
            except (*CUT, Error) as failure:
                link.recover(failure)
        raise _closed()


def _closed() -> Error:
    return Error("the stream was closed", "invalid_argument")
