"""Named streams."""

import math
from collections.abc import Hashable
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.options.base import Count, Options, Text
from recordfeed_engine.options.queue import QueueOptions
from recordfeed_engine.options.stream import Format
from recordfeed_engine.stream.stream import Batch
from recordfeed_server.delivery import encoding_for, messages_of, rendered
from recordfeed_server.pace import paces_of
from recordfeed_server.requests import (
    engine_of,
    memory_of,
    read_options,
    read_query,
    require_primary,
    while_connected,
)
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import body_of, query_of
from recordfeed_server.sending import PiecesResponse

router = APIRouter(prefix="/v1/streams", tags=["named streams"])

_PATIENCE_SECONDS = 1
_EXAMPLE = {"name": "score", "file_pattern": "eval-*", "features": "auto", "num_epochs": 1}
_NEXT: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "One batch.",
        "content": {"application/json": {}, "application/octet-stream": {}},
    },
    204: {"description": "Every batch is delivered."},
}


class NextOptions(Options):
    format: Format | None = Field(None, description="By default, the stream's own.")
    consumer: Text | None = Field(None, description="Lease the batch to this caller.")
    ack: Count | None = Field(None, description="The index of the batch that it has finished.")


@router.post(
    "", responses={201: {"description": "Created."}}, openapi_extra=body_of(QueueOptions, _EXAMPLE)
)
async def create_stream(request: Request) -> Response:
    """Make a queue of batches for many consumers, or find the one that has these options."""
    require_primary(request)
    options = await read_options(QueueOptions, request)
    named, is_new = await while_connected(request, engine_of(request).named.create(options))
    return json_response(named.status(), 201 if is_new else 200)


@router.get("")
async def list_streams(request: Request) -> Response:
    """The named streams, and under `open` and `ended` all that run now and that ran last."""
    engine = engine_of(request)
    named = [named.status() for named in engine.named.by_name.values()]
    with_pace = paces_of(request).added_to
    running = [with_pace(engine.describe(stream)) for stream in engine.streams]
    ended = list(map(with_pace, engine.ended))
    return json_response({"streams": named, "open": running, "ended": ended})


@router.get("/{name}")
async def stream_status(name: str, request: Request) -> Response:
    require_primary(request)
    return json_response(engine_of(request).named[name].status())


@router.delete("/{name}", status_code=204)
async def delete_stream(name: str, request: Request) -> Response:
    require_primary(request)
    engine_of(request).named.delete(name)
    return Response(status_code=204)


@router.post("/{name}/next", responses=_NEXT, openapi_extra=query_of(NextOptions))
async def next_batch(name: str, request: Request) -> Response:
    """One batch: at most once or, with `consumer`, at least once."""
    require_primary(request)
    engine = engine_of(request)
    options, named = NextOptions.read(read_query(request), engine.limits), engine.named[name]
    if options.ack is not None:
        if not options.consumer or not named.was_handed_out(options.ack):
            message = "ack needs a consumer, and the index of a batch that was handed out"
            raise InvalidArgument(message, option="ack")
        named.acknowledge(options.ack)
    encoding = encoding_for(request, options.format or named.options.format)

    async def take(holder: Hashable, seconds: float) -> Batch | None:
        taking = named.take(holder, seconds, _PATIENCE_SECONDS, again=True)
        batch = await while_connected(request, taking)
        meter = Meter(engine.limits, memory_of(request))
        return batch and await rendered(engine, encoding, batch, meter)

    if options.consumer:
        batch = await take(options.consumer, named.options.lease_seconds)
    else:
        caller = object()
        try:
            if batch := await take(caller, math.inf):
                named.acknowledge(batch.fields["index"])
        finally:
            named.release(caller)  # a batch that could not be rendered need not be lost
    if batch is None:
        return Response(status_code=204)
    return PiecesResponse(messages_of(engine, encoding, [batch])[0], encoding.media_type)
