"""Finds the frames of a local file from their headers, without reading large payloads."""

from __future__ import annotations

from pipeline.native.crc import masked_crc
from pipeline.native.files import read_at
from pipeline.native.intrinsics import load32, load64
from pipeline.native.jit import Ints, MutableBytes, kernel
from pipeline.reading.kernels import FOOTER, HEADER

LARGE_RECORD = 1 << 15  # from this size on, a read of its own costs little beside its bytes


@kernel
def skim_frames(
    descriptor: int,
    file_size: int,
    longest: int,
    scratch: MutableBytes,
    vector: Ints,
    vector_address: int,
    bounds: Ints,
) -> tuple[int, int]:
    """From `bounds[0]` on, write where each frame ends. Returns the frames, and the bytes read.

    It stops before anything irregular, and once the records prove to be small. `vector` holds the
    address of `scratch`, which has room for the frame of any record that is not large.
    """
    count = read = 0
    while count + 1 < len(bounds) and read * 4 <= bounds[count] - bounds[0] + 4 * LARGE_RECORD:
        at, vector[1] = bounds[count], HEADER
        if read_at(descriptor, vector, vector_address, at, 0) != HEADER:
            break
        length = load64(scratch, 0)
        if masked_crc(scratch, 0, 8) != load32(scratch, 8):
            break
        if not 0 <= length <= min(longest, file_size - at - HEADER - FOOTER):
            break
        read += HEADER
        if length < LARGE_RECORD:
            vector[1] = length + FOOTER
            if read_at(descriptor, vector, vector_address, at + HEADER, 0) != length + FOOTER:
                break
            if masked_crc(scratch, 0, length) != load32(scratch, length):
                break
            read += length + FOOTER
        count += 1
        bounds[count] = at + HEADER + length + FOOTER
    return count, read
