"""Narrows integers, hashes values and looks strings up."""

from __future__ import annotations

from recordfeed_engine.core.native.farmhash import bucket_of, fingerprint, fingerprint_decimal
from recordfeed_engine.core.native.intrinsics import load8
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from recordfeed_engine.core.tensors.kernels import store_narrow

# A slot of a vocabulary's table. PLACE is UNKNOWN while it is empty.
HASH, PLACE, SLOT_COLUMNS = range(3)
UNKNOWN = -1


@kernel
def narrow(values: Bytes, size: int, lowest: int, out: MutableBytes) -> bool:
    """Keep 1, 2 or 4 bytes of each int64. Returns whether a type with this `lowest` holds all."""
    return store_narrow(values, 8, size, lowest, 0, out)


@kernel
def hash_strings(data: Bytes, starts: Ints, sizes: Ints, out: Ints) -> None:
    for index in range(len(out)):
        out[index] = fingerprint(data, starts[index], sizes[index])


@kernel
def hash_integers(values: Ints, scratch: MutableBytes, out: Ints) -> None:
    for index in range(len(out)):
        out[index] = fingerprint_decimal(values[index], scratch)


@kernel
def fill_unknown(hashes: Ints, buckets: int, first: int, places: Ints) -> None:
    """Give each UNKNOWN place its hash's bucket, counted from `first`."""
    for index in range(len(places)):
        if places[index] == UNKNOWN:
            places[index] = first + bucket_of(hashes[index], buckets)


@kernel
def insert_words(hashes: Ints, slots: Table) -> None:
    """`slots` has a power of two of rows, and more than there are words."""
    for place in range(len(hashes)):
        slot = hashes[place] & (len(slots) - 1)
        while slots[slot, PLACE] != UNKNOWN:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot, HASH], slots[slot, PLACE] = hashes[place], place


@inline
def _is_word(data: Bytes, at: int, size: int, words: Bytes, start: int, end: int) -> bool:
    if size != end - start:
        return False
    difference = 0
    for offset in range(size):
        difference |= load8(data, at + offset) ^ load8(words, start + offset)
    return difference == 0


@kernel
def find_words(
    data: Bytes,
    starts: Ints,
    sizes: Ints,
    hashes: Ints,
    slots: Table,
    words: Bytes,
    bounds: Ints,
    places: Ints,
) -> None:
    for index in range(len(places)):
        slot = hashes[index] & (len(slots) - 1)
        while slots[slot, PLACE] != UNKNOWN:
            start, end = bounds[slots[slot, PLACE]], bounds[slots[slot, PLACE] + 1]
            if slots[slot, HASH] == hashes[index] and _is_word(
                data, starts[index], sizes[index], words, start, end
            ):
                break
            slot = (slot + 1) & (len(slots) - 1)
        places[index] = slots[slot, PLACE]
