"""Reads single records with no spec, for people to look at."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages.json_format import tensors_json
from recordfeed_engine.batch.parsing.index import entries_of, read_example
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import Tensor

SECTIONS = {"features": False, "sequence_features": True}


def filled_features(message: Any) -> Iterator[tuple[bool, bytes, Any]]:
    """Each Feature that has a kind, after whether it is a feature list's step, and its key."""
    for is_list in SECTIONS.values():
        for key, stored in entries_of(message, is_list).items():
            for feature in stored.steps if is_list else [stored]:
                if feature.WhichOneof("kind"):
                    yield is_list, key, feature


def values_of(feature: Any) -> Tensor | None:
    """None if it has no kind."""
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = getattr(feature, kind).value
    if kind == "bytes_list":
        return Records.of(values).as_strings()
    return np.fromiter(values, np.float32 if kind == "float_list" else np.int64, len(values))


def contents_json(record: bytes) -> bytes:
    """An object with `features` and perhaps `sequence_features`, or else with `bytes`."""
    if (message := read_example(record)) is None:
        return b'{"bytes":%b}' % _list_json(Records.of([record]).as_strings())[1:-1]

    def values_json(feature: Any) -> bytes:
        values = values_of(feature)
        return b"null" if values is None else _list_json(values)

    def section_json(is_list: bool) -> bytes:
        return _object_json(
            (
                key.decode(errors="backslashreplace"),
                b"[%b]" % b",".join(map(values_json, stored.steps))
                if is_list
                else values_json(stored),
            )
            for key, stored in sorted(entries_of(message, is_list).items())
        )

    return _object_json(
        (section, section_json(is_list))
        for section, is_list in SECTIONS.items()
        if not is_list or message.HasField("feature_lists")
    )


def _object_json(members: Iterable[tuple[str, bytes]]) -> bytes:
    """Join names with values that are JSON already."""
    return b"{%b}" % b",".join(b"%b:%b" % (to_json(name), value) for name, value in members)


def _list_json(values: Tensor) -> bytes:
    """The last field of a batch's tensor, so that values are spelled one way everywhere."""
    return tensors_json(values).partition(b'"values":')[2][:-1]
