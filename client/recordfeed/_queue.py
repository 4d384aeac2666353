"""One consumer of a named stream."""

import uuid
from collections.abc import Generator, Iterator
from typing import Any, Self
from urllib.parse import quote

from recordfeed._batch import Batch
from recordfeed._errors import Error
from recordfeed._safetensors import Decoder
from recordfeed._servers import CUT, Link, Servers
from recordfeed._transports import Buffers, WebSocket, check_transport


class Queue:
    """Made by `Client.queue`. A batch is acknowledged when the loop asks for the next one.

    So a batch whose consumer dies, or leaves its loop, goes to another: at least once. A named
    stream lives on one server, so this talks only to the first URL.
    """

    def __init__(self, servers: Servers, name: str, transport: str, prefetch: int) -> None:
        check_transport(transport)
        self.name = name
        self._servers = servers
        self._path = f"/v1/streams/{quote(name, safe='')}"
        self._receive = self._over_http if transport == "http" else self._over_websocket
        self._window = prefetch
        self._consumer = uuid.uuid4().hex
        self._finished: int | None = None  # the last index that the loop was done with
        self._link = Link(servers, fail_over=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        try:
            while True:
                try:
                    return (yield from self._receive(self._link, Decoder()))
                except (*CUT, Error) as failure:
                    if isinstance(failure, Error) and failure.details.get("leased"):
                        self._link.succeeded()  # the server is well; others have yet to finish
                    self._link.recover(failure)
        finally:
            self.close()

    def status(self) -> dict[str, Any]:
        return dict(Link(self._servers, fail_over=False).call("GET", self._path))

    def delete(self) -> None:
        """End the stream for all its consumers."""
        Link(self._servers, fail_over=False).call("DELETE", self._path)

    def close(self) -> None:
        self._link.close()

    def _over_http(self, link: Link, decoder: Decoder) -> Generator[Batch, None, None]:
        path = f"{self._path}/next?format=safetensors&consumer={self._consumer}"
        buffers = Buffers()
        while True:
            ack = "" if self._finished is None else f"&ack={self._finished}"
            response = link.request("POST", path + ack)
            if response.status == 204:
                return
            link.succeeded()
            if isinstance(
                batch := decoder.decode(buffers.read(response, response.length or 0)), Batch
            ):
                index = batch.index
                yield batch
                self._finished = index

    def _over_websocket(self, link: Link, decoder: Decoder) -> Generator[Batch, None, None]:
        socket = WebSocket(
            link, {"stream": self.name, "window": self._window, "format": "safetensors"}
        )
        while True:
            message = decoder.decode(socket.receive())
            link.succeeded()
            if isinstance(message, Batch):
                index = message.index
                yield message
                socket.send({"ack": index})
            elif message["type"] == "end":
                return
