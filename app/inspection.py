"""Gathers what `recordfeed inspect` reports."""

import asyncio
import os
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from app.offline import progress_bar
from pipeline.engine import Engine
from pipeline.reading.inflate import detect_compression
from pipeline.reading.scan import Scan
from pipeline.reading.source import HEAD_BYTES, Source
from pipeline.runtime.errors import DataLoss, Error, InvalidArgument
from pipeline.runtime.limits import MIB
from pipeline.storage.base import File
from pipeline.survey.census import Seen
from pipeline.survey.sampling import SAMPLE_BYTES
from pipeline.survey.specless import SECTIONS, filled_features, read_example, values_of

Result = TypeVar("Result")

_HEADS_AT_ONCE = 32
_SECONDS_A_TICK = 0.1
_BYTES_SEARCHED_FOR_SAMPLES = 16 * MIB
_VALUES_SHOWN, _CHARACTERS_SHOWN = 4, 60
_SIGNATURES = {b"\xff\xd8\xff": "JPEG, ", b"\x89PNG\r\n\x1a\n": "PNG, "}


async def report_on(engine: Engine, pattern: str | list[str], count: bool) -> dict[str, Any]:
    """The fields of /v1/files and /v1/schema together, and what only `inspect` finds."""
    catalog = engine.catalog
    source = await catalog.source(pattern)
    sampled = min(source.total_bytes, SAMPLE_BYTES)
    survey = await _watched(engine, "Sampling", sampled, catalog.survey(source))
    counts = damage = no_schema = None
    try:
        if count:
            counts = await _watched(engine, "Counting", source.total_bytes, catalog.count(source))
    except DataLoss as error:
        damage = error.message
    specs: dict[str, Any] = {option: {} for option in SECTIONS}
    try:
        specs = survey.all_specs()
    except InvalidArgument as error:
        no_schema = error.message
    wanted = [] if no_schema else [*survey.seen(False), *survey.seen(True)]
    compressions = await _compressions(source)
    return {
        "root": catalog.storage.root,
        "file_pattern": await _shortened(engine, pattern, source),
        "files": [
            {
                "path": file.path,
                "size": file.size,
                "compression": compressions[index],
                "records": counts and counts[index],
            }
            for index, file in enumerate(source.files)
        ],
        "records": counts and sum(counts),
        **specs,
        "statistics": survey.statistics(),
        "samples": await _samples(engine, source, wanted),
        "no_schema": no_schema,
        "damage": damage,
    }


async def _watched(engine: Engine, label: str, size: int, work: Awaitable[Result]) -> Result:
    totals, task = engine.resources.totals, asyncio.ensure_future(work)
    with progress_bar(label, size) as advance:
        while not task.done():
            before = totals.bytes_read
            await asyncio.wait([task], timeout=_SECONDS_A_TICK)
            advance(totals.bytes_read - before)
    return task.result()


async def _compressions(source: Source) -> list[str]:
    async def of(file: File) -> str:
        size = min(file.size, HEAD_BYTES)
        return (size and detect_compression(await source.storage.read(file, 0, size))) or ""

    found: list[str] = []
    for start in range(0, len(source.files), _HEADS_AT_ONCE):
        found += await asyncio.gather(*map(of, source.files[start : start + _HEADS_AT_ONCE]))
    return found


async def _shortened(engine: Engine, pattern: str | list[str], source: Source) -> str | list[str]:
    """A shell expands a glob before we see it; find one that gives the same files."""
    parts = [pattern] if isinstance(pattern, str) else pattern
    if len(parts) > 2:
        stem = os.path.commonprefix(parts)  # noqa: RUF071 (by character, as a glob's start is)
        glob = [stem.rstrip("0123456789") + "*"]
        with suppress(Error):
            if (await engine.catalog.source(glob)).files == source.files:
                parts = glob
    return parts[0] if len(parts) == 1 and "," not in parts[0] else parts


async def _samples(engine: Engine, source: Source, wanted: list[Seen]) -> dict[str, dict[str, str]]:
    """The first values of each feature, where the start of the data has some."""
    missing = {(seen.is_list, seen.key): seen.name for seen in wanted if seen.values}
    found: dict[bool, dict[str, str]] = {False: {}, True: {}}
    searched = 0
    with Scan(source, engine.resources, lanes=1) as scan, suppress(DataLoss):
        async for _, chunk in scan.chunks():
            for index in range(len(chunk)):
                message = missing and read_example(chunk.record(index).tobytes())
                for is_list, key, feature in filled_features(message) if message else ():
                    if (is_list, key) in missing and (text := _glimpse(feature)):
                        found[is_list][missing.pop((is_list, key))] = text
            searched += chunk.nbytes
            if not missing or searched > _BYTES_SEARCHED_FOR_SAMPLES:
                break
    return {option: found[is_list] for option, is_list in SECTIONS.items()}


def _glimpse(feature: Any) -> str:
    if isinstance(numbers := values_of(feature), np.ndarray):
        count, shown = len(numbers), [str(number) for number in numbers[:_VALUES_SHOWN]]
    else:
        strings = feature.bytes_list.value
        count, shown = len(strings), [_string_glimpse(string) for string in strings[:1]]
    return ", ".join(shown + ["..."] * (count > len(shown)))


def _string_glimpse(string: bytes) -> str:
    with suppress(UnicodeDecodeError):
        text = string.decode()
        if len(string) <= _CHARACTERS_SHOWN or "\0" not in text:
            return repr(text[:_CHARACTERS_SHOWN]) + "..." * (len(text) > _CHARACTERS_SHOWN)
    kind = next((name for start, name in _SIGNATURES.items() if string.startswith(start)), "")
    return f"<{kind}{len(string):,} bytes>"
