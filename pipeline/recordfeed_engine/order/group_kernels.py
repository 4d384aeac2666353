"""Plans rows and batches from lengths alone. Saved cursors depend on every detail here."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.core.native.jit import Ints, Table, inline, kernel
from recordfeed_engine.order.reference_kernels import FIRST, LENGTH, copy_row

# How far `cut_rows` has come: the record, its tokens given, the tokens and pieces of this row.
RECORD, GIVEN, FILLED, PIECES, PROGRESS = range(5)
# What it notes of each whole row: where its pieces end, and its RECORD and GIVEN after it.
ROW_END, ROW_RECORD, ROW_GIVEN, ROW_COLUMNS = range(4)
# A row of pairs: its records, their weight, and from ROOMS on the room left in each feature.
SEGMENTS, WEIGHT, ROOMS = range(3)


@kernel
def cut_rows(records: Table, length: int, progress: Ints, pieces: Table, rows: Table) -> int:
    """Join records and cut them every `length` tokens, until they or the room for pieces end.

    `rows` has as much room as `pieces`. Returns how many rows were finished.
    """
    record, given, filled, piece = (
        progress[RECORD],
        progress[GIVEN],
        progress[FILLED],
        progress[PIECES],
    )
    finished = 0
    while record < len(records) and piece < len(pieces):
        taken = min(records[record, LENGTH] - given, length - filled)
        if taken:
            copy_row(pieces, piece, records, record)
            pieces[piece, FIRST], pieces[piece, LENGTH] = given, taken
            piece, given, filled = piece + 1, given + taken, filled + taken
        if given == records[record, LENGTH]:
            record, given = record + 1, 0
        if filled == length:
            rows[finished, ROW_END], rows[finished, ROW_RECORD] = piece, record
            rows[finished, ROW_GIVEN] = given
            finished, filled = finished + 1, 0
    progress[RECORD], progress[GIVEN], progress[FILLED], progress[PIECES] = (
        record,
        given,
        filled,
        piece,
    )
    return finished


@inline
def _first_at_least(ascending: Ints, count: int, value: int) -> int:
    """Search the first `count` items, and return `count` if they are all less."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@kernel
def best_fit(
    lengths: Ints, length: int, max_segments: int, open_rows: Ints, segments: Ints, rows: Ints
) -> int:
    """Put each piece in the fullest row that it fits, the earliest of those. Return the row count.

    `rows` gets each piece's row. The other two arrays are scratch: `open_rows` holds
    `room << 32 | row` for each row in ascending order, and `segments` counts each row's pieces.
    """
    count = opened = 0
    for piece in range(len(lengths)):
        low = _first_at_least(open_rows, opened, lengths[piece] << 32)
        if low == opened:
            open_rows[opened], segments[count] = length << 32 | count, 0
            count, opened = count + 1, opened + 1
        entry = open_rows[low] - (lengths[piece] << 32)
        rows[piece] = row = entry & 0xFFFFFFFF
        segments[row] += 1
        if segments[row] == max_segments:
            entry = row  # as if it had no room left
        if not entry >> 32 and low == opened - 1:  # filled at once, as by a long record's pieces
            opened -= 1
            continue
        place = _first_at_least(open_rows, low, entry)
        moved = open_rows[place : low + 1]
        for distance in range(1, len(moved)):  # in this form, the loop runs on vectors
            at = np.uint64(len(moved) - distance)
            moved[at] = moved[at - np.uint64(1)]
        open_rows[place] = entry
    return count


@kernel
def best_fit_pairs(
    lengths: Table,
    row_lengths: Ints,
    weights: Ints,
    max_segments: int,
    open_rows: Table,
    rows: Ints,
) -> int:
    """The same for records that have a length in each of several features, and must fit in all.

    A row's fullness is the sum of its tokens, each times its feature's weight.
    """
    count = 0
    for record in range(len(lengths)):
        best = count
        for row in range(count):
            fits = open_rows[row, SEGMENTS] < max_segments
            for feature in range(len(row_lengths)):
                fits &= open_rows[row, ROOMS + feature] >= lengths[record, feature]
            if fits and (best == count or open_rows[row, WEIGHT] > open_rows[best, WEIGHT]):
                best = row
        if best == count:
            open_rows[best, SEGMENTS] = open_rows[best, WEIGHT] = 0
            for feature in range(len(row_lengths)):
                open_rows[best, ROOMS + feature] = row_lengths[feature]
            count += 1
        rows[record] = best
        open_rows[best, SEGMENTS] += 1
        for feature in range(len(row_lengths)):
            open_rows[best, ROOMS + feature] -= lengths[record, feature]
            open_rows[best, WEIGHT] += lengths[record, feature] * weights[feature]
    return count


@kernel
def cut_under_budget(widths: Ints, max_tokens: int, batches: Ints) -> int:
    """Give each record its batch, taking as many as fit beside the first, which is the widest."""
    count = start = 0
    while start < len(widths):
        stop = min(start + max_tokens // widths[start], len(widths))
        for record in range(start, stop):
            batches[record] = count
        count, start = count + 1, stop
    return count
