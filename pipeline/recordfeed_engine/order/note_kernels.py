"""Sums up a window's records. Saved cursors depend on every detail here."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import wrapping_add
from recordfeed_engine.core.native.jit import Ints, Table, brief_kernel
from recordfeed_engine.order.draw_kernels import split_mix
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    CHECKSUM_MASK,
    DAMAGED,
    FILE,
    LENGTH,
    NUMBER,
)

# Small enough that a term times 16 bits of a place fits a word, with room to add another.
PRIME = (1 << 45) - 55


@brief_kernel
def sum_up(records: Table, sums: Ints) -> tuple[int, bool]:
    """Add each length times the k-th power of its place to `sums[k]`, modulo PRIME.

    Returns a checksum of the records and their lengths in order, and whether any is damaged.
    """
    checksum, has_damaged = 0, False
    for place in range(len(records)):
        identity = split_mix(records[place, FILE] << 17 | place, records[place, NUMBER])
        checksum = wrapping_add(checksum, split_mix(identity, records[place, LENGTH]))
        has_damaged |= records[place, ADDRESS] == DAMAGED
        term = records[place, LENGTH] % PRIME
        for power in range(len(sums)):
            sums[power] = (sums[power] + term) % PRIME
            high = term * (place >> 16) % PRIME if place >> 16 else 0
            term = ((high << 16) + term * (place & 0xFFFF)) % PRIME
    return checksum & CHECKSUM_MASK, has_damaged
