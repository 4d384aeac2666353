"""Snapshots that this server writes and keeps."""

from fastapi import APIRouter, Depends, Request
from starlette.responses import Response

from recordfeed_engine.stream.saving.options import SnapshotOptions
from recordfeed_server.requests import engine_of, read_options, require_primary, while_connected
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import body_of

router = APIRouter(
    prefix="/v1/snapshots", tags=["snapshots"], dependencies=[Depends(require_primary)]
)

_EXAMPLE = {
    "name": "train",
    "options": {"file_pattern": "train-*", "features": "auto", "num_epochs": 1},
    "compression": "SNAPPY",
}


@router.post("", status_code=202, openapi_extra=body_of(SnapshotOptions, _EXAMPLE))
async def create_snapshot(request: Request) -> Response:
    """Start writing a finite stream as a tf.data snapshot."""
    options = await read_options(SnapshotOptions, request)
    status = await while_connected(request, engine_of(request).snapshots.create(options))
    return json_response(status, 202)


@router.get("")
async def list_snapshots(request: Request) -> Response:
    return json_response({"snapshots": await engine_of(request).snapshots.statuses()})


@router.get("/{name}")
async def snapshot_status(name: str, request: Request) -> Response:
    """Its `state` (`writing`, `ready` or `failed`), its progress and its tensors."""
    return json_response(await engine_of(request).snapshots.status(name))


@router.delete("/{name}", status_code=204)
async def delete_snapshot(name: str, request: Request) -> Response:
    """Responses that are reading it go on to their end."""
    await engine_of(request).snapshots.delete(name)
    return Response(status_code=204)
