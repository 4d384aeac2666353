"""Extends uvicorn's protocols, whose version is pinned for that reason.

On their own they take headers of any size, wait for them for ever, and copy each message to
frame it. Here each connection also offers a direct way out, which `sending.py` prefers.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request

from recordfeed_engine.batch.messages.base import Piece
from recordfeed_engine.core.errors import Error, InvalidArgument, TooLarge
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.engine import Engine
from recordfeed_server.outlet import Outlet
from recordfeed_server.requests import request_allowance
from recordfeed_server.responses import close_code, error_response
from recordfeed_server.sending import DIRECT

_SECONDS_FOR_HEADERS = 30
# A stream's tail may sit in the socket while its trainer pauses, and closing would then lose it.
_SECONDS_BEFORE_CLOSING = 24 * 3600
_FINAL_TEXT, _FINAL_BINARY = b"\x81", b"\x82"


class _DirectBody:
    def __init__(self, cycle: RequestResponseCycle, outlet: Outlet) -> None:
        self._cycle = cycle
        self._outlet = outlet

    def expect_no_length(self) -> None:
        if self._cycle.scope["http_version"] == "1.0":  # it has no chunks: closing ends the body
            self._cycle.chunked_encoding = False

    async def write(self, pieces: list[Piece], size: int) -> None:
        if self._cycle.chunked_encoding:
            pieces = [b"%x\r\n" % size, *pieces, b"\r\n"]
        elif self._cycle.expected_content_length:
            self._cycle.expected_content_length -= size
        await self._outlet.send(pieces, size)


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, engine: Engine, threads: Pool, **given: Any) -> None:
        super().__init__(**given)
        self._memory = request_allowance(engine)
        self._threads = threads
        self._received = 0  # of a message that is not yet whole

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._outlet = Outlet(cast(asyncio.Transport, transport), self.writable.wait, self._threads)
        super().connection_made(cast(asyncio.Transport, self._outlet))

    def connection_lost(self, exc: Exception | None) -> None:
        self._outlet.let_go()
        self._memory.close()
        self.frames, self.conn.reader.buffer = [], bytearray()  # or a cycle would keep them
        super().connection_lost(exc)

    def handle_connect(self, event: Request) -> None:
        self.app_state = self.app_state | {DIRECT: self._write_messages}
        self.close_timeout = _SECONDS_BEFORE_CLOSING
        super().handle_connect(event)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._received = self._received + len(data) if self.frames else len(self.conn.reader.buffer)
        try:
            self._memory.claim("a message", 4 * self._received)  # it is copied on its way in
        except Error as error:
            self.conn.fail(close_code(error), "no memory for so large a message")
            self.handle_parser_exception()

    def eof_received(self) -> None:
        """The client has left. A plain close would wait to send what nobody will read."""
        if not self.close_sent:
            self.transport.abort()

    async def _write_messages(self, messages: list[list[Piece]], is_text: bool) -> None:
        if self.disconnected or self.close_sent:
            raise ClientDisconnect
        kind, total = _FINAL_TEXT if is_text else _FINAL_BINARY, 0
        pieces: list[Piece] = []
        for message in messages:
            size = sum(map(len, message))
            pieces.append(kind + _frame_length(size))
            pieces += message
            total += size
        await self._outlet.send(pieces, total)


def _frame_length(size: int) -> bytes:
    if size < 126:
        return bytes([size])
    return b"\x7e" + size.to_bytes(2) if size < 1 << 16 else b"\x7f" + size.to_bytes(8)


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, limits: Limits, threads: Pool, **given: Any) -> None:
        super().__init__(**given)
        self.timeout_keep_alive = _SECONDS_BEFORE_CLOSING
        self._limits = limits
        self._threads = threads
        self._deadline: asyncio.TimerHandle | None = None  # set while headers are awaited
        self._received = 0
        self._refusal: Error | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._outlet = Outlet(transport, self.flow.drain, self._threads)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._outlet.let_go()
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
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.scope["state"][DIRECT] = _DirectBody(self.cycle, self._outlet)
        self.scope["method"] = self.parser.get_method().decode()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
            if self._deadline:
                self._received += len(data)
                self._check(self._received // 2)  # roughly, since separators count here too
        except HttpParserUpgrade as upgrade:
            self._upgrade(rest=data[upgrade.args[0] :])
        except (HttpParserError, TooLarge):
            self._refuse()

    def _upgrade(self, rest: bytes) -> None:
        """Any but to WebSocket is declined. The parser has by then passed over the request's
        body, so a new one reads the request again without the offer."""
        if self._should_upgrade():
            self._outlet.let_go()
            return self.handle_websocket_upgrade()
        if self.scope["method"] == "CONNECT":
            return self._refuse()
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self) -> None:
        response = error_response(self._refusal or InvalidArgument("the request is not HTTP"))
        status = HTTPStatus(response.status_code)
        lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
        lines += [name + b": " + value for name, value in response.raw_headers]
        self._outlet.write(b"\r\n".join([*lines, b"", response.body]))
        self._outlet.close()

    def _check(self, size: int) -> None:
        try:
            self._limits.check("max_header_bytes", size, "bytes of URL and headers (try POST)")
        except TooLarge as error:
            self._refusal = error.copy()
            raise

    def _await_headers(self) -> None:
        self._stop_waiting()
        self._received = 0
        self._deadline = self.loop.call_later(_SECONDS_FOR_HEADERS, self._outlet.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
