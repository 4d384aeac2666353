"""Gathers what `recordfeed inspect` reports."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio

from recordfeed_engine.catalog.catalog import Choices
from recordfeed_engine.catalog.choice import Choice
from recordfeed_engine.catalog.describing import (
    choices_of,
    codes_to_allow,
    description_of,
    specs_of,
)
from recordfeed_engine.catalog.survey.sampling import SAMPLE_BYTES
from recordfeed_engine.catalog.survey.specless import SECTIONS
from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, NotFound
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.engine import Engine
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.formats.snapshots.elements import compression_of
from recordfeed_engine.formats.snapshots.sampling import parser_for
from recordfeed_engine.formats.snapshots.source import SnapshotSource
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.sources import MixOptions, SourceOptions
from recordfeed_server.inspection import origins
from recordfeed_server.inspection.glimpses import glimpses_of
from recordfeed_server.inspection.tables import Report
from recordfeed_server.offline import progress_bar
from recordfeed_server.requests import watched

Result = TypeVar("Result")

_HEADS_AT_ONCE = 32
_SECONDS_PER_TICK = 0.1


@dataclass(frozen=True)
class Request:
    count: bool = True
    split: str | None = None
    where: str | None = None
    tfds: bool | None = None  # None: if it is one


async def report_on(request: Request, engine: Engine, pattern: str | list[str]) -> Report:
    """The fields of /v1/files and /v1/schema together, and what only `inspect` finds."""
    parts = [pattern] if isinstance(pattern, str) else pattern
    catalog, disk = engine.catalog, engine.resources.disk
    folder = await disk.run(origins.lone_folder, catalog.storage, parts)
    if folder is not None and await disk.run(origins.is_snapshot, catalog.storage, folder):
        return await _snapshot_report(request, engine, folder or ".")
    choice, no_tfds = await _choose(request, engine, parts, folder is not None)
    source = choice.source
    choices: Choices = {None: choice}

    sampled = 2 * min(source.total_bytes, SAMPLE_BYTES)
    describe = partial(description_of, catalog, choices, values=True)
    description = await _watched(engine, "Sampling", sampled, describe)
    await catalog.selector(choice.where, None, source, Doubts())  # refuses a wrong `where`
    counts = damage = None
    try:
        if request.count or (choice.dataset and not choice.where):
            count = partial(catalog.count_chosen, choice)
            counts = await _watched(engine, "Counting", source.total_bytes, count)
    except DataLoss as error:
        damage = error.message
    specs: dict[str, Any] = {option: {} for option in SECTIONS}
    no_schema = None
    try:
        specs = await specs_of(catalog, choices, FeatureOptions.read({}, engine.limits))
    except InvalidArgument as error:
        no_schema = error.message
    survey = await catalog.survey(source)
    wanted = [] if no_schema else [*survey.seen(False), *survey.seen(True)]

    paths = [file.path for file in source.files]
    if any(warning["code"] == "duplicate_files" for warning in source.warnings):
        distinct = await disk.run(origins.each_once, catalog.storage, source.files)
        if len(distinct) < len(paths):
            parts = paths = distinct
    suggested = await origins.shortened(catalog, parts, paths)
    allow = [] if choice.dataset else codes_to_allow((await catalog.source(suggested)).warnings)
    return {
        **await _listing(engine, source, counts, paths),
        "file_pattern": suggested,
        "allow": allow,
        "tfds": choice.dataset and (choice.dataset.path or "."),
        "split": request.split,
        "where": request.where,
        **specs,
        **description,
        "samples": await glimpses_of(source, wanted, engine.resources),
        "no_schema": no_schema,
        "no_tfds": no_tfds,
        "damage": damage or description["damage"],
    }


async def _choose(
    request: Request, engine: Engine, parts: list[str], is_folder: bool
) -> tuple[Choice, str | None]:
    """Return the files and, if they look like a TFDS dataset that cannot be read, the reason."""
    catalog, no_tfds = engine.catalog, None

    async def choose(**origin: Any) -> Choice:
        given = origin | {"split": request.split, "where": request.where}
        return (await choices_of(catalog, MixOptions.read(given, engine.limits)))[None]

    if request.tfds:
        if len(parts) > 1:
            raise InvalidArgument("--tfds takes one folder", option="tfds")
        return await choose(tfds=parts[0]), None
    if request.tfds is None and is_folder:
        files = (await catalog.source(parts)).files
        if await engine.resources.disk.run(origins.is_tfds, catalog.storage, files):
            try:
                return await choose(tfds=parts[0]), None
            except (InvalidArgument, NotFound) as error:
                if request.split:
                    raise
                no_tfds = error.message.removeprefix("tfds: ")
    return await choose(file_pattern=parts), no_tfds


async def _snapshot_report(request: Request, engine: Engine, path: str) -> Report:
    if request.split or request.where:
        raise InvalidArgument("a snapshot is inspected whole, with neither --split nor --where")
    snapshot = await engine.snapshots.open(
        SourceOptions.read({"snapshot_path": path}, engine.limits)
    )
    source, batched = snapshot.source, snapshot.is_batched(None)
    try:
        members = (await parser_for(snapshot, batched, engine.resources)).members
    except InvalidArgument:  # elements whose rank varies cannot be stacked
        members, batched = (await parser_for(snapshot, True, engine.resources)).members, True
    counts, damage = list(source.counts.values()) or None, None
    try:
        if request.count:
            count = partial(engine.catalog.count, source)
            counts = await _watched(engine, "Counting", source.total_bytes, count)
            source.check_epoch(sum(counts))
    except DataLoss as error:
        damage = error.message
    tensors = {
        member.name: {"dtype": member.dtype.name, "kind": member.kind, "shape": member.shape}
        for member in members
    }
    return {
        **await _listing(engine, source, counts, snapshot.paths),
        "snapshot_path": path,
        "batched": batched,
        "tensors": tensors,
        "outputs": list((snapshot.summary and snapshot.summary.features) or tensors),
        "damage": damage,
        "warnings": [],
    }


async def _listing(
    engine: Engine, source: Source, counts: Sequence[int] | None, suggested: list[str]
) -> Report:
    storage, compressions = engine.catalog.storage, await _compressions(source)
    return {
        "root": storage.root,
        "links_out": await engine.resources.disk.run(origins.links_out, storage, suggested),
        "files": [
            {
                "path": file.path,
                "size": file.size,
                "compression": compressions[index],
                "records": counts and counts[index],
            }
            for index, file in enumerate(source.files)
        ],
        "records": None if counts is None else sum(counts),
    }


async def _watched(
    engine: Engine, label: str, size: int, work: Callable[[], Awaitable[Result]]
) -> Result:
    totals = engine.resources.totals

    async def show() -> NoReturn:
        while True:
            before = totals.bytes_read
            await anyio.sleep(_SECONDS_PER_TICK)
            advance(totals.bytes_read - before)

    with progress_bar(label, size) as advance:
        return await watched(work(), show)


async def _compressions(source: Source) -> list[str]:
    found = [""] * len(source.files)
    waiting = [index for index, file in enumerate(source.files) if file.size]

    async def look() -> None:
        while waiting:
            file = source.files[index := waiting.pop()]
            head = await source.storage.read(file, 0, min(file.size, HEAD_BYTES))
            found[index] = _compression(source, head)

    try:
        async with anyio.create_task_group() as group:
            for _ in range(_HEADS_AT_ONCE):
                group.start_soon(look)
    except* Error as failures:
        raise failures.exceptions[0] from None
    return found


def _compression(source: Source, head: Bytes) -> str:
    if not isinstance(source, SnapshotSource):
        return detect_compression(head) or ""
    return compression_of(head, 2) if source.compression is None else source.compression
