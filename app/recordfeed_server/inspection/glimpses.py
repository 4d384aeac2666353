"""The first values of each feature, as short text."""

from contextlib import suppress
from typing import Any

import numpy as np

from recordfeed_engine.batch.parsing.index import read_example
from recordfeed_engine.catalog.survey.census import Seen
from recordfeed_engine.catalog.survey.specless import (
    SECTIONS,
    filled_features,
    values_of,
)
from recordfeed_engine.core.errors import DataLoss
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source

_BYTES_SEARCHED_FOR_SAMPLES = 16 * MIB
_VALUES_SHOWN, _CHARACTERS_SHOWN = 4, 60
_SIGNATURES = {b"\xff\xd8\xff": "JPEG, ", b"\x89PNG\r\n\x1a\n": "PNG, "}


async def glimpses_of(
    source: Source, wanted: list[Seen], resources: Resources
) -> dict[str, dict[str, str]]:
    """The first values of each feature, where the start of the data has some."""
    missing = {(seen.is_list, seen.key): seen.name for seen in wanted if seen.values}
    found: dict[bool, dict[str, str]] = {False: {}, True: {}}
    searched = 0
    with Scan(source, resources, lanes=1) as scan, suppress(DataLoss):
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
        count, shown = len(strings), [string_glimpse(string) for string in strings[:1]]
    return ", ".join(shown + ["..."] * (count > len(shown)))


def string_glimpse(string: bytes) -> str:
    with suppress(UnicodeDecodeError):
        text = string.decode()
        if len(string) <= _CHARACTERS_SHOWN or "\0" not in text:
            return repr(text[:_CHARACTERS_SHOWN]) + "..." * (len(text) > _CHARACTERS_SHOWN)
    kind = next((name for start, name in _SIGNATURES.items() if string.startswith(start)), "")
    return f"<{kind}{len(string):,} bytes>"
