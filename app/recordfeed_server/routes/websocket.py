"""WS /v1/batches: a stream of the connection's own, or a share of a named one."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import anyio
from fastapi import APIRouter, WebSocket
from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocketDisconnect

from recordfeed_engine.core.errors import Error, InvalidArgument, reportable
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.tasks import Signal
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.base import BoundOptions, Count, Options, Positive, Text
from recordfeed_engine.options.stream import Format as FormatName
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.named import NamedStream
from recordfeed_engine.stream.stream import Batch
from recordfeed_server.delivery import (
    Message,
    deliver,
    encoding_for,
    error_message,
    messages_of,
    rendered,
)
from recordfeed_server.pace import PACE_HEADER, Paces, paces_of
from recordfeed_server.requests import (
    engine_of,
    json_from,
    memory_of,
    require_primary,
    validated,
    watched,
)
from recordfeed_server.responses import close_code
from recordfeed_server.sending import send_messages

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


class _Conversation:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._engine = engine_of(socket)
        self._encoding = encoding_for(socket, "json")
        self._window: int | None = None
        self._unacknowledged: deque[int] = deque()
        self._acknowledged = Signal()
        self._on_ack: Callable[[int], None] | None = None
        self.pace_key = Paces.new_key()
        self.error: Error | None = None

    async def run(self) -> None:
        try:
            options = await self._read_options()
            self._window = options.window
            serving = self._share(options) if isinstance(options, _Join) else self._stream(options)
            await watched(serving, self._read_acks)
        except ClientDisconnect:
            raise
        except Exception as failure:
            await self._fail(reportable(failure))

    async def _read_options(self) -> _Join | _OwnStream:
        with anyio.move_on_after(_SECONDS_FOR_OPTIONS) as waiting:
            text = await self._receive()
        if waiting.cancelled_caught:
            raise InvalidArgument(f"no options came within {_SECONDS_FOR_OPTIONS} seconds")
        given = await json_from(self._socket, text, len(text))
        self._encoding = encoding_for(self._socket, _format_of(given, self._engine))
        if isinstance(given, dict) and "stream" in given:
            return await validated(_Join, given, self._socket)
        return await validated(_OwnStream, given, self._socket)

    async def _stream(self, options: _OwnStream) -> None:
        opened = partial(paces_of(self._socket).expect, self.pace_key)
        try:
            await deliver(self._engine, options, self._encoding, self._send, opened)
        except Error as error:
            await self._fail(reportable(error))
        # Closing now would fail the acknowledgements that the client still means to send.
        await self._room_for(self._window or 0)

    async def _share(self, join: _Join) -> None:
        require_primary(self._socket)
        named, counts = self._engine.named[join.stream], {"batches": 0, "records": 0}
        self._on_ack = named.acknowledge
        named.connections += 1
        try:
            while (records := await self._pass_on(named)) is not None:
                counts["batches"] += 1
                counts["records"] += records
                await self._room_for(1)
            await self._send([self._encoding.message(named.end_fields(self) | counts)], ())
        finally:
            named.connections -= 1
            named.release(self)

    async def _pass_on(self, named: NamedStream) -> int | None:
        """Sends one batch and returns its size, unless all are delivered."""
        if (batch := await named.take(self, named.options.lease_seconds)) is None:
            return None
        meter = Meter(self._engine.limits, memory_of(self._socket))
        batch = await rendered(self._engine, self._encoding, batch, meter)
        await self._send(messages_of(self._engine, self._encoding, [batch]), [batch])
        meter.release()
        return int(batch.fields["size"])

    async def _send(self, messages: list[Message], batches: Sequence[Batch]) -> None:
        if not (self._window and batches):
            return await send_messages(self._socket, messages, self._encoding.is_text)
        sent = 0
        while sent < len(batches):
            await self._room_for(1)
            fitting = slice(sent, sent + self._window - len(self._unacknowledged))
            self._unacknowledged += [batch.fields["index"] for batch in batches[fitting]]
            await send_messages(self._socket, messages[fitting], self._encoding.is_text)
            sent = fitting.stop

    async def _room_for(self, batches: int) -> None:
        while self._window and len(self._unacknowledged) + batches > self._window:
            await self._acknowledged.wait()

    async def _fail(self, error: Error) -> None:
        self.error = error.copy()
        self._engine.resources.totals.errors[error.code] += 1
        await self._send([error_message(self._encoding, error)], ())

    async def _receive(self) -> bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise ClientDisconnect
        text = message.get("text")
        data: bytes = message["bytes"] if text is None else text.encode()
        self._engine.limits.check("max_body_bytes", len(data), "bytes in the message")
        return data

    async def _read_acks(self) -> NoReturn:
        while True:
            text = await self._receive()
            given = await json_from(self._socket, text, len(text))
            index = _Ack.read(given, self._engine.limits).ack
            while index in self._unacknowledged:
                done = self._unacknowledged.popleft()
                if self._on_ack:
                    self._on_ack(done)
            self._acknowledged.notify()


def _format_of(given: Any, engine: Engine) -> str:
    """Read on its own, so that an error in the other options comes in the format asked for."""
    if not isinstance(given, dict):
        return "json"
    own = {name: given.get(name) for name in ("format", "bindings")}
    name = _Join.read(own | {"stream": ""}, engine.limits).format
    named = engine.named.by_name.get(str(given.get("stream")))
    return name or (named.options.format if named else "json")


@router.websocket("/v1/batches")
async def batches(socket: WebSocket) -> None:
    conversation = _Conversation(socket)
    await socket.accept(headers=[(PACE_HEADER, conversation.pace_key.encode())])
    with suppress(ClientDisconnect, WebSocketDisconnect):
        await conversation.run()
        await socket.close(close_code(conversation.error))
