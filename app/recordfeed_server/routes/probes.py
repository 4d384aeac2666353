"""Liveness and readiness."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from recordfeed_engine.core.errors import Unavailable
from recordfeed_server.requests import engine_of
from recordfeed_server.responses import error_response, json_response

router = APIRouter(tags=["operations"])


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def healthz() -> Response:
    """The process is alive."""
    return json_response({"status": "ok"})


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def readyz(request: Request) -> Response:
    """The server takes requests: it is not shutting down."""
    if engine_of(request).stopping:
        return error_response(Unavailable("the server is shutting down"))
    return json_response({"status": "ready"})
