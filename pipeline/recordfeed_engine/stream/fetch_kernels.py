"""Finds the bytes of a job's records, copies them together, and checks the copies."""

from __future__ import annotations

from recordfeed_engine.core.native.crc import copy_with_crc, masked_crc
from recordfeed_engine.core.native.files import (
    FILE_SIZE,
    close_file,
    is_unchanged,
    open_file,
    read_at,
)
from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import (
    bytes_at,
    cast_int,
    copy,
    load32,
    load64,
    prefetch_far,
)
from recordfeed_engine.core.native.jit import (
    Ints,
    MutableBytes,
    Table,
    brief_kernel,
    inline,
    kernel,
)
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.reading.local_files import MAPPED_AT
from recordfeed_engine.order.reference_kernels import ADDRESS, DAMAGED, FILE, OFFSET, SIZE, SOURCE

# What is known of a record. A held one was checked when it was read. A mapped or read one has its
# frame around its address, and is checked as it is copied. A bad frame is not one of that size.
HELD, MAPPED, READ, MISSING, BAD_PAYLOAD, BAD_FRAME = range(6)

_TILE_RECORDS, _TILE_BYTES, _PREFETCHED_BYTES = 32, 32 * 1024, 1024
_LONG_RECORD = 8 * 1024


@brief_kernel
def locate(
    references: Table,
    first_rows: Ints,
    files: Table,
    uses_mappings: bool,
    file_rows: Ints,
    states: Ints,
    bounds: Ints,
) -> int:
    """Give the references to mapped records their addresses. Returns how many are still missing.

    It also writes each record's row in `files`, its state, and where it starts if all lie end to
    end.
    """
    missing = bounds[0] = 0
    for row in range(len(references)):
        bounds[row + 1] = bounds[row] + references[row, SIZE]
        file_rows[row] = file = first_rows[references[row, SOURCE]] + references[row, FILE]
        start, mapped_at = references[row, OFFSET] + HEADER, files[file, MAPPED_AT]
        if references[row, ADDRESS]:
            states[row] = BAD_PAYLOAD if references[row, ADDRESS] == DAMAGED else HELD
        elif not (uses_mappings and mapped_at):
            states[row], missing = MISSING, missing + 1
        elif start + references[row, SIZE] + FOOTER > files[file, FILE_SIZE]:
            states[row] = BAD_FRAME
        else:
            states[row], references[row, ADDRESS] = MAPPED, mapped_at + start
    return missing


@inline
def _prefetch_frame(references: Table, row: int, most: int) -> None:
    if row < len(references):
        frame = bytes_at(references[row, ADDRESS] - HEADER, 0)
        prefetch_far(frame, 0, min(HEADER + references[row, SIZE] + FOOTER + 63, most))


@inline
def _checked(address: int, out: MutableBytes, state: int) -> int:
    """Return a record's state, once its copy in `out` has been compared with its frame.

    A long record has not been copied yet, since doing both at once is faster.
    """
    size = len(out)
    frame = bytes_at(address - HEADER, HEADER + size + FOOTER)
    crc = copy_with_crc(out, frame[HEADER:]) if size >= _LONG_RECORD else masked_crc(out, 0, size)
    if crc != load32(frame, HEADER + size):
        state = BAD_PAYLOAD
    # The header comes last, so that a mapping which has turned to zeros always fails here.
    if load64(frame, 0) != size or masked_crc(frame, 0, 8) != load32(frame, 8):
        state = BAD_FRAME
    return state


@kernel
def gather_checked(references: Table, states: Ints, bounds: Ints, out: MutableBytes) -> int:
    """Copy the records end to end, and write `bounds`. Returns how many are bad.

    The copy is what is checked, since a mapping can change at any moment. It goes a tile at a time,
    and most of its time is spent waiting for memory. So it first touches the pages of the next
    tile, all together, and then has their bytes loaded while it checks this one.
    """
    bad = stop = bounds[0] = 0
    while (first := stop) < len(references):
        while stop < min(first + _TILE_RECORDS, len(references)):
            size = references[stop, SIZE]
            if states[stop] == HELD or (states[stop] < MISSING and size < _LONG_RECORD):
                copy(out, bounds[stop], bytes_at(references[stop, ADDRESS], size), 0, size)
            bounds[stop + 1], stop = bounds[stop] + size, stop + 1
            if bounds[stop] - bounds[first] >= _TILE_BYTES:
                break
        for row in range(stop, 2 * stop - first):
            _prefetch_frame(references, row, 1)
        for row in range(first, stop):
            _prefetch_frame(references, row + stop - first, _PREFETCHED_BYTES)
            copied = out[bounds[row] : bounds[row + 1]]
            if HELD < states[row] < MISSING:
                states[row] = _checked(references[row, ADDRESS], copied, states[row])
            if states[row] > MISSING:
                copied[:] = 0  # nothing unchecked may be parsed
                bad += 1
    return bad


@kernel
def changed_file(
    files: Table, file_rows: Ints, states: Ints, seen: Ints, status: MutableBytes
) -> int:
    """The row of a mapped file that is no longer the version that was listed, or -1.

    `seen` is scratch that starts as zeros, and saves asking about one file again and again.
    """
    for row in range(len(file_rows)):
        file = file_rows[row]
        if states[row] == MAPPED and seen[file % len(seen)] != file + 1:
            seen[file % len(seen)] = file + 1
            if not is_unchanged(files[file], status):
                return cast_int(file)
    return -1


@kernel
def read_frames(
    files: Table,
    file_rows: Ints,
    rows: Ints,
    references: Table,
    states: Ints,
    out: MutableBytes,
    status: MutableBytes,
) -> None:
    """Read these rows' frames, which come file by file, end to end into `out`.

    A record stays MISSING if it does not come whole, or not from the version that was listed.
    """
    first = at = 0
    while first < len(rows):
        file, stop = file_rows[rows[first]], first + 1
        while stop < len(rows) and file_rows[rows[stop]] == file:
            stop += 1
        descriptor = open_file(files[file])
        if descriptor >= 0:
            for row in rows[first:stop]:
                frame = out[at : at + HEADER + references[row, SIZE] + FOOTER]
                if read_at(descriptor, references[row, OFFSET], frame) == len(frame):
                    states[row], references[row, ADDRESS] = READ, address_of(frame) + HEADER
                at += len(frame)
            close_file(descriptor)
            if not is_unchanged(files[file], status):
                for row in rows[first:stop]:
                    states[row] = MISSING
        first = stop
