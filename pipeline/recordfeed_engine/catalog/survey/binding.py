"""Binds a `where` to what is known of the records: their sample, and their declared shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from recordfeed_engine.batch.parsing.columns import Column, Renames
from recordfeed_engine.batch.selection.facts import Key
from recordfeed_engine.batch.selection.terms import Stored
from recordfeed_engine.batch.selection.where import Condition, Where
from recordfeed_engine.catalog.survey.census import Census


def bind_where(
    where: Where,
    surveys: Sequence[Census],
    declared: Sequence[Mapping[str, Any]] = (),
    columns: Sequence[Column] = (),
    renames: Renames | None = None,
) -> Condition:
    """Bind it to the features that any of the surveys found; the first that has one decides.

    The width of a feature's rows comes from `declared`, the specs of TFDS folders, or else from
    the columns that the stream parses.
    """
    widths: dict[Key, int | None] = {}
    for column in columns:
        # Inference also gives a ragged spec with no shape, so that declares nothing about rows.
        if column.shape and (width := _row_width(column.kind, column.shape)):
            widths[column.is_list, column.key] = width
    for specs in reversed(declared):
        for name, spec in specs.items():
            if width := _row_width(spec["kind"], spec.get("shape", ())):
                widths[False, spec.get("key", name).encode(errors="backslashreplace")] = width

    stored = {}
    for survey in reversed(surveys):
        types = survey.stored_types()
        for seen in [*survey.seen(False), *survey.seen(True)]:
            key = seen.is_list, seen.key
            stored[key] = Stored(types[key], seen.lengths[1], widths.get(key))
    return where.bind(stored, renames)


def _row_width(kind: str, shape: Sequence[int]) -> int | None:
    """A dense spec's shape is the whole value's, and any other kind's is that of one row."""
    if kind != "dense":
        return math.prod(shape)
    return math.prod(shape[1:]) if len(shape) > 1 else None
