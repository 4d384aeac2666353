"""Connections to a server or its replicas, and when to try again."""

import http.client
import json
import random
import socket
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from recordfeed._errors import Error
from recordfeed._json import encode

CUT = (OSError, http.client.HTTPException)
"""What a connection raises when it fails."""

_CONNECT_SECONDS = 3
_FIRST_CONTACT_SECONDS = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2
# A server whose machine has vanished is noticed in about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Servers:
    """Plain data, so that it can be sent to a loader's worker processes."""

    def __init__(
        self,
        urls: Sequence[str],
        token: str | None,
        retry_seconds: float,
        timeout: float,
        ca_file: str | None,
    ) -> None:
        # As a variable or a command's output has them, several may share one string.
        parts = [part.rstrip("/") for url in urls for part in url.replace(",", " ").split()]
        self.urls = [url if "://" in url else f"http://{url}" for url in parts]
        try:
            usable = [
                urlsplit(url).scheme in ("http", "https")
                and urlsplit(url).hostname
                and urlsplit(url).port != 0
                for url in self.urls
            ]
        except ValueError:
            usable = []
        if not usable or not all(usable):
            raise Error(f"give one or more http or https URLs, not {urls!r}", "invalid_argument")
        if token and not token.strip().isprintable():
            raise Error("the token holds a control character", "invalid_argument")
        self.headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self.retry_seconds = retry_seconds
        self.timeout = timeout
        self.ca_file = ca_file
        self.reached = False


class Link:
    """One connection at a time, moving on to the next server whenever it fails."""

    def __init__(self, servers: Servers, first: int = 0, fail_over: bool = True) -> None:
        self._servers = servers
        self._turn = first
        self._fail_over = fail_over
        self._connection: http.client.HTTPConnection | None = None
        self._response: http.client.HTTPResponse | None = None
        self.socket: socket.socket | None = None
        self.stopped = threading.Event()
        self.succeeded()

    @property
    def url(self) -> str:
        return self._servers.urls[self._turn % len(self._servers.urls)]

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPResponse:
        """Raises the server's error, or one of CUT."""
        connection = self._connection = self._connection or self._connect()
        sent = {"Content-Type": "application/json", **self._servers.headers, **(headers or {})}
        content = None if body is None else encode(body)
        # A server that refuses a large body stops reading it, and its answer says why.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, urlsplit(self.url).path + path, content, sent)
        response = self._response = connection.getresponse()
        self._servers.reached = True
        if response.status >= 300:
            raise self._error_of(response)
        return response

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """One JSON exchange, tried again while the server is unavailable."""
        try:
            while True:
                try:
                    return json.loads(self.request(method, path, body).read() or b"null")
                except (*CUT, Error) as failure:
                    self.recover(failure)
                except ValueError:
                    raise Error(f"{self.url} did not answer as recordfeed does") from None
        finally:
            self.close()

    def succeeded(self) -> None:
        self._failing_since: float | None = None
        self._failures = 0

    def recover(self, failure: Exception) -> None:
        """Pause before the next attempt, or raise if there should be none."""
        self.close()
        if isinstance(failure, Error) and failure.code != "unavailable":
            raise failure
        now, servers = time.monotonic(), self._servers
        self._failing_since = self._failing_since or now
        self._failures += 1
        rounds = self._failures // (len(servers.urls) if self._fail_over else 1)
        patience = (
            servers.retry_seconds
            if servers.reached
            else min(servers.retry_seconds, _FIRST_CONTACT_SECONDS)
        )
        hopeless = isinstance(failure, ssl.SSLCertVerificationError)
        if hopeless or (rounds and now - self._failing_since >= patience):
            if isinstance(failure, Error):
                raise failure
            how = "lost" if servers.reached else "cannot reach"
            where = ", ".join(servers.urls) if self._fail_over else self.url
            raise Error(f"{how} {where}: {failure}", "unavailable") from failure
        self._turn += self._fail_over
        pause = min(_FIRST_PAUSE * 2 ** min(rounds, 10), _LONGEST_PAUSE) * bool(rounds)
        # A generator of its own: a reconnection must not disturb the trainer's random state.
        self.stopped.wait(pause * random.SystemRandom().uniform(0.5, 1))

    def stop(self) -> None:
        """From any thread: wake whoever is blocked on this link, for good."""
        self.stopped.set()
        with suppress(OSError):
            if connected := self.socket:
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def close(self) -> None:
        for resource in (self._response, self._connection):
            if resource:
                resource.close()
        self._response = self._connection = self.socket = None

    def _connect(self) -> http.client.HTTPConnection:
        url = urlsplit(self.url)
        connection = http.client.HTTPConnection(str(url.hostname), url.port or 80, _CONNECT_SECONDS)
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=self._servers.ca_file)
            connection = http.client.HTTPSConnection(
                str(url.hostname), url.port or 443, timeout=_CONNECT_SECONDS, context=context
            )
        connection.connect()
        connected = self.socket = connection.sock
        connected.settimeout(self._servers.timeout)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if self.stopped.is_set():
            self.stop()
        return connection

    def _error_of(self, response: http.client.HTTPResponse) -> Error:
        try:
            return Error.from_json(json.loads(response.read())["error"])
        except (ValueError, KeyError, TypeError, AttributeError):  # a proxy's own page
            code = "unavailable" if response.status in (502, 503, 504) else "internal"
            return Error(f"{self.url} answered {response.status} {response.reason}", code)
