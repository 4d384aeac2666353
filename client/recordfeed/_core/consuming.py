"""Takes batches from a named stream, and acknowledges each when the next is asked for."""

import json
import uuid
from collections.abc import Hashable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from recordfeed._arrays import Array
from recordfeed._batch import Batch
from recordfeed._core.attempts import FAILURES, Attempts, warnings_of
from recordfeed._core.safetensors import Decoder
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Head, Pause, Plan, ReadRest
from recordfeed._core.transports import check_transport, open_websocket, text_frame
from recordfeed._errors import Error, Warning

_BALANCER_CHECKS = 4


class _Consumer:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.finished: int | None = None  # the last index that its loop was done with


class Membership:
    """All of a queue but its connections. A named stream lives on one server, the first."""

    def __init__(self, servers: Servers, name: str, transport: str, prefetch: int) -> None:
        check_transport(transport)
        self.name = name
        self._servers = servers
        self._path = f"/v1/streams/{quote(name, safe='')}"
        self._transport = transport
        self._window = prefetch
        self._consumers: dict[Hashable, _Consumer] = {}
        self._warned: set[str] = set()

    def _attempts(self) -> Attempts:
        return Attempts(self._servers, fail_over=False)

    def _create(self, options: Mapping[str, Any]) -> Plan[None]:
        if not options:
            return
        attempts = self._attempts()
        status = yield from attempts.call("POST", "/v1/streams", {"name": self.name, **options})
        if "id" in status:  # a released server gives none
            yield from self._check_one_server(attempts, status["id"])
        if status.get("state") == "finished":
            message = f"the queue {self.name!r} is finished already; to run it again, delete it"
            yield Warning(message, "finished_queue")

    def _check_one_server(self, attempts: Attempts, stream_id: str) -> Plan[None]:
        """Behind a balancer, each replica would make a stream of this name and deliver it whole.

        New connections then reach other replicas, which have another stream or none.
        """
        for _ in range(_BALANCER_CHECKS):
            yield Pause(0)
            try:
                found = (yield from attempts.call("GET", self._path)).get("id")
            except Error as error:
                if error.code != "not_found":
                    raise
                found = None
            if found != stream_id:
                raise Error(
                    f"{attempts.server.url} leads to several servers, or the stream "
                    f"{self.name!r} was just deleted; a queue needs one server's own address",
                    "conflict",
                )

    def _call(self, method: str) -> Plan[dict[str, Any]]:
        return self._attempts().call(method, self._path)

    def _consume(self, worker: Hashable) -> Plan[None]:
        """Loops that may run at once must be different workers, or they would get one batch."""
        attempts, consumer = self._attempts(), self._consumers.setdefault(worker, _Consumer())
        while True:
            try:
                if self._transport == "http":
                    return (yield from self._over_http(attempts, consumer))
                return (yield from self._over_websocket(attempts))
            except FAILURES as failure:
                if isinstance(failure, Error) and failure.details.get("leased"):
                    yield from attempts.succeeded()  # the server is well; others have yet to finish
                if not (yield from attempts.recover(failure)):
                    raise

    def _over_http(self, attempts: Attempts, consumer: _Consumer) -> Plan[None]:
        path, decoder = f"{self._path}/next?format=safetensors&consumer={consumer.id}", Decoder()
        while True:
            ack = "" if consumer.finished is None else f"&ack={consumer.finished}"
            head = yield from attempts.request("POST", path + ack)
            if head.status == 204:
                consumer.finished = None  # a later stream of this name has batches of its own
                return
            message = yield from _decoded(attempts, decoder, (yield from _body(head)))
            if isinstance(message, Batch):
                index = message.index
                yield message
                consumer.finished = index

    def _over_websocket(self, attempts: Attempts) -> Plan[None]:
        joining = {"stream": self.name, "window": self._window, "format": "safetensors"}
        receive, decoder = (yield from open_websocket(attempts, joining)), Decoder()
        while True:
            message = yield from _decoded(attempts, decoder, (yield from receive()))
            if isinstance(message, Batch):
                index = message.index
                yield message
                yield text_frame({"ack": index})
            elif message["type"] == "end":
                return


def _body(head: Head) -> Plan[Array]:
    if not (length := head.headers.get("content-length", "")).isdecimal():  # a proxy chunked it
        return np.frombuffer(bytearray((yield ReadRest())), np.uint8)
    body: Array = yield int(length)
    yield ReadRest()  # nothing, but the connection is then free for the next request
    return body


def _decoded(attempts: Attempts, decoder: Decoder, data: Array) -> Plan[Batch | Mapping[str, str]]:
    message = decoder.decode(data)
    yield from attempts.succeeded()
    yield from warnings_of(json.loads(decoder.warnings or "[]"))
    return message
