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
    """Return the shape of each raw array. `owners` gives each array's record."""
    stored = rows.companions[len(rows.column.row_lengths) :]
    if len(stored) > 1:  # each key holds one dimension
        return np.hstack([_stored_sizes(rows, each, owners, 1) for each in stored])
    declared = conversion.raw.shape if conversion.raw else None
    return _stored_sizes(rows, stored[0], owners, None if declared is None else len(declared))


def _stored_sizes(rows: Rows, stored: Rows, owners: Ints, rank: int | None) -> Table:
    """Read `rank` sizes for each array, which a record holds end to end under one key.

    If the rank is not given, it is the one that most records in the batch have.
    """
    outer, *inner = stored.splits
    starts = inner[0][outer] if inner else outer
    sizes = np.diff(starts)
    if rows.uncut is not None:
        arrays = rows.uncut * rows.column.width
    else:
        arrays = np.bincount(owners, minlength=len(sizes))
    if rank is None:
        ranks = sizes[arrays > 0] // arrays[arrays > 0]
        rank = min(max(int(ranks[typical(ranks)]), 1), MOST_DIMENSIONS) if len(ranks) else 1
    _expect(rows, rank * arrays, "sizes", stored, starts)
    within = np.arange(len(owners)) - np.searchsorted(owners, owners)
    shapes: Table = stored.items[(starts[owners] + rank * within)[:, None] + np.arange(rank)]
    return shapes


def _expect(rows: Rows, needed: Ints, what: str, companion: Rows, splits: Ints) -> None:
    """Blame the records that do not hold the `needed` number of `what` under the companion."""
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
