"""Carries out a plan's steps with blocking calls, over one connection at a time.

A plan is a generator from `_core` that yields the I/O that it needs, and does none itself.
"""

import http.client
import io
import os
import socket
import ssl
import threading
import weakref
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, cast
from urllib.parse import urlsplit

from recordfeed._arrays import Array
from recordfeed._batch import Batch
from recordfeed._core.buffers import Buffers
from recordfeed._core.position import interrupted
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Event, Head, Pause, Plan, Progress, ReadRest, Request, T, Write
from recordfeed._errors import Warning
from recordfeed._notices import ProgressLine, warn_once
from recordfeed._sockets import CONNECT_SECONDS, SOCKET_OPTIONS, as_utf8

_LINKS: "weakref.WeakSet[Link]" = weakref.WeakSet()
_READ_AHEAD_BYTES = 1 << 16
_EVENTS = (Batch, Warning)


class _Response(http.client.HTTPResponse):
    """One system call brings several small batches. A large one goes straight to its array."""

    def __init__(self, connected: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(connected, *args, **kwargs)
        self.fp = io.BufferedReader(self.fp.detach(), _READ_AHEAD_BYTES)

    def readinto(self, buffer: Any) -> int:
        """Most reads lie within one chunk, and need none of the general case's steps."""
        left = self.chunked and (self.chunk_left or 0)
        if 0 < len(buffer) <= left and self.fp:
            count = self.fp.readinto(buffer)
            self.chunk_left = left - count
            return count
        return super().readinto(buffer)


class Link:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._url = ""
        self._connection: http.client.HTTPConnection | None = None
        self._response: http.client.HTTPResponse | None = None
        self._socket: socket.socket | None = None
        self._source: io.BufferedIOBase = io.BytesIO()
        self._buffers = Buffers()
        self._progress = ProgressLine()
        self._stopped = threading.Event()
        self.inherited = False
        """In a forked child, where the connection is still the parent's and must be left alone."""
        _LINKS.add(self)

    def run(self, plan: Plan[T]) -> Generator[Event, None, T]:
        """Yields the plan's batches and warnings, and returns its result."""
        try:
            step = next(plan)
            while True:
                if isinstance(step, _EVENTS):
                    yield step
                    step = next(plan)
                    continue
                try:
                    answer = self._read(step) if isinstance(step, int) else self._perform(step)
                except OSError as failure:
                    step = plan.throw(failure)
                except http.client.HTTPException as failure:
                    step = plan.throw(ConnectionError(str(failure) or repr(failure)))
                else:
                    step = plan.send(answer)
        except StopIteration as finished:
            return cast(T, finished.value)
        finally:
            plan.close()
            self.close()
            self._progress.show(None)

    def stop(self) -> None:
        """From any thread: wake whoever is blocked on this link, for good."""
        if self.inherited:
            return
        self._stopped.set()
        with suppress(OSError):
            if connected := self._socket:
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def close(self) -> None:
        if self.inherited:
            return
        with suppress(OSError):
            if connected := self._socket:  # closing would not end it while a child has a copy
                socket.socket.shutdown(connected, socket.SHUT_RDWR)
        for resource in (self._response, self._connection):
            if resource:
                resource.close()
        self._response = self._connection = self._socket = None
        self._source = io.BytesIO()

    def _read(self, size: int) -> Array:
        message = self._buffers.take(size)
        if self._source.readinto(message.data) < size:
            raise ConnectionError("the stream was cut")
        return message

    def _perform(self, step: Request | ReadRest | Write | Pause | Progress) -> Any:
        match step:
            case Request():
                return self._request(step)
            case ReadRest():
                return self._source.read()
            case Write(data):
                with suppress(OSError):
                    if self._socket:
                        self._socket.sendall(data)
            case Pause(seconds):
                self.close()
                if self._stopped.wait(seconds):
                    raise interrupted()
            case Progress(activity, fraction):
                self._progress.show(activity, fraction)

    def _request(self, request: Request) -> Head:
        connection = self._connection
        if connection is None or connection.sock is None or request.url != self._url:
            connection = self._connect(request.url)
        path = urlsplit(request.url).path + request.path
        # A server that refuses a large body stops reading it, and its answer says why.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(request.method, path, request.content, as_utf8(request.headers))
        response = self._response = connection.getresponse()
        self._source = response.fp if response.status == 101 else response
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Head(response.status, response.reason, headers)

    def _connect(self, address: str) -> http.client.HTTPConnection:
        self.close()
        url = urlsplit(address)
        connection = http.client.HTTPConnection(str(url.hostname), url.port or 80, CONNECT_SECONDS)
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=self._servers.ca_file)
            connection = http.client.HTTPSConnection(
                str(url.hostname), url.port or 443, timeout=CONNECT_SECONDS, context=context
            )
        connection.response_class = _Response
        self._connection, self._url = connection, address
        connection.connect()
        connected = self._socket = connection.sock
        connected.settimeout(self._servers.timeout)
        for option in SOCKET_OPTIONS:
            connected.setsockopt(*option)
        if self._stopped.is_set():
            raise interrupted()
        return connection


def complete(servers: Servers, plan: Plan[T], warned: set[str] | None = None) -> T:
    """The result of a plan that has no batches for the user."""
    warned = set() if warned is None else warned
    with closing(Link(servers).run(plan)) as events:
        while True:
            try:
                event = next(events)
            except StopIteration as finished:
                return cast(T, finished.value)
            if isinstance(event, Warning):
                warn_once(event, warned)


def _disown_links() -> None:
    for link in _LINKS:
        link.inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_links)
