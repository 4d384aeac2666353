"""POST /v1/parse and /v1/shuffle."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from recordfeed_engine.batch.messages.json_format import admitted_json
from recordfeed_engine.core.memory import Meter
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.formats.ops.parse import ParseRequest, run_parse
from recordfeed_engine.formats.ops.shuffle import ShuffleRequest, run_shuffle
from recordfeed_engine.options.attr import Context
from recordfeed_server.requests import context_of, engine_of, memory_of, on_thread, read_json
from recordfeed_server.schemas import body_of
from recordfeed_server.sending import PiecesResponse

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
