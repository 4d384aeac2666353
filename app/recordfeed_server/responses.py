"""Our errors as HTTP statuses and WebSocket close codes, and JSON responses."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from recordfeed_engine.batch.messages.json_format import plain_json
from recordfeed_engine.core.errors import Error

STATUSES = {
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "data_loss": 422,
    "resource_exhausted": 429,
    "internal": 500,
    "unavailable": 503,
}
_CLOSE_CODES = {
    "too_large": 1009,
    "internal": 1011,
    "resource_exhausted": 1013,
    "unavailable": 1013,
}
_RETRY = {"Retry-After": "1"}
_HEADERS = {
    "unauthenticated": {"WWW-Authenticate": "Bearer"},
    "resource_exhausted": _RETRY,
    "unavailable": _RETRY,
}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """`content` is a value, or JSON that is already written."""
    body = content if isinstance(content, bytes) else plain_json(content)
    return Response(body + b"\n", status, headers, "application/json")


def error_response(error: Error) -> Response:
    return json_response({"error": error.as_json()}, STATUSES[error.code], _HEADERS.get(error.code))


def close_code(error: Error | None) -> int:
    return _CLOSE_CODES.get(error.code, 1008) if error else 1000
