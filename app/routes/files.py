"""What is under ROOT: /v1/files and /v1/schema."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from app.requests import engine_of, read_options, while_connected
from app.responses import json_response
from app.schemas import body_of, query_of
from pipeline.options.base import Flag
from pipeline.options.features import FeatureOptions
from pipeline.options.stream import FileOptions, SourceOptions

router = APIRouter(prefix="/v1", tags=["files"])

_EXAMPLE = {"file_pattern": ["train-*", "more/"]}


class FilesOptions(SourceOptions):
    count: Flag = Field(False, description="Count the records too, which reads the files once.")


class SchemaOptions(FeatureOptions, FileOptions):
    pass


@router.get("/files", operation_id="get_files", openapi_extra=query_of(FilesOptions))
@router.post("/files", operation_id="post_files", openapi_extra=body_of(FilesOptions, _EXAMPLE))
async def files(request: Request) -> Response:
    """The files that a pattern matches, sorted by path; or a snapshot's shards and elements."""
    options, engine = await read_options(FilesOptions, request), engine_of(request)
    options.check_source()
    catalog, more, counts = engine.catalog, {}, None
    if options.file_pattern is not None:
        source = await catalog.source(options.file_pattern, options.compression_type)
    else:
        snapshot = await engine.snapshots.open(options)
        source, more = snapshot.source, {"batched": snapshot.is_batched(options.batched)}
        counts = list(snapshot.source.counts.values()) or None
    if options.count and counts is None:
        counts = await while_connected(request, catalog.count(source))

    def listing() -> Response:
        listed = [
            {"path": file.path, "size": file.size, "records": counts and counts[index]}
            for index, file in enumerate(source.files)
        ]
        return json_response(
            {"files": listed, "records": None if counts is None else sum(counts), **more}
        )

    return await catalog.resources.compute.run(listing)


@router.get("/schema", operation_id="get_schema", openapi_extra=query_of(SchemaOptions))
@router.post("/schema", operation_id="post_schema", openapi_extra=body_of(SchemaOptions, _EXAMPLE))
async def schema(request: Request) -> Response:
    """Feature specs inferred from a fixed sample, with the statistics behind them."""
    options, catalog = await read_options(SchemaOptions, request), engine_of(request).catalog
    source = await catalog.source(options.file_pattern, options.compression_type)
    survey = await while_connected(request, catalog.survey(source))
    specs: dict[str, Any] = survey.specs(options) if options.needs_inference else survey.all_specs()
    return json_response(specs | {"statistics": survey.statistics()})
