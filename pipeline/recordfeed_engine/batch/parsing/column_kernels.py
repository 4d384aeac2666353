"""Reads one feature from many records.

Each kernel overwrites a cell that does not fit with BAD, and returns how many there were.
"""

from __future__ import annotations

import numpy as np

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    FIELD_1,
    FLOAT_LIST,
    INT64_LIST,
    MISSING,
    cell_of,
    copy_floats,
    field,
    first_bytes,
    header_of_run,
    item_size,
    lone_number,
    read_values,
    span_of,
)
from recordfeed_engine.core.native.intrinsics import (
    copy,
    load8,
    load32,
    load64,
    store32,
    store64,
    trailing_zeros,
)
from recordfeed_engine.core.native.jit import (
    Bytes,
    Ints,
    MutableBytes,
    Table,
    brief_kernel,
    inline,
    kernel,
)

# A dense column: its key, kind, values a record, the output bytes a record before it, where its
# default lies (MISSING if it has none), and whether a feature with no kind takes the default.
KEY, KIND, WIDTH, BEFORE, DEFAULT, NO_KIND_IS_MISSING, DENSE_FIELDS = range(7)
_NO_CELL = BAD - 1
_TILE = 32  # records whose bytes stay in the CPU's cache while all their columns are read


@inline
def fill(out: MutableBytes, to: int, end: int, filler: Bytes) -> None:
    """Repeat `filler` from `to` to `end`, doubling what is already there."""
    if to < end:
        copy(out, to, filler, 0, len(filler))
        done = len(filler)
        while to + done < end:
            size = min(done, end - to - done)
            copy(out, to + done, out, to, size)
            done += size


@inline
def _read_cell(
    data: Bytes, cell: int, column: Ints, defaults: Bytes, out: MutableBytes, to: int
) -> bool:
    """Whether it fits the dense column."""
    kind, width, default = column[KIND], column[WIDTH], column[DEFAULT]
    count = read_values(data, cell, kind, out, to, width)
    if count == MISSING and cell != MISSING and not column[NO_KIND_IS_MISSING]:
        count = 0
    if count == MISSING and default != MISSING:
        copy(out, to, defaults, default, width * item_size(kind))
        return True
    return bool(count == width)


@inline
def _read_numbers(
    data: Bytes, cells: Table, column: Ints, kind: int, defaults: Bytes, out: MutableBytes, to: int
) -> int:
    """A tile's column of single numbers. Returns a bit for each record that it leaves unread."""
    key, at, default, unread = column[KEY], column[DEFAULT], 0, 0
    takes_default = _NO_CELL if at == MISSING else MISSING
    if at != MISSING:
        default = load64(defaults, at) if kind == INT64_LIST else load32(defaults, at)
    for record in range(len(cells)):
        cell = cells[record, np.uint64(key)]  # an index that may be negative costs a test
        number, oddity = lone_number(data, cell, kind)
        is_given = -int(cell != takes_default)  # as a mask
        number = default ^ (number ^ default) & is_given
        if kind == INT64_LIST:
            store64(out, to + 8 * record, number)
        else:
            store32(out, to + 4 * record, number)
        unread |= int(oddity & is_given != 0) << record
    return unread


@kernel
def read_dense(
    data: Bytes, cells: Table, columns: Table, defaults: Bytes, out: MutableBytes
) -> int:
    bad = 0
    for first in range(0, len(cells), _TILE):
        tile = cells[first : first + _TILE]
        for column in columns:
            size = column[WIDTH] * item_size(column[KIND])
            to, unread = column[BEFORE] * len(cells) + first * size, (1 << len(tile)) - 1
            # With its kind as a constant, each call compiles to a loop of its own.
            if column[WIDTH] == 1 and column[KIND] == INT64_LIST:
                unread = _read_numbers(data, tile, column, INT64_LIST, defaults, out, to)
            elif column[WIDTH] == 1 and column[KIND] == FLOAT_LIST:
                unread = _read_numbers(data, tile, column, FLOAT_LIST, defaults, out, to)
            while unread:
                record, unread = trailing_zeros(unread), unread & unread - 1
                cell = tile[record, column[KEY]]
                if not _read_cell(data, cell, column, defaults, out, to + record * size):
                    tile[record, column[KEY]] = BAD
                    bad += 1
    return bad


@brief_kernel
def read_few_dense(
    data: Bytes, cells: Table, columns: Table, defaults: Bytes, out: MutableBytes
) -> int:
    return read_dense(data, cells, columns, defaults, out)


