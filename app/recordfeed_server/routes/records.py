"""GET and POST /v1/records."""

from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from recordfeed_engine.batch.messages.json_format import JsonFormat, plain_json
from recordfeed_engine.catalog.peeking import record_lines
from recordfeed_engine.core.errors import Unavailable
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.base import Count, Positive, choice
from recordfeed_engine.options.sources import ChoiceOptions
from recordfeed_server.requests import engine_of, read_options
from recordfeed_server.schemas import body_of, query_of
from recordfeed_server.sending import StreamResponse, Write

router = APIRouter(prefix="/v1/records", tags=["files"])

_LINES = {"description": "One record a line.", "content": {JsonFormat.stream_media_type: {}}}


class RecordsOptions(ChoiceOptions):
    limit: Positive = Field(10, description="The most records to give.")
    skip: Count = Field(0, description="Records to pass over first.")
    one_in: Positive = Field(1, description="Give a scattered sample: about one record in so many.")
    on_error: Annotated[Literal["fail", "skip"], choice("fail", "skip")] = Field(
        "fail", description="`skip` gives each damaged spot a line of its own, and goes on."
    )


async def _write_lines(engine: Engine, options: RecordsOptions, write: Write) -> None:
    chosen, show_faults = await engine.catalog.choose(options), options.on_error == "skip"
    lines = record_lines(
        engine.catalog, chosen, options.skip, options.limit, show_faults, options.one_in
    )
    async with aclosing(lines):
        async for piece in lines:
            if engine.stopping:
                raise Unavailable("the server is shutting down")
            await write([piece])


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
    options = await read_options(RecordsOptions, request)
    options.check_source()
    return StreamResponse(
        request,
        JsonFormat.stream_media_type,
        partial(_write_lines, engine_of(request), options),
        lambda error: [plain_json({"error": error.as_json()}), b"\n"],
    )
