"""GET and POST /v1/batches."""

from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.delivery import Message, deliver, error_message
from app.protocol import WRITE
from app.requests import engine_of, read_options, while_connected
from app.schemas import body_of, query_of
from pipeline.messages.base import Format
from pipeline.options.stream import StreamOptions
from pipeline.runtime.activity import Totals
from pipeline.runtime.errors import Error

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


class _HttpSink:
    """Holds the status back until there is a message, so that an early failure can be it."""

    def __init__(self, scope: Scope, send: Send, totals: Totals) -> None:
        self._write = scope["state"][WRITE]
        self._send = send
        self._totals = totals
        self._started = False

    async def send(self, encoding: Format, messages: list[tuple[int | None, Message]]) -> None:
        if not self._started:
            self._started = True
            headers = [
                (b"content-type", encoding.stream_media_type.encode()),
                (b"cache-control", b"no-store"),
                (b"x-accel-buffering", b"no"),  # or nginx would spool an endless stream to disk
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write([piece for _, message in messages for piece in encoding.framed(message)])

    async def fail(self, encoding: Format, error: Error) -> None:
        if not self._started:
            raise error
        self._totals.errors[error.code] += 1
        await self.send(encoding, [(None, error_message(encoding, error))])


class _BatchResponse(Response):
    def __init__(self, request: Request, options: StreamOptions) -> None:
        super().__init__()
        self._request = request
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = engine_of(self._request)
        sink = _HttpSink(scope, send, engine.resources.totals)
        await while_connected(self._request, deliver(engine, self._options, sink))
        await send({"type": "http.response.body"})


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
    return _BatchResponse(request, await read_options(StreamOptions, request))
