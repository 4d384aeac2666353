"""What a feature takes from other stored ones: `row_lengths` and `decode.shape_key`."""

import numpy as np

from recordfeed_engine.batch.decoding.arrays import MOST_DIMENSIONS
from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.decoding.values import typical
from recordfeed_engine.batch.parsing.explain import blamed, key_text
from recordfeed_engine.batch.parsing.reader import Rows, owners_of
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.types import splits_of

_IMPOSSIBLE_LENGTH = 1 << 31  # more than a batch holds, yet no sum of these can wrap around


def nested_splits(rows: Rows) -> tuple[Ints, ...]:
    """Each record, or each step of a list, holds lengths that add up to its rows a level down."""
    levels = rows.companions[: len(rows.column.row_lengths)]
    pairs = list(zip(levels, (*levels[1:], rows), strict=True))
    if rows.column.is_list:
        for lengths, below in pairs:
            _expect(rows, np.diff(below.splits[0]), "steps", lengths, lengths.splits[0])
    return (*levels[0].splits, *(_splits_from(lengths, below) for lengths, below in pairs))


def stored_shapes(rows: Rows, conversion: Conversion, owners: Ints) -> Table:
    """A record holds its arrays' shapes end to end. `owners` gives each array's record."""
    stored = rows.companions[-1]
    outer, *inner = stored.splits
    starts = inner[0][outer] if inner else outer
    sizes = np.diff(starts)
    if rows.uncut is not None:
        arrays = rows.uncut * rows.column.width
    else:
        arrays = np.bincount(owners, minlength=len(sizes))
    rank = 1
    if conversion.raw and conversion.raw.shape is not None:
        rank = len(conversion.raw.shape)
    elif len(ranks := sizes[arrays > 0] // arrays[arrays > 0]):
        rank = min(max(int(ranks[typical(ranks)]), 1), MOST_DIMENSIONS)
    _expect(rows, rank * arrays, "sizes", stored, starts)
    within = np.arange(len(owners)) - np.searchsorted(owners, owners)
    shapes: Table = stored.items[(starts[owners] + rank * within)[:, None] + np.arange(rank)]
    return shapes


def _expect(rows: Rows, needed: Ints, what: str, companion: Rows, splits: Ints) -> None:
    """Blames the records that do not hold as many things as are needed."""
    found = np.diff(splits)
    if (wrong := found != needed).any():
        key = key_text(companion.column.key)
        raise blamed(
            rows.column,
            wrong,
            np.arange(len(found)),
            lambda at: f"needs {needed[at]} {what} under {key}, which has {found[at]}",
        )


def _splits_from(lengths: Rows, below: Rows) -> Ints:
    held, given = np.diff(below.splits[-1]), lengths.items
    splits = splits_of(
        np.where((given >= 0) & (given < _IMPOSSIBLE_LENGTH), given, _IMPOSSIBLE_LENGTH)
    )
    if (wrong := np.diff(splits[lengths.splits[-1]]) != held).any():
        key = key_text(lengths.column.key)
        raise blamed(
            below.column,
            wrong,
            owners_of(np.arange(len(held)), below.splits[:-1]),
            lambda at: f"has {held[at]} rows, which the lengths under {key} do not add up to",
        )
    return splits
