"""What is under ROOT: /v1/files and /v1/schema."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from recordfeed_engine.catalog.choice import parts_of
from recordfeed_engine.catalog.describing import choices_of, description_of, specs_of
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.engine import Engine
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Flag
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.grouping import ClipOptions, with_clip_features
from recordfeed_engine.options.sources import MixOptions, SourceOptions
from recordfeed_engine.stream.clip_counts import count_clips
from recordfeed_server.requests import engine_of, read_options, while_connected
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import body_of, query_of

router = APIRouter(prefix="/v1", tags=["files"])

_EXAMPLE = {"file_pattern": ["train-*", "more/"]}
_Found = tuple[Source, list[int] | None, dict[str, Any]]
"""The files, the records in each if they are known, and more fields for the answer."""


class FilesOptions(FeatureOptions, SourceOptions):
    """`features` matters only to `clips` and to a `where` with `rows()`, which need its shapes."""

    count: Flag = Field(False, description="Count the records too, which reads the files once.")
    clips: ClipOptions | None = Field(None, description="With `count`, count the clips too.")

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        return with_clip_features(super().prepare(given, context), context)


class SchemaOptions(FeatureOptions, MixOptions):
    values: Flag | None = Field(
        None,
        description="Describe the values too, which reads the sample twice. "
        "It is on unless `features` asks for inference.",
    )


@router.get("/files", operation_id="get_files", openapi_extra=query_of(FilesOptions))
@router.post("/files", operation_id="post_files", openapi_extra=body_of(FilesOptions, _EXAMPLE))
async def files(request: Request) -> Response:
    """The files that a pattern matches, sorted by path; or a snapshot's shards and elements."""
    options, engine = await read_options(FilesOptions, request), engine_of(request)
    options.check_source()
    finding = _snapshot_files if options.is_snapshot else _record_files
    source, counts, more = await while_connected(request, finding(engine, options))

    def listing() -> Response:
        listed = [
            {"path": file.path, "size": file.size, "records": counts and counts[index]}
            for index, file in enumerate(source.files)
        ]
        if (clips := more.get("clips")) is not None:
            listed = [file | {"clips": own} for file, own in zip(listed, clips, strict=True)]
            more["clips"] = sum(clips)
        total = None if counts is None else sum(counts)
        return json_response(
            {"files": listed, "records": total, "warnings": source.warnings, **more}
        )

    return await engine.resources.compute.run(listing)


async def _record_files(engine: Engine, options: FilesOptions) -> _Found:
    catalog, counts, doubts = engine.catalog, None, Doubts(only_warn=True)
    choice = await catalog.choose(options)
    more: dict[str, Any] = {}
    if options.count and options.clips:
        counts, more["clips"] = await count_clips(options.clips, options, choice, catalog)
    elif options.count or (choice.dataset and not choice.where):  # which declares its counts
        has_specs = choice.where and (options.features or options.sequence_features)
        columns = await catalog.columns(options, {None: choice}) if has_specs else []
        await catalog.selector(choice.where, None, choice.source, doubts, columns)
        counts = await catalog.count_chosen(choice, catalog.deadline(), columns)
    return choice.source, counts, more | {"warnings": [*choice.source.warnings, *doubts.warnings]}


async def _snapshot_files(engine: Engine, options: FilesOptions) -> _Found:
    snapshot = await engine.snapshots.open(options)
    counts = list(snapshot.source.counts.values()) or None
    if options.count and counts is None:
        counts = await engine.catalog.count(snapshot.source)
    if options.split and counts is not None:
        whole, counts = counts, [0] * len(counts)
        for file, first, stop in parts_of(options.split, whole):
            counts[file] += len(range(whole[file])[first:stop])
    return snapshot.source, counts, {"batched": snapshot.is_batched(options.batched)}


@router.get("/schema", operation_id="get_schema", openapi_extra=query_of(SchemaOptions))
@router.post("/schema", operation_id="post_schema", openapi_extra=body_of(SchemaOptions, _EXAMPLE))
async def schema(request: Request) -> Response:
    """Feature specs, as declared or inferred from a fixed sample, with that sample's statistics."""
    options, catalog = await read_options(SchemaOptions, request), engine_of(request).catalog
    options.check_source()
    values = not options.needs_inference if options.values is None else options.values

    async def answer() -> Response:
        choices = await choices_of(catalog, options)
        specs = await specs_of(catalog, choices, options)
        description = await description_of(catalog, choices, values)
        return await catalog.resources.compute.run(json_response, specs | description)

    return await while_connected(request, answer())
