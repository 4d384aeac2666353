"""Does a plan's steps with httpx, over one connection at a time. It starts no task."""

import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from recordfeed._arrays import Array
from recordfeed._batch import Batch
from recordfeed._core.buffers import Buffers
from recordfeed._core.position import interrupted
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Head, Pause, Plan, Progress, ReadRest, Request, T, Write
from recordfeed._errors import Warning, missing_extra
from recordfeed._notices import ProgressLine, warn_once
from recordfeed._sockets import CONNECT_SECONDS, SOCKET_OPTIONS, as_utf8

try:
    import anyio
    import httpx
except ImportError as absent:
    raise missing_extra("async", absent) from absent

_READ_BYTES = 1 << 20


class Finished(NamedTuple):
    result: Any


class Links:
    """The open links of one client, so that closing the client closes them all."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.active: set[AsyncLink] = set()

    @cached_property
    def tls(self) -> ssl.SSLContext:
        if any(server.url.startswith("https") for server in self.servers.replicas):
            return ssl.create_default_context(cafile=self.servers.ca_file)
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and certificates are slow to load

    async def complete(self, plan: Plan[T], warned: set[str] | None = None) -> T:
        """The result of a plan that has no batches for the user."""
        link = AsyncLink(self, set() if warned is None else warned)
        try:
            while not isinstance(outcome := await link.advance(plan), Finished):
                pass
            result: T = outcome.result
            return result
        finally:
            await link.aclose()

    async def aclose(self) -> None:
        for link in list(self.active):
            await link.aclose()


class AsyncLink:
    def __init__(self, links: Links, warned: set[str]) -> None:
        self._links = links
        self._warned = warned
        self._transport: httpx.AsyncHTTPTransport | None = None
        self._response: httpx.Response | None = None
        self._chunks: AsyncIterator[bytes] | None = None
        self._socket: Any = None  # once the connection is a WebSocket
        self._unread = memoryview(b"")
        self._is_reading = False
        self._buffers = Buffers()
        self._progress = ProgressLine()
        self._waiting = anyio.CancelScope()
        self.is_closed = False
        links.active.add(self)

    async def advance(self, plan: Plan[Any]) -> Batch | Finished:
        """Go on to the plan's next batch or its end."""
        try:
            step = next(plan)
            while not isinstance(step, Batch):
                try:
                    answer = await self._perform(step)
                except OSError as failure:
                    step = plan.throw(failure)
                except httpx.TransportError as failure:
                    step = plan.throw(_as_os_error(failure))
                else:
                    step = plan.send(answer)
            return step
        except StopIteration as finished:
            return Finished(finished.value)

    async def aclose(self) -> None:
        """For good. Another task that is waiting on this link gets an error."""
        self.is_closed = True
        self._waiting.cancel()
        self._progress.show(None)
        await self._disconnect()
        self._links.active.discard(self)

    async def _perform(
        self, step: int | Request | ReadRest | Write | Pause | Progress | Warning
    ) -> Any:
        if self.is_closed:
            raise interrupted()
        match step:
            case int():
                return await self._read(step)
            case Request():
                with anyio.CancelScope() as self._waiting:  # it may have no connection to close yet
                    return await self._request(step)
                raise interrupted()
            case ReadRest():
                pieces, self._unread = [bytes(self._unread)], memoryview(b"")
                while piece := await self._receive():
                    pieces.append(piece)
                return b"".join(pieces)
            case Write(data):
                with suppress(Exception):  # httpx does not give the bare connection its own errors
                    await self._socket.write(data, self._links.servers.timeout)
            case Pause(seconds):
                await self._disconnect()
                with anyio.CancelScope() as self._waiting:
                    await anyio.sleep(seconds)
            case Progress(activity, fraction):
                self._progress.show(activity, fraction)
            case Warning():
                warn_once(step, self._warned)

    async def _request(self, request: Request) -> Head:
        await self._end_response()
        if self._transport is None:
            self._transport = httpx.AsyncHTTPTransport(
                verify=self._links.tls, socket_options=SOCKET_OPTIONS
            )
        timeout = httpx.Timeout(self._links.servers.timeout, connect=CONNECT_SECONDS)
        sent = httpx.Request(
            request.method,
            request.url + request.path,
            headers=list(as_utf8(request.headers).items()),  # type: ignore[arg-type]
            content=request.content,
            extensions={"timeout": timeout.as_dict()},
        )
        response = self._response = await self._transport.handle_async_request(sent)
        if response.status_code == 101:
            self._socket = response.extensions["network_stream"]
        else:
            self._chunks = response.aiter_raw()
        return Head(response.status_code, response.reason_phrase, response.headers)

    async def _read(self, size: int) -> Array:
        message = self._buffers.take(size)
        room = message.data
        while len(room):
            if not self._unread:
                self._unread = memoryview(await self._receive())
            if not (count := min(len(room), len(self._unread))):
                raise ConnectionError("the stream was cut")
            room[:count] = self._unread[:count]
            room, self._unread = room[count:], self._unread[count:]
        return message

    async def _receive(self) -> bytes:
        """Some bytes, or none at the end."""
        if self._chunks is not None:
            self._is_reading = True
            try:
                return await anext(self._chunks, b"")
            finally:
                self._is_reading = False
        try:
            return bytes(await self._socket.read(_READ_BYTES, self._links.servers.timeout))
        except Exception as failure:  # httpx does not give the bare connection its own errors
            raise _as_os_error(failure) from None

    async def _end_response(self) -> None:
        response, chunks = self._response, self._chunks
        self._response, self._chunks, self._socket, self._unread = None, None, None, memoryview(b"")
        if response is not None:
            await response.aclose()
        if chunks is not None and not self._is_reading:
            # httpx's generators now end at once. Unfinished, each would need a task to close it.
            with suppress(Exception):
                async for _ in chunks:
                    pass

    async def _disconnect(self) -> None:
        transport, self._transport = self._transport, None
        with anyio.CancelScope(shield=True):
            await self._end_response()
            if transport is not None:
                await transport.aclose()


def _as_os_error(failure: BaseException) -> OSError:
    cause: BaseException | None = failure
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return ConnectionError(str(failure) or type(failure).__name__)
