"""Finds TFRecord frames and checks both of their checksums.

A frame is a u64 length, the length's checksum, the payload and the payload's checksum.
"""

from __future__ import annotations

from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.intrinsics import load32, load64, prefetch
from recordfeed_engine.core.native.jit import Bytes, Ints, brief_kernel, kernel

HEADER, FOOTER = 12, 4
# Why a scan stopped.
INCOMPLETE, FULL, BAD_LENGTH, BAD_PAYLOAD = range(4)

_PREFETCH_DISTANCE = 4096


@kernel
def scan_frames(
    data: Bytes, at: int, longest: int, checks_payloads: bool, bounds: Ints
) -> tuple[int, int, int]:
    """Write where each sound frame starts, then where the last one ends, into `bounds`.

    Returns how many there are, why the scan stopped, and the payload length that the next
    frame declares (0 if its header is incomplete). A payload over `longest` stays INCOMPLETE.
    """
    count = 0
    bounds[0] = at
    while count + 1 < len(bounds):
        if at + HEADER > len(data):
            return count, INCOMPLETE, 0
        if masked_crc(data, at, at + 8) != load32(data, at + 8):
            return count, BAD_LENGTH, 0
        length = load64(data, at)
        if length < 0 or length > min(longest, len(data) - at - HEADER - FOOTER):
            return count, INCOMPLETE, length
        end = at + HEADER + length
        if length < _PREFETCH_DISTANCE:
            # Each header tells where the next is, so the CPU cannot guess them by itself.
            prefetch(data, at + _PREFETCH_DISTANCE, length + HEADER + FOOTER)
        if checks_payloads and masked_crc(data, at + HEADER, end) != load32(data, end):
            return count, BAD_PAYLOAD, length
        at = end + FOOTER
        count += 1
        bounds[count] = at
    return count, FULL, 0


@brief_kernel
def starts_with_frame(head: Bytes) -> bool:
    return len(head) >= HEADER and masked_crc(head, 0, 8) == load32(head, 8)


@kernel
def checksum(data: Bytes) -> int:
    return masked_crc(data, 0, len(data))
