"""Reads single frames at known offsets, and checks them."""

from __future__ import annotations

from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.files import close_file, open_file, read_at
from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import copy, load32, load64
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.order.reference_kernels import FILE, OFFSET, SIZE

# What is known of a record. A bad frame is not one of that size, or is cut short.
SOUND, UNREAD, BAD_PAYLOAD, BAD_FRAME = range(4)
VECTOR_WORDS = 6  # an address and a size, for each of a frame's three parts


@inline
def _verdict(frame: Bytes, head: int, foot: int, data: Bytes, start: int, end: int) -> int:
    if masked_crc(frame, head, head + 8) != load32(frame, head + 8):
        return BAD_FRAME
    if load64(frame, head) != end - start:
        return BAD_FRAME
    return SOUND if masked_crc(data, start, end) == load32(frame, foot) else BAD_PAYLOAD


@inline
def _read_frame(
    descriptor: int, offset: int, flags: int, record: MutableBytes, frame: Bytes, vectors: Ints
) -> int:
    vectors[0], vectors[1] = address_of(frame), HEADER
    vectors[2], vectors[3] = address_of(record), len(record)
    vectors[4], vectors[5] = address_of(frame) + HEADER, FOOTER
    if read_at(descriptor, vectors, offset, flags) != HEADER + len(record) + FOOTER:
        return UNREAD
    return _verdict(frame, 0, HEADER, record, 0, len(record))


@inline
def _in_first_file(references: Table, rows: Ints) -> int:
    for count in range(1, len(rows)):
        if references[rows[count], FILE] != references[rows[0], FILE]:
            return count
    return len(rows)


@kernel
def read_frames(
    paths: Bytes,
    stamps: Table,
    flags: int,
    references: Table,
    rows: Ints,
    bounds: Ints,
    data: MutableBytes,
    verdicts: Ints,
    scratch: MutableBytes,
    vectors: Ints,
) -> None:
    """Read these rows' records, which come file by file, straight to their places.

    One stays UNREAD if it does not come whole, or not from the version that was listed.
    """
    done = 0
    while done < len(rows):
        own = rows[done : done + _in_first_file(references, rows[done:])]
        stamp = stamps[references[own[0], FILE]]
        descriptor = open_file(paths, stamp)
        if descriptor >= 0:
            for row in own:
                record, offset = data[bounds[row] : bounds[row + 1]], references[row, OFFSET]
                verdicts[row] = _read_frame(descriptor, offset, flags, record, scratch, vectors)
            if not close_file(descriptor, stamp, scratch):
                for row in own:
                    verdicts[row] = UNREAD
        done += len(own)


@kernel
def copy_frames(
    stored: Bytes,
    offset: int,
    references: Table,
    rows: Ints,
    bounds: Ints,
    data: MutableBytes,
    verdicts: Ints,
) -> None:
    """The same from the bytes that were stored at `offset`."""
    for row in rows:
        head, size = references[row, OFFSET] - offset, references[row, SIZE]
        if head + HEADER + size + FOOTER > len(stored):
            verdicts[row] = BAD_FRAME
            continue
        copy(data, bounds[row], stored, head + HEADER, size)
        verdicts[row] = _verdict(
            stored, head, head + HEADER + size, data, bounds[row], bounds[row + 1]
        )
