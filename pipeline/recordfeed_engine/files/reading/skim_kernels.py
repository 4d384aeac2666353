"""Finds the frames of a local file one by one, and keeps none of their bytes."""

from __future__ import annotations

from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.files import read_at
from recordfeed_engine.core.native.foreign import address_of
from recordfeed_engine.core.native.intrinsics import load32, load64
from recordfeed_engine.core.native.jit import Ints, MutableBytes, inline, kernel
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER

LARGE_RECORD = 1 << 15  # from this size on, a read of its own costs little beside its bytes
_SMALL_RECORDS_FORGIVEN = 4


@inline
def _read(descriptor: int, offset: int, size: int, scratch: MutableBytes, vector: Ints) -> bool:
    vector[0], vector[1] = address_of(scratch), size
    return size <= len(scratch) and read_at(descriptor, vector, offset, 0) == size


@kernel
def skim_frames(
    descriptor: int,
    file_size: int,
    longest: int,
    checked_below: int,
    most_read: int,
    scratch: MutableBytes,
    vector: Ints,
    bounds: Ints,
) -> tuple[int, int]:
    """From `bounds[0]` on, write where each frame ends. Returns the frames, and the bytes read.

    Payloads shorter than `checked_below` are read into `scratch` and checked. It stops before
    anything irregular, and once the records prove to be small on average.
    """
    count = read = 0
    while count + 1 < len(bounds) and read < most_read:
        at = bounds[count]
        if at - bounds[0] < (count - _SMALL_RECORDS_FORGIVEN) * LARGE_RECORD:
            break
        if not _read(descriptor, at, HEADER, scratch, vector):
            break
        length = load64(scratch, 0)
        if masked_crc(scratch, 0, 8) != load32(scratch, 8):
            break
        if not 0 <= length <= min(longest, file_size - at - HEADER - FOOTER):
            break
        read += HEADER
        if length < checked_below:
            if not _read(descriptor, at + HEADER, length + FOOTER, scratch, vector):
                break
            if masked_crc(scratch, 0, length) != load32(scratch, length):
                break
            read += length + FOOTER
        count += 1
        bounds[count] = at + HEADER + length + FOOTER
    return count, read
