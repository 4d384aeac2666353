"""Extends uvicorn's protocols, whose version is pinned for that reason.

On their own they take headers of any size, wait for them for ever, and copy each message to
frame it. Here a connection offers `scope["state"][WRITE]`, which sends pieces as they lie.
"""

import asyncio
import os
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocketDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request

from app.responses import error_response
from pipeline.messages.base import Piece
from pipeline.runtime.errors import Error, InvalidArgument, TooLarge
from pipeline.runtime.limits import Limits

WRITE = "recordfeed.write"
_SECONDS_FOR_HEADERS = 30
# A stream's tail may sit in the socket while its trainer pauses, and closing would then lose it.
_SECONDS_BEFORE_CLOSING = 24 * 3600
_MOST_VECTORS = os.sysconf("SC_IOV_MAX")
_FINAL_TEXT, _FINAL_BINARY = b"\x81", b"\x82"


def _write(transport: asyncio.Transport, pieces: list[Piece]) -> None:
    """uvloop would hold the GIL while the kernel copies, so it gets only what does not fit now."""
    if not transport.get_write_buffer_size() and not transport.get_extra_info("ssl_object"):
        descriptor = transport.get_extra_info("socket").fileno()
        with suppress(OSError):  # full, or an error that the transport will meet and handle
            while pieces:
                pieces = _after(pieces, os.writev(descriptor, pieces[:_MOST_VECTORS]))
    if pieces:
        transport.writelines(pieces)


def _after(pieces: list[Piece], written: int) -> list[Piece]:
    for index, piece in enumerate(pieces):
        if written < len(piece):
            return [memoryview(piece)[written:], *pieces[index + 1 :]]
        written -= len(piece)
    return []


async def _write_chunk(cycle: RequestResponseCycle, pieces: list[Piece]) -> None:
    """Continues an HTTP response that has started."""
    if cycle.flow.write_paused and not cycle.disconnected:
        await cycle.flow.drain()
    if cycle.disconnected or cycle.transport.is_closing():
        raise ClientDisconnect
    _write(cycle.transport, [b"%x\r\n" % sum(map(len, pieces)), *pieces, b"\r\n"])


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def handle_connect(self, event: Request) -> None:
        self.app_state = self.app_state | {WRITE: self._write_messages}
        self.close_timeout = _SECONDS_BEFORE_CLOSING
        super().handle_connect(event)

    def eof_received(self) -> None:
        """The client has left. A plain close would wait to send what nobody will read."""
        if not self.close_sent:
            self.transport.abort()

    async def _write_messages(self, messages: list[list[Piece]], is_text: bool) -> None:
        await self.writable.wait()
        if self.disconnected or self.close_sent or self.transport.is_closing():
            raise WebSocketDisconnect
        pieces: list[Piece] = []
        for message in messages:
            size = sum(map(len, message))
            length = (
                bytes([size])
                if size < 126
                else b"\x7e" + size.to_bytes(2)
                if size < 1 << 16
                else b"\x7f" + size.to_bytes(8)
            )
            pieces += [(_FINAL_TEXT if is_text else _FINAL_BINARY) + length, *message]
        _write(self.transport, pieces)


def bounded_protocol(limits: Limits) -> type[HttpToolsProtocol]:
    class BoundedProtocol(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None  # set while headers are awaited
        _received = 0
        _refusal: Error | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.timeout_keep_alive = _SECONDS_BEFORE_CLOSING
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            self._unset_keepalive_if_required()  # uvicorn leaves that timer running after a reset
            super().connection_lost(exc)

        def eof_received(self) -> None:
            if self.cycle and not self.cycle.response_complete:
                self.transport.abort()  # as on a WebSocket

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_headers()

        def on_headers_complete(self) -> None:
            self._stop_waiting()
            self._check(len(self.url) + sum(len(name) + len(value) for name, value in self.headers))
            super().on_headers_complete()
            self.scope["state"][WRITE] = partial(_write_chunk, self.cycle)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._deadline and not self.transport.is_closing():
                self._received += len(data)
                try:
                    self._check(self._received // 2)  # roughly, since separators count here too
                except TooLarge:
                    self.send_400_response("")

        def send_400_response(self, msg: str) -> None:
            response = error_response(self._refusal or InvalidArgument("the request is not HTTP"))
            status = HTTPStatus(response.status_code)
            lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
            lines += [name + b": " + value for name, value in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
            self.transport.close()

        def _check(self, size: int) -> None:
            try:
                limits.check("max_header_bytes", size, "bytes of URL and headers (try POST)")
            except TooLarge as error:
                self._refusal = error
                raise

        def _await_headers(self) -> None:
            self._stop_waiting()
            self._received = 0
            self._deadline = self.loop.call_later(_SECONDS_FOR_HEADERS, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._deadline:
                self._deadline.cancel()
                self._deadline = None

    return BoundedProtocol
