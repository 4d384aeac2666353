"""Finds where each frame lies in a record, and takes a checksum of each.

A record's layout is a list of pairs of 32-bit words. Each feature with n frames has n + 1 pairs:
first where its frames start and their form, and then where each one ends and its checksum. A
feature that is taken whole is laid out as if it had one frame. Indexes store layouts.
"""

from __future__ import annotations

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    BYTES_LIST,
    FIELD_1,
    FLOAT_LIST,
    INT64_LIST,
    field,
    span_of,
)
from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.intrinsics import cast_int, load8, store32
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel

PAIR_BYTES = 8
# A form is one of these, or else the tag of a Feature's kind, plus PACKED for one run of numbers.
ABSENT, STEPS, WHOLE, PACKED = 0, 1, 2, 0x100
# A wanted feature: its column among the cells, and whether it is a feature list.
CELL, IS_LIST, WANTED_COLUMNS = range(3)

_UNPACKED_INT, _UNPACKED_FLOAT = 0x08, 0x0D


@inline
def _items(data: Bytes, cell: int, is_list: int) -> tuple[int, int, int]:
    """Return the form of a feature's values or steps, or BAD, and where they start and end."""
    at, end = span_of(cell)
    if cell < 0 or at == end:
        return ABSENT, 0, 0
    if is_list:
        return STEPS, at, end
    form = load8(data, at)
    if form != BYTES_LIST and form != FLOAT_LIST and form != INT64_LIST:
        return BAD, 0, 0
    at, stop = field(data, at, end, form)
    if stop == end and form != BYTES_LIST and at < end and load8(data, at) == FIELD_1:
        at, stop = field(data, at, end, FIELD_1)
        form |= PACKED
    return form if stop == end else BAD, at, end


@inline
def _after_item(data: Bytes, form: int, at: int, end: int) -> int:
    """Return where the value or step that starts at `at` ends, or BAD."""
    if form == STEPS or form == BYTES_LIST:  # noqa: SIM109 (a tuple would compile to a loop)
        return field(data, at, end, FIELD_1)[1]
    is_float = form & ~PACKED == FLOAT_LIST
    if not form & PACKED:
        if load8(data, at) != (_UNPACKED_FLOAT if is_float else _UNPACKED_INT):
            return BAD
        at += 1
    while not is_float and at < end and load8(data, at) & 0x80:
        at += 1
    at += 4 if is_float else 1
    return at if at <= end else BAD


@kernel
def count_items(data: Bytes, cells: Table, wanted: Table, counts: Table) -> None:
    """Write each record's number of values or steps, or BAD, for the first features wanted."""
    for record in range(len(cells)):
        for feature in range(counts.shape[1]):
            cell = cells[record, wanted[feature, CELL]]
            form, at, end = _items(data, cell, wanted[feature, IS_LIST])
            count = 0
            if form == FLOAT_LIST | PACKED:
                count = (end - at) >> 2
                at += 4 * count
            while form != BAD and 0 <= at < end:
                at, count = _after_item(data, form, at, end), count + 1
            counts[record, feature] = BAD if form == BAD or at == BAD else count


@inline
def _write_pair(out: MutableBytes, to: int, first: int, second: int) -> int:
    store32(out, to, first)
    store32(out, to + 4, second)
    return to + PAIR_BYTES


@kernel
def lay_out(
    data: Bytes,
    bounds: Ints,
    cells: Table,
    wanted: Table,
    counts: Table,
    frames: Ints,
    out: MutableBytes,
) -> None:
    """Write the layouts end to end, of the records whose `frames` are not 0.

    `counts` is from `count_items`, and `frames` divides each. The features that it has no column
    for are taken whole.
    """
    to = 0
    for record in range(len(cells)):
        for feature in range(len(wanted) if frames[record] else 0):
            cell, is_whole = cells[record, wanted[feature, CELL]], feature >= counts.shape[1]
            if is_whole:
                form = ABSENT if cell < 0 else WHOLE
                at, end = span_of(cell)
            else:
                form, at, end = _items(data, cell, wanted[feature, IS_LIST])
            if form == ABSENT:
                at = end = cast_int(bounds[record])
            to = _write_pair(out, to, at - bounds[record], form)
            for _ in range(1 if is_whole else frames[record]):
                start = at
                if is_whole:
                    at = end
                elif form == FLOAT_LIST | PACKED:
                    at += 4 * (counts[record, feature] // frames[record])
                else:
                    for _ in range(counts[record, feature] // frames[record]):
                        at = _after_item(data, form, at, end)
                to = _write_pair(out, to, at - bounds[record], masked_crc(data, start, at))
