"""The one path from a stream to a client. HTTP and WebSocket differ only in their Sink."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from itertools import chain
from typing import TypeAlias

from starlette.requests import HTTPConnection

from recordfeed_engine.batch.messages.base import Format, Piece
from recordfeed_engine.batch.messages.formats import format_named
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.stream import Batch

Message: TypeAlias = list[Piece]
Sink: TypeAlias = Callable[[list[Message], Sequence[Batch]], Awaitable[None]]
"""Takes messages, and the batches that they are, if any. Returns once their bytes have left."""


def encoding_for(connection: HTTPConnection, name: str) -> Format:
    """A header asks for the compact form, since a server that lacks it then just ignores that."""
    return format_named(name, compact=connection.headers.get("recordfeed-compact") == "1")


def error_message(encoding: Format, error: Error) -> Message:
    return encoding.message({"type": "error", "error": error.as_json()})


async def deliver(
    engine: Engine,
    options: StreamOptions,
    encoding: Format,
    sink: Sink,
    opened: Callable[[int], None],
) -> None:
    """Batches, then the `end`. A failure is raised in its place. `opened` gets the stream's id."""
    stream = await engine.open_stream(options, encoding.render, may_shorten=encoding.is_compact)
    with closing(stream):
        opened(engine.streams[stream])
        while batches := await stream.next():
            await sink(messages_of(engine, encoding, batches), batches)
            del batches  # the next call gives their memory back, so nothing may still hold them
    await sink([encoding.message(stream.end_fields())], ())


def messages_of(engine: Engine, encoding: Format, batches: Sequence[Batch]) -> list[Message]:
    message = encoding.message
    messages = [message(batch.fields, batch.body) for batch in batches]
    engine.resources.totals.bytes_sent += sum(map(len, chain.from_iterable(messages)))
    return messages


async def rendered(engine: Engine, encoding: Format, batch: Batch, meter: Meter) -> Batch:
    """A named stream's batch. The meter has its tensors too, which may outlast their lease."""
    meter.charge(batch.body.nbytes)
    return Batch(
        batch.fields, await engine.resources.compute.run(encoding.render, batch.body, meter)
    )
