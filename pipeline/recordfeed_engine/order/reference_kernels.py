"""References to records: tables whose rows say where each record is, and travel in its place."""

from __future__ import annotations

from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import bytes_at, copy, load64
from recordfeed_engine.core.native.jit import (
    Ints,
    MutableBytes,
    Table,
    brief_kernel,
    inline,
    kernel,
)

# ADDRESS is where the record's SIZE bytes are held in memory, or 0 if its job must fetch them from
# the frame at OFFSET. It stands for LENGTH of its tokens, from FIRST on: all of them, as a
# selector has measured them, until a group cuts it into pieces.
ADDRESS, SIZE, SOURCE, EPOCH, FILE, NUMBER, OFFSET, FIRST, LENGTH, COLUMNS = range(10)
ROW_BYTES = 8 * COLUMNS
DAMAGED = -1  # as an ADDRESS: the record only keeps its place, and its job reports it
CHECKSUM_MASK = (1 << 28) - 1  # the bits of a replay's checksum that a cursor keeps


@inline
def copy_row(target: Table, to: int, source: Table, row: int) -> None:
    for column in range(COLUMNS):
        target[to, column] = source[row, column]


@inline
def load_row(target: Table, to: int, address: int, row: int) -> None:
    """From the table at `address`, for kernels that take turns among many."""
    source = bytes_at(address + row * ROW_BYTES, ROW_BYTES)
    for column in range(COLUMNS):
        target[to, column] = load64(source, 8 * column)


@brief_kernel
def refer(bounds: Ints, head: int, tail: int, first: Ints, references: Table) -> None:
    """Describe consecutive frames. `first` is the first one's row, but for its size."""
    for record in range(len(references)):
        for column in range(COLUMNS):
            references[record, column] = first[column]
        before = bounds[record] - bounds[0]
        references[record, ADDRESS] += before if first[ADDRESS] else 0
        references[record, SIZE] = bounds[record + 1] - bounds[record] - head - tail
        references[record, NUMBER] += record
        references[record, OFFSET] += before


@kernel
def move_together(references: Table, out: MutableBytes) -> None:
    """Copy the records that are held end to end, and point their references at the copies."""
    at = 0
    for row in range(len(references)):
        if references[row, ADDRESS] > 0:
            size = references[row, SIZE]
            copy(out, at, bytes_at(references[row, ADDRESS], size), 0, size)
            references[row, ADDRESS] = address_of(out) + at
            at += size


@brief_kernel
def stored_bytes(references: Table) -> int:
    """A record that is cut into pieces counts once, where it begins."""
    total = 0
    for row in range(len(references)):
        total += 0 if references[row, FIRST] else references[row, SIZE]
    return total


@brief_kernel
def held_bytes(references: Table) -> int:
    """The same, of those that are in memory."""
    total = 0
    for row in range(len(references)):
        if references[row, ADDRESS] > 0 and not references[row, FIRST]:
            total += references[row, SIZE]
    return total
