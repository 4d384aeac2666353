"""uvicorn's HTTP protocol, which on its own takes headers of any size and waits for ever."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.responses import error_response
from pipeline.errors import Error, InvalidArgument, TooLarge
from pipeline.limits import Limits

_SECONDS_FOR_HEADERS = 30


def bounded_protocol(limits: Limits) -> type[HttpToolsProtocol]:
    class BoundedProtocol(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None  # set while headers are awaited
        _received = 0
        _refusal: Error | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_headers()

        def on_headers_complete(self) -> None:
            self._stop_waiting()
            self._check(len(self.url) + sum(len(name) + len(value) for name, value in self.headers))
            super().on_headers_complete()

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
