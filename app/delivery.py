"""The one path from a stream to a client. HTTP and WebSocket differ only in their Sink."""

import asyncio
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Protocol

from pipeline.engine import Engine
from pipeline.messages.base import Format, Piece
from pipeline.messages.formats import FORMATS
from pipeline.options.stream import StreamOptions
from pipeline.runtime.errors import Error

Message = list[Piece]


class Sink(Protocol):
    async def send(self, encoding: Format, messages: list[tuple[int | None, Message]]) -> None:
        """Each message comes with its index if it is a batch. Waits while the client is behind."""

    async def fail(self, encoding: Format, error: Error) -> None: ...


def error_message(encoding: Format, error: Error) -> Message:
    return encoding.message({"type": "error", "error": error.as_json()})


async def deliver(engine: Engine, options: StreamOptions, sink: Sink) -> None:
    """Batches, then exactly one `end` or `error`."""
    encoding = FORMATS[options.format]()
    try:
        with closing(await engine.open_stream(options, encoding.render)) as stream:
            while batches := await stream.next():
                await send_batches(
                    engine, sink, encoding, [(batch.fields, batch.body) for batch in batches]
                )
        await sink.send(encoding, [(None, encoding.message(stream.end_fields()))])
    except Error as error:
        await sink.fail(encoding, error)


async def send_batches(
    engine: Engine, sink: Sink, encoding: Format, batches: Iterable[tuple[dict[str, Any], Any]]
) -> None:
    messages = [(fields["index"], encoding.message(fields, body)) for fields, body in batches]
    engine.resources.totals.bytes_sent += sum(
        len(piece) for _, message in messages for piece in message
    )
    await sink.send(encoding, messages)
    # A send to a client that has left returns at once; let the watcher notice.
    await asyncio.sleep(0)
