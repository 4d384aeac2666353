"""GET and POST /v1/records."""

from contextlib import aclosing

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.requests import engine_of, read_options, while_connected
from app.schemas import body_of, query_of
from pipeline.catalog.peeking import record_lines
from pipeline.messages.json_format import JsonFormat, plain_json
from pipeline.options.base import Count, Positive
from pipeline.options.stream import FileOptions
from pipeline.runtime.errors import Error, Unavailable

router = APIRouter(prefix="/v1/records", tags=["files"])

_LINES = {"description": "One record a line.", "content": {JsonFormat.stream_media_type: {}}}


class RecordsOptions(FileOptions):
    limit: Positive = Field(10, description="The most records to give.")
    skip: Count = Field(0, description="Records to pass over first.")


class _RecordsResponse(Response):
    """Holds the status back until there is a line, so that an early failure can be it."""

    def __init__(self, request: Request, options: RecordsOptions) -> None:
        super().__init__()
        self._request = request
        self._options = options
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        try:
            await while_connected(self._request, self._send_lines(send))
        except Error as error:
            if not self._started:
                raise
            engine_of(self._request).resources.totals.errors[error.code] += 1
            last = plain_json({"error": error.as_json()}) + b"\n"
        await self._write(send, last, more=False)

    async def _send_lines(self, send: Send) -> None:
        engine, options = engine_of(self._request), self._options
        source = await engine.catalog.source(options.file_pattern, options.compression_type)
        lines = record_lines(engine.catalog, source, options.skip, options.limit)
        async with aclosing(lines):
            async for piece in lines:
                if engine.stopping:
                    raise Unavailable("the server is shutting down")
                await self._write(send, piece, more=True)

    async def _write(self, send: Send, body: bytes, more: bool) -> None:
        if not self._started:
            self._started = True
            headers = [(b"content-type", JsonFormat.stream_media_type.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})


@router.get(
    "",
    operation_id="get_records",
    response_class=Response,
    responses={200: _LINES},
    openapi_extra=query_of(RecordsOptions),
)
@router.post(
    "",
    operation_id="post_records",
    response_class=Response,
    responses={200: _LINES},
    openapi_extra=body_of(RecordsOptions, {"file_pattern": "train-*", "limit": 2}),
)
async def records(request: Request) -> Response:
    """Records as they are stored, decoded with no spec, each with its file and offset."""
    return _RecordsResponse(request, await read_options(RecordsOptions, request))
