"""Counts the values of every key in many records."""

from __future__ import annotations

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    BYTES_LIST,
    FIELD_1,
    FLOAT_LIST,
    INT64_LIST,
    MISSING,
    cell_of,
    field,
    read_values,
    span_of,
)
from recordfeed_engine.core.native.intrinsics import load8
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel

# A key's tally: sums, then least values, then greatest. LISTED counts the records that name it,
# PRESENT those that give it a kind, and KINDS has the bit `1 << tag` for each kind.
LISTED, PRESENT, VALUES, MIN_LEN, MIN_STEPS, MAX_LEN, MAX_STEPS, KINDS, TALLY_COLUMNS = range(9)


@inline
def _count(data: Bytes, cell: int, scratch: MutableBytes) -> tuple[int, int]:
    """A Feature's bit for KINDS, or 0 if it has no kind, and how many values it has, or BAD."""
    at, end = span_of(cell)
    if at == end:
        return 0, 0
    kind = int(load8(data, at))
    if kind != BYTES_LIST and kind != FLOAT_LIST and kind != INT64_LIST:
        return 0, BAD
    return 1 << kind, read_values(data, cell, kind, scratch, 0, 1)  # one value is its fast path


@kernel
def tally_records(
    data: Bytes, cells: Table, is_list: Ints, tallies: Table, notes: Ints, scratch: MutableBytes
) -> int:
    """Add the records to `tallies`, which are spoilt if the result, a count of BAD notes, is not 0.

    The lengths of a feature list are those of its steps. `scratch` holds one item.
    """
    bad = 0
    for record in range(len(cells)):
        for key in range(len(is_list)):
            cell = cells[record, key]
            if cell == MISSING:
                continue
            if is_list[key]:
                kinds = count = steps = 0
                at, end = span_of(cell)
                while at < end and count != BAD:
                    start, at = field(data, at, end, FIELD_1)
                    if at == BAD:
                        count = BAD
                        break
                    kind, count = _count(data, cell_of(start, at), scratch)
                    kinds, steps = kinds | kind, steps + 1
                    tallies[key, VALUES] += count
                    tallies[key, MIN_LEN] = min(tallies[key, MIN_LEN], count)
                    tallies[key, MAX_LEN] = max(tallies[key, MAX_LEN], count)
                if kinds:
                    tallies[key, MIN_STEPS] = min(tallies[key, MIN_STEPS], steps)
                    tallies[key, MAX_STEPS] = max(tallies[key, MAX_STEPS], steps)
            else:
                kinds, count = _count(data, cell, scratch)
                if kinds:
                    tallies[key, VALUES] += count
                    tallies[key, MIN_LEN] = min(tallies[key, MIN_LEN], count)
                    tallies[key, MAX_LEN] = max(tallies[key, MAX_LEN], count)
            tallies[key, LISTED] += 1
            tallies[key, PRESENT] += kinds != 0
            tallies[key, KINDS] |= kinds
            if count == BAD:
                notes[record] = BAD
                bad += 1
    return bad
