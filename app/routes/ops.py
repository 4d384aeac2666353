"""POST /v1/parse and /v1/shuffle."""

from contextlib import closing

from fastapi import APIRouter, Request
from starlette.responses import Response

from app.requests import engine_of, read_json
from app.responses import json_response
from app.schemas import body_of
from pipeline.messages.json_format import tensors_json
from pipeline.ops.parse import ParseRequest, run_parse
from pipeline.ops.shuffle import ShuffleRequest, run_shuffle
from pipeline.runtime.memory import Allowance, Meter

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
    engine, body = engine_of(request), await read_json(request)
    with closing(Allowance(engine.resources.budget, "the parsed records")) as memory:
        meter = Meter(engine.limits, memory)
        run = engine.resources.compute.run
        return json_response(await run(lambda: tensors_json(run_parse(body, engine.limits, meter))))


@router.post("/shuffle", openapi_extra=body_of(ShuffleRequest, _SHUFFLE_EXAMPLE))
async def shuffle(request: Request) -> Response:
    """Shuffle a tensor's rows as TensorFlow's RandomShuffle does."""
    engine, body = engine_of(request), await read_json(request)
    run = engine.resources.compute.run
    return json_response(await run(lambda: tensors_json(run_shuffle(body, engine.limits))))
