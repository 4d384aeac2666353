"""References to records: tables whose rows say where each record is, and travel in its place."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import bytes_at, copy, load64, prefetch
from recordfeed_engine.core.native.jit import (
    Ints,
    MutableBytes,
    Table,
    brief_kernel,
    inline,
    kernel,
)

# ADDRESS is where the record's SIZE bytes are held in memory, or 0 if they must be fetched from
# its frame at OFFSET. It stands for LENGTH of its tokens, from FIRST on: all of them, as a
# selector has measured them, until a group cuts it into pieces.
ADDRESS, SIZE, SOURCE, EPOCH, FILE, NUMBER, OFFSET, FIRST, LENGTH, COLUMNS = range(10)
ROW_BYTES = 8 * COLUMNS

_AHEAD, _PREFETCHED_BYTES = 6, 768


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
def gather(references: Table, bounds: Ints, out: MutableBytes) -> None:
    """Copy each record that is held to its place, and write `bounds` as `measure` does."""
    bounds[0] = 0
    for row in range(len(references)):
        bounds[row + 1] = bounds[row] + references[row, SIZE]
        if row + _AHEAD < len(references) and references[row + _AHEAD, ADDRESS]:
            soon = bytes_at(references[row + _AHEAD, ADDRESS], references[row + _AHEAD, SIZE])
            prefetch(soon, 0, min(len(soon), _PREFETCHED_BYTES))
        if references[row, ADDRESS]:
            held = bytes_at(references[row, ADDRESS], references[row, SIZE])
            copy(out, bounds[row], held, 0, len(held))


@brief_kernel
def stored_bytes(references: Table) -> int:
    """A record that is cut into pieces counts once, where it begins."""
    total = 0
    for row in range(len(references)):
        total += 0 if references[row, FIRST] else references[row, SIZE]
    return total


@kernel
def held_bytes(references: Table) -> int:
    """The same, of those that are in memory."""
    total = 0
    for row in range(len(references)):
        total += (
            references[row, SIZE] if references[row, ADDRESS] and not references[row, FIRST] else 0
        )
    return total


@brief_kernel
def measure(references: Table, bounds: Ints) -> int:
    """Write where each record would start if all lay end to end. Returns how many are not held."""
    absent = bounds[0] = 0
    for row in range(len(references)):
        bounds[row + 1] = bounds[row] + references[row, SIZE]
        absent += not references[row, ADDRESS]
    return absent
