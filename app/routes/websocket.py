"""WS /v1/batches: a stream of the connection's own, or a share of a named one."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket
from starlette.websockets import WebSocketDisconnect, WebSocketState

from app.delivery import Message, deliver, error_message, send_batches
from app.protocol import WRITE
from app.requests import engine_of, first_of, parse_json, validated
from app.responses import close_code
from pipeline.engine import Engine
from pipeline.messages.base import Format
from pipeline.messages.formats import FORMATS
from pipeline.options.base import BoundOptions, Count, Options, Positive, Text
from pipeline.options.stream import Format as FormatName
from pipeline.options.stream import StreamOptions
from pipeline.runtime.errors import Error, InvalidArgument, reportable

router = APIRouter()

_SECONDS_FOR_OPTIONS = 30


class _OwnStream(StreamOptions):
    window: Positive | None = None


class _Join(BoundOptions):
    stream: Text
    window: Positive = 8
    format: FormatName | None = None


class _Ack(Options):
    ack: Count


class _SocketSink:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._unacknowledged: deque[int] = deque()
        self._acknowledged = asyncio.Event()
        self.window: int | None = None
        self.on_ack: Callable[[int], None] = lambda _: None
        self.error: Error | None = None

    async def room_for(self, batches: int) -> None:
        while self.window and len(self._unacknowledged) + batches > self.window:
            self._acknowledged.clear()
            await self._acknowledged.wait()

    async def send(self, encoding: Format, messages: list[tuple[int | None, Message]]) -> None:
        write = self._socket.scope["state"][WRITE]
        if not self.window:
            await write([message for _, message in messages], encoding.is_text)
            return
        for index, message in messages:
            if index is not None:
                await self.room_for(1)
                self._unacknowledged.append(index)
            await write([message], encoding.is_text)

    async def fail(self, encoding: Format, error: Error) -> None:
        self.error = error.copy()
        engine_of(self._socket).resources.totals.errors[error.code] += 1
        await self.send(encoding, [(None, error_message(encoding, error))])

    async def receive(self) -> Any:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        text, engine = message.get("text"), engine_of(self._socket)
        return parse_json(message["bytes"] if text is None else text.encode(), engine.limits)

    async def read_acks(self) -> None:
        while True:
            index = _Ack.read(await self.receive(), engine_of(self._socket).limits).ack
            while index in self._unacknowledged:
                self.on_ack(self._unacknowledged.popleft())
            self._acknowledged.set()


async def _share(engine: Engine, join: _Join, encoding: Format, sink: _SocketSink) -> None:
    named, counts = engine.named[join.stream], {"batches": 0, "records": 0}
    sink.on_ack = named.acknowledge
    named.connections += 1
    try:
        while batch := await named.take(sink, named.options.lease_seconds):
            body = await engine.resources.compute.run(encoding.render, batch.body, lambda _: None)
            await send_batches(engine, sink, encoding, [(batch.fields, body)])
            counts["batches"] += 1
            counts["records"] += batch.fields["size"]
            await sink.room_for(1)
        await sink.send(encoding, [(None, encoding.message(named.end_fields(sink) | counts))])
    finally:
        named.connections -= 1
        named.release(sink)


def _format_of(given: Any, engine: Engine) -> Format:
    """Read on its own, so that an error in the other options comes in the format asked for."""
    if not isinstance(given, dict):
        return FORMATS["json"]()
    own = {name: given.get(name) for name in ("format", "bindings")}
    name = _Join.read(own | {"stream": ""}, engine.limits).format
    named = engine.named.by_name.get(str(given.get("stream")))
    return FORMATS[name or (named.options.format if named else "json")]()


async def _converse(socket: WebSocket, sink: _SocketSink) -> None:
    engine, encoding = engine_of(socket), FORMATS["json"]()

    async def serve(options: _Join | _OwnStream) -> None:
        sink.window = options.window
        if isinstance(options, _Join):
            await _share(engine, options, encoding, sink)
        else:
            await deliver(engine, options, sink)
            # Closing now would fail the acknowledgements that the client still means to send.
            await sink.room_for(sink.window or 0)

    try:
        try:
            given = await asyncio.wait_for(sink.receive(), _SECONDS_FOR_OPTIONS)
        except TimeoutError:
            raise InvalidArgument(
                f"no options came within {_SECONDS_FOR_OPTIONS} seconds"
            ) from None
        encoding = _format_of(given, engine)
        if isinstance(given, dict) and "stream" in given:
            await first_of(serve(await validated(_Join, given, engine)), sink.read_acks())
        else:
            await first_of(serve(await validated(_OwnStream, given, engine)), sink.read_acks())
    except WebSocketDisconnect:
        raise
    except Exception as failure:
        if socket.application_state == socket.client_state == WebSocketState.CONNECTED:
            await sink.fail(encoding, reportable(failure))


@router.websocket("/v1/batches")
async def batches(socket: WebSocket) -> None:
    await socket.accept()
    sink = _SocketSink(socket)
    with suppress(WebSocketDisconnect):
        await _converse(socket, sink)
        await socket.close(close_code(sink.error))
