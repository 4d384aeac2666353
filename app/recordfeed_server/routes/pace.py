"""POST /v1/pace."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from recordfeed_engine.options.base import Attr, Count, Options, Text
from recordfeed_server.pace import paces_of
from recordfeed_server.requests import engine_of, read_options
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import body_of

router = APIRouter(tags=["batches"])

_REPORTS_PER_SECOND = 20  # from all clients together
_EXAMPLE = {"key": "5f0c1d2e3a4b6c7d", "records": 640, "rate": 64.0}


class PaceOptions(Options):
    key: Text = Field(description="The header `Recordfeed-Pace-Key` of the stream's response.")
    records: Count = Field(description="How many records the client's loop has taken.")
    rate: Annotated[float, Field(ge=0, allow_inf_nan=False), Attr("f", "i")] = Field(
        description="Records a second, since the last report."
    )


@router.post("/v1/pace", openapi_extra=body_of(PaceOptions, _EXAMPLE))
async def report_pace(request: Request) -> Response:
    """Say how fast a stream is taken, for /v1/streams and the page. It changes nothing else."""
    options = await read_options(PaceOptions, request)
    paces_of(request).note(options.key, options.records, options.rate)
    streams = len(engine_of(request).streams)
    return json_response({"pause_seconds": max(1, streams / _REPORTS_PER_SECOND)})
