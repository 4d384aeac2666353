"""POST /v1/parse and /v1/shuffle."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from app.request_memory import memory_of
from app.requests import context_of, engine_of, on_thread, read_json
from app.schemas import body_of
from app.sending import PiecesResponse
from pipeline.messages.json_format import admitted_json
from pipeline.ops.parse import ParseRequest, run_parse
from pipeline.ops.shuffle import ShuffleRequest, run_shuffle
from pipeline.options.attr import Context
from pipeline.runtime.memory import Meter
from pipeline.tensors.records import Admit

router = APIRouter(prefix="/v1", tags=["ops"])

_RECORD = "ChAKDgoFbGFiZWwSBRoDCgEH"
_PARSE_EXAMPLES = (
    {"serialized": [_RECORD], "options": {"features": {"label": "int64"}}},
    {
        "op": "ParseExampleV2",
        "serialized": [_RECORD],
        "options": {"sparse_keys": ["label"], "sparse_types": {"list": {"type": ["DT_INT64"]}}},
    },
)
_SHUFFLE_EXAMPLE = {"value": [1, 2, 3, 4], "options": {"seed": {"i": 7}, "seed2": 9}}


@router.post("/parse", openapi_extra=body_of(ParseRequest, *_PARSE_EXAMPLES))
async def parse(request: Request) -> Response:
    """Parse the records in the request, by feature specs or as one of TensorFlow's ops."""
    return await _answer(request, run_parse)


@router.post("/shuffle", openapi_extra=body_of(ShuffleRequest, _SHUFFLE_EXAMPLE))
async def shuffle(request: Request) -> Response:
    """Shuffle a tensor's rows as TensorFlow's RandomShuffle does."""
    return await _answer(request, run_shuffle)


async def _answer(request: Request, op: Callable[[Any, Context, Admit], Any]) -> Response:
    body, meter = await read_json(request), Meter(engine_of(request).limits, memory_of(request))
    text = await on_thread(
        request, lambda: admitted_json(op(body, context_of(request), meter), meter)
    )
    return PiecesResponse([memoryview(text), b"\n"], "application/json")
