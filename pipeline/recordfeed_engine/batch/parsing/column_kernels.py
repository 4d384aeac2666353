"""Reads the values of features from many records.

A kernel that is given cells overwrites those that do not fit with BAD, and returns their number.
"""

from __future__ import annotations

import numpy as np

from recordfeed_engine.batch.parsing.index_kernels import index_records
from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    CONTINUES,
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
    lone_integer,
    lone_number,
    read_short_integers,
    read_values,
    span_of,
    squeeze,
    squeeze_one,
)
from recordfeed_engine.core.native.intrinsics import (
    SCRATCH_BYTES,
    copy,
    load8,
    load16,
    load32,
    load64,
    prefetch,
    scratch_bytes,
    shift_right,
    store32,
    store64,
    trailing_zeros,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from recordfeed_engine.core.tensors.kernels import fill

# A dense column: its key, kind, values a record, the output bytes a record before it, where its
# default lies (MISSING if it has none), and whether a feature with no kind takes the default.
KEY, KIND, WIDTH, BEFORE, DEFAULT, NO_KIND_IS_MISSING, DENSE_FIELDS = range(7)
TOO_SHORT = -1
_NO_CELL = BAD - 1
# So many records' bytes stay in the CPU's cache while all their columns are read.
TILE = SCRATCH_BYTES // 8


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
    # The features' bytes are first collected, so that the second loop can run on vectors.
    own_cells, headers, words = scratch_bytes(), scratch_bytes(), scratch_bytes()
    for record in range(len(cells)):
        cell = cells[record, np.uint64(key)]  # an index that may be negative costs a test
        start = span_of(cell & ~(cell >> 63))[0]
        store64(own_cells, 8 * record, cell)
        store64(headers, 8 * record, load32(data, start))
        store64(words, 8 * record, load64(data, start + 4))
    for record in range(len(cells)):
        cell, header = load64(own_cells, 8 * record), load64(headers, 8 * record)
        start, end = span_of(cell)
        number, size, is_given = load64(words, 8 * record), end - start - 4, cell != takes_default
        if kind == INT64_LIST:
            number, oddity = lone_integer(header, number, size)
            store64(out, to + 8 * record, squeeze(number) if is_given else default)
        else:
            oddity = size ^ 4 | header ^ header_of_run(FLOAT_LIST, 4)
            store32(out, to + 4 * record, number if is_given else default)
        unread |= int(is_given & (oddity != 0)) << record
    return unread


@inline
def _read_column(
    data: Bytes, tile: Table, column: Ints, defaults: Bytes, out: MutableBytes, to: int, notes: Ints
) -> None:
    """Read a tile's dense column, and note the records that do not fit it as BAD."""
    size, unread = column[WIDTH] * item_size(column[KIND]), (1 << len(tile)) - 1
    # With its kind as a constant, each call compiles to a loop of its own.
    if column[WIDTH] == 1 and column[KIND] == INT64_LIST:
        unread = _read_numbers(data, tile, column, INT64_LIST, defaults, out, to)
    elif column[WIDTH] == 1 and column[KIND] == FLOAT_LIST:
        unread = _read_numbers(data, tile, column, FLOAT_LIST, defaults, out, to)
    prefetch(out, to + TILE * size, min(TILE * size, SCRATCH_BYTES))  # for the next tile
    while unread:
        record, unread = trailing_zeros(unread), unread & unread - 1
        cell = tile[record, column[KEY]]
        if not _read_cell(data, cell, column, defaults, out, to + record * size):
            notes[record] = BAD


@kernel
def index_and_read_dense(
    data: Bytes,
    bounds: Ints,
    sources: Ints,
    buckets: Ints,
    texts: Bytes,
    lists: bool,
    renames: Table,
    batches: Ints,
    columns: Table,
    defaults: Bytes,
    other_keys: Ints,
    scratch: Table,
    out: MutableBytes,
    other_cells: Table,
    notes: Ints,
) -> int:
    """Index the records, a tile at a time, and read their dense columns into `out`.

    The first seven arguments are those of `index_records`, and `scratch` has a tile's cells. Batch
    b has the records from `batches[b]` on, and its columns lie one after another. `other_cells`
    gets a row for each of `other_keys`. Returns how many records are noted as BAD.
    """
    bad, record_bytes = 0, len(out) // max(len(notes), 1)
    for batch in range(len(batches) - 1):
        start, stop = batches[batch], batches[batch + 1]
        for first in range(start, stop, TILE):
            own_notes = notes[first : min(first + TILE, stop)]
            tile = scratch[: len(own_notes)]
            own_bounds, own_sources = bounds[first:], sources[first:]
            index_records(
                data, own_bounds, own_sources, buckets, texts, lists, renames, tile, own_notes
            )
            for column in columns:
                to = start * record_bytes + column[BEFORE] * (stop - start)
                to += (first - start) * column[WIDTH] * item_size(column[KIND])
                _read_column(data, tile, column, defaults, out, to, own_notes)
            for record in range(len(tile)):
                bad += own_notes[record] == BAD
                for other in range(len(other_keys)):
                    other_cells[other, first + record] = tile[record, other_keys[other]]
    return bad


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
    data: Bytes,
    cells: Ints,
    kind: int,
    item: int,
    splits: Ints,
    rooms: Ints,
    filler: Bytes,
    out: MutableBytes,
) -> int:
    """Write the rows that `count_values` found, each the size of `filler`.

    Each cell's are cut or padded to its number in `rooms`. If that is empty, they lie end to end.
    A value takes `item` bytes, which for integers may be 2 or 4. If those turn out to be too few,
    it stops and returns TOO_SHORT.
    """
    bad, to, stride = 0, 0, len(filler) // item
    for index in range(len(cells)):
        rows = splits[index + 1] - splits[index]
        room = rooms[index] if len(rooms) else rows
        rows = min(rows, room)
        if rows and item < item_size(kind):
            if not read_short_integers(data, cells[index], item, out, to, rows * stride):
                return TOO_SHORT
        elif rows and read_values(data, cells[index], kind, out, to, rows * stride) == BAD:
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
            header = load16(data, at)
            start, stop = field(data, at, end, FIELD_1)
            if total < len(steps):
                steps[total] = cell_of(start, stop)
            total, size, is_short = total + 1, stop - at, start == at + 2 and stop != BAD
            at = stop
            # Most steps are as long as the one before, and the CPU need not wait to learn that.
            while is_short and not len(steps) and at + size <= end and load16(data, at) == header:
                at, total = at + size, total + 1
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
        header, size = first_bytes(load64(data, at), 6), step_end - at
        at, to = step_end, to + 8
        # A step with the same header needs only its varint checked.
        own_bytes = first_bytes(-1, size - 6)
        continues = shift_right(own_bytes, 8) & CONTINUES
        while at + size <= end and to < stop and first_bytes(load64(data, at), 6) == header:
            varint = load64(data, at + 6) & own_bytes
            if varint & CONTINUES != continues:
                return at, to
            store64(out, to, squeeze_one(varint))
            at, to = at + size, to + 8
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
    rooms: Ints,
    filler: Bytes,
    fill_gaps: bool,
    out: MutableBytes,
) -> int:
    """Write each record's `rooms` steps, each the size of `filler`, from lists already split."""
    bad, stop, width = 0, 0, len(filler) // item_size(kind)
    for record in range(len(lists)):
        to, stop = stop, stop + rooms[record] * len(filler)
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
