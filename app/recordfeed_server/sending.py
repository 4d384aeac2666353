"""Sends pieces of messages on any ASGI server, and without a copy on our own."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from recordfeed_engine.batch.messages.base import Piece
from recordfeed_engine.core.errors import Error
from recordfeed_server.outlet import slices_of
from recordfeed_server.requests import engine_of, memory_of, while_connected

DIRECT = "recordfeed.direct"  # the key in `scope["state"]` under which `protocol.py` offers a way
_STREAM_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would spool an endless stream to disk
]
_COPIES_BY_A_HOST = 4  # of a WebSocket message: joined, decoded, encoded and framed

Write: TypeAlias = Callable[[list[Piece]], Awaitable[None]]
"""Returns once the bytes have left this process, but for a slice that a host may buffer."""


class Body(Protocol):
    """The way out for one HTTP response's body."""

    def expect_no_length(self) -> None: ...

    async def write(self, pieces: list[Piece], size: int) -> None: ...


class _PortableBody:
    def __init__(self, send: Send) -> None:
        self._send = send

    def expect_no_length(self) -> None:
        pass

    async def write(self, pieces: list[Piece], size: int) -> None:
        for data in slices_of(pieces):
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            await checkpoint()


def _body_of(scope: Scope, send: Send) -> Body:
    return scope.get("state", {}).get(DIRECT) or _PortableBody(send)


class PiecesResponse(Response):
    """One message, which may be too large to join."""

    def __init__(self, pieces: list[Piece], media_type: str) -> None:
        self._pieces, self._size = pieces, sum(map(len, pieces))
        super().__init__(headers={"content-length": str(self._size)}, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await _body_of(scope, send).write(self._pieces, self._size)
        await send({"type": "http.response.body"})


class StreamResponse(Response):
    """Holds the status back until `produce` first writes, so that an early failure can be it.
    A later one ends the body with its `last_words`."""

    def __init__(
        self,
        request: Request,
        media_type: str,
        produce: Callable[[Write], Awaitable[None]],
        last_words: Callable[[Error], list[Piece]],
    ) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS]
        self._request = request
        self._produce = produce
        self._last_words = last_words

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, started = _body_of(scope, send), False

        async def write(pieces: list[Piece]) -> None:
            nonlocal started
            if not started:
                started = True
                body.expect_no_length()
                start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                await send(start)
            if size := sum(map(len, pieces)):
                await body.write(pieces, size)
            await checkpoint()  # a write that never had to wait has let nobody else run

        try:
            await while_connected(self._request, self._produce(write))
            await write([])
        except Error as error:
            if not started:
                raise
            engine_of(self._request).resources.totals.errors[error.code] += 1
            await write(self._last_words(error))
        await send({"type": "http.response.body"})


async def send_messages(socket: WebSocket, messages: list[list[Piece]], is_text: bool) -> None:
    if direct := socket.scope.get("state", {}).get(DIRECT):
        await direct(messages, is_text)
    else:
        for message in messages:
            await _send_joined(socket, message, is_text)
    await checkpoint()


async def _send_joined(socket: WebSocket, message: list[Piece], is_text: bool) -> None:
    memory_of(socket).claim("a message's copies", _COPIES_BY_A_HOST * sum(map(len, message)))
    data = b"".join(message)
    try:
        await (socket.send_text(data.decode()) if is_text else socket.send_bytes(data))
    except (WebSocketDisconnect, RuntimeError):  # uvicorn's word for a peer that missed a ping
        raise ClientDisconnect from None