@kernel
def count_values(
    data: Bytes, cells: Ints, kind: int, stride: int, splits: Ints, none: MutableBytes
) -> int:
    """`splits` counts rows of `stride` values. `none` is an empty array."""
    bad = splits[0] = 0
    for index in range(len(cells)):
        count = read_values(data, cells[index], kind, none, 0, 0)
        if count == BAD or (stride > 1 and count > 0 and count % stride):
            cells[index], count = BAD, 0
            bad += 1
        splits[index + 1] = splits[index] + (
            max(count, 0) // stride if stride > 1 else max(count, 0)
        )
    return bad


@kernel
def read_rows(
    data: Bytes, cells: Ints, kind: int, splits: Ints, length: int, filler: Bytes, out: MutableBytes
) -> int:
    """Write the rows that `count_values` found, each the size of `filler`.

    They go end to end if `length` is negative, and are otherwise cut or padded to it.
    """
    bad, to, stride = 0, 0, len(filler) // item_size(kind)
    for index in range(len(cells)):
        rows = splits[index + 1] - splits[index]
        room = rows if length < 0 else length
        rows = min(rows, room)
        if rows and read_values(data, cells[index], kind, out, to, rows * stride) == BAD:
            cells[index] = BAD
            bad += 1
        fill(out, to + rows * len(filler), to + room * len(filler), filler)
        to += room * len(filler)
    return bad


@kernel
def split_steps(data: Bytes, lists: Ints, required: bool, splits: Ints, steps: Ints) -> int:
    """Count each feature list's steps into `splits`, and keep as many cells as `steps` holds."""
    bad = total = splits[0] = 0
    for record in range(len(lists)):
        at, end = span_of(lists[record]) if lists[record] >= 0 else (0, 0)
        while 0 <= at < end:
            start, at = field(data, at, end, FIELD_1)
            if total < len(steps):
                steps[total] = cell_of(start, at)
            total += 1
        if at == BAD or (required and lists[record] == MISSING):
            lists[record], total = BAD, splits[record]
            bad += 1
        splits[record + 1] = total
    return bad


@inline
def _read_single_integers(
    data: Bytes, at: int, end: int, out: MutableBytes, to: int, stop: int
) -> tuple[int, int]:
    """Read steps for as long as each is one integer in the usual form. Returns `at` and `to`."""
    while at < end and to < stop:
        step_end = at + 2 + load8(data, at + 1)
        number, oddity = lone_number(data, cell_of(at + 2, step_end), INT64_LIST)
        if oddity or load8(data, at) != FIELD_1 or step_end > end:
            break
        store64(out, to, number)
        at, to = step_end, to + 8
    return at, to


@inline
def _read_short_floats(
    data: Bytes, at: int, end: int, size: int, out: MutableBytes, to: int, stop: int
) -> tuple[int, int]:
    """The same for steps of `size` bytes of floats. They all begin with the same six bytes."""
    header = FIELD_1 | (size + 4) << 8 | header_of_run(FLOAT_LIST, size) << 16
    while at + 6 + size <= end and to < stop and first_bytes(load64(data, at), 6) == header:
        copy_floats(out, to, data, at + 6, size)
        at, to = at + 6 + size, to + size
    return at, to


@kernel
def read_steps(
    data: Bytes,
    lists: Ints,
    kind: int,
    length: int,
    filler: Bytes,
    fill_gaps: bool,
    out: MutableBytes,
) -> int:
    """Write `length` steps a record, each the size of `filler`, from lists already split once."""
    bad, width = 0, len(filler) // item_size(kind)
    for record in range(len(lists)):
        to = record * length * len(filler)
        stop = to + length * len(filler)
        at, end = span_of(lists[record]) if lists[record] >= 0 else (0, 0)
        if kind == INT64_LIST and width == 1:
            at, to = _read_single_integers(data, at, end, out, to, stop)
        elif kind == FLOAT_LIST and 0 < len(filler) < 124:
            at, to = _read_short_floats(data, at, end, len(filler), out, to, stop)
        while 0 <= at < end and to < stop:
            start, at = field(data, at, end, FIELD_1)
            count = read_values(data, cell_of(start, at), kind, out, to, width)
            if count == MISSING and fill_gaps:
                copy(out, to, filler, 0, len(filler))
            elif count != width:
                lists[record] = BAD
                bad += 1
                break
            to += len(filler)
        fill(out, to, stop, filler)
    return bad
