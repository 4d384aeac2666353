"""Reads single frames at known offsets, and checks them."""

from __future__ import annotations

from pipeline.native.crc import masked_crc
from pipeline.native.files import read_at
from pipeline.native.intrinsics import copy, load32, load64
from pipeline.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from pipeline.ordering.reference_kernels import OFFSET, SIZE
from pipeline.reading.kernels import FOOTER, HEADER

# What is known of a record. A bad frame is not one of that size, or is cut short.
SOUND, UNREAD, BAD_PAYLOAD, BAD_FRAME = range(4)


@inline
def _verdict(frame: Bytes, head: int, foot: int, data: Bytes, start: int, end: int) -> int:
    if masked_crc(frame, head, head + 8) != load32(frame, head + 8):
        return BAD_FRAME
    if load64(frame, head) != end - start:
        return BAD_FRAME
    return SOUND if masked_crc(data, start, end) == load32(frame, foot) else BAD_PAYLOAD


@kernel
def read_frames(
    descriptor: int,
    flags: int,
    references: Table,
    rows: Ints,
    bounds: Ints,
    data: MutableBytes,
    data_address: int,
    frame: MutableBytes,
    vectors: Ints,
    vectors_address: int,
    verdicts: Ints,
) -> None:
    """Read these rows' records straight to their places. One that does not come whole stays UNREAD.

    The first and last of the three `vectors` point at `frame`'s header and footer.
    """
    for row in rows:
        start, end = bounds[row], bounds[row + 1]
        vectors[2], vectors[3] = data_address + start, end - start
        read = read_at(descriptor, vectors, vectors_address, references[row, OFFSET], flags)
        if read == HEADER + end - start + FOOTER:
            verdicts[row] = _verdict(frame, 0, HEADER, data, start, end)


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
