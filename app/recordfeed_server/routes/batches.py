"""GET and POST /v1/batches."""

from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.stream import Batch
from recordfeed_server.delivery import Message, deliver, encoding_for, error_message
from recordfeed_server.pace import PACE_HEADER, Paces, paces_of
from recordfeed_server.requests import engine_of, read_options
from recordfeed_server.schemas import body_of, query_of
from recordfeed_server.sending import StreamResponse, Write

router = APIRouter(tags=["batches"])

_EXAMPLES = (
    {"file_pattern": "train-*", "batch_size": 4, "features": "auto", "max_batches": 2},
    {
        "file_pattern": {"s": "train-*"},
        "batch_size": {"i": "64"},
        "num_epochs": 1,
        "features": {"label": "int64", "tokens": {"dtype": "int64", "kind": "ragged"}},
    },
)
_STREAM = {
    "description": "Batch messages, then one `end` or `error`.",
    "content": {"application/x-ndjson": {}, "application/octet-stream": {}},
}


@router.get(
    "/v1/batches",
    operation_id="get_batches",
    response_class=Response,
    responses={200: _STREAM},
    openapi_extra=query_of(StreamOptions),
)
@router.post(
    "/v1/batches",
    operation_id="post_batches",
    response_class=Response,
    responses={200: _STREAM},
    openapi_extra=body_of(StreamOptions, *_EXAMPLES),
)
async def batches(request: Request) -> Response:
    """Stream batches. It is endless unless `num_epochs` or `max_batches` is set.

    The same path takes a WebSocket, whose first message holds the options.
    """
    if "sec-websocket-key" in request.headers:
        raise InvalidArgument(
            "this is a WebSocket handshake whose upgrade was dropped on the way; "
            "have the proxy pass on the Upgrade and Connection headers, or use HTTP"
        )
    options = await read_options(StreamOptions, request)
    encoding = encoding_for(request, options.format)

    pace_key = Paces.new_key()
    opened = partial(paces_of(request).expect, pace_key)

    async def produce(write: Write) -> None:
        async def sink(messages: list[Message], _: Sequence[Batch]) -> None:
            await write(encoding.framed(messages))

        await deliver(engine_of(request), options, encoding, sink, opened)

    response = StreamResponse(
        request,
        encoding.stream_media_type,
        produce,
        lambda error: encoding.framed([error_message(encoding, error)]),
    )
    response.raw_headers.append((PACE_HEADER, pace_key.encode()))
    return response
