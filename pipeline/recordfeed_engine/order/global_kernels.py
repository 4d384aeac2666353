"""The global order. Saved cursors depend on every detail here."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.core.native.intrinsics import (
    bit_length,
    bytes_at,
    cast_int,
    load32,
    load64,
    prefetch,
)
from recordfeed_engine.core.native.jit import Ints, Table, inline, kernel
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.order.draw_kernels import split_mix
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    EPOCH,
    FILE,
    FIRST,
    LENGTH,
    NUMBER,
    OFFSET,
    SIZE,
    SOURCE,
)

# A part of a file: the file, its first record, and the addresses of the file's index, which are
# each record's size, the offset of every so many records, and each one's length or else 0.
PART_FILE, PART_FIRST, SIZES, ANCHORS, LENGTHS, PART_COLUMNS = range(6)
RECORDS_PER_ANCHOR = 64
# In place of a length.
NOT_CHOSEN, UNREADABLE = -1, -2

_ROUNDS, _FEWEST_BITS = 8, 8
_AHEAD = 64


@inline
def _scrambled(place: int, count: int, key: int) -> int:
    """A Feistel network over as many bits as `count` needs."""
    bits = max(bit_length(count - 1), _FEWEST_BITS)
    low_bits = bits // 2
    for round_number in range(_ROUNDS):
        high_bits = bits - low_bits
        high, low = place >> low_bits, place & (1 << low_bits) - 1
        mixed = high ^ split_mix(key, low * _ROUNDS + round_number) & (1 << high_bits) - 1
        place, low_bits = low << high_bits | mixed, high_bits
    return place


@inline
def _within_count(place: int, count: int, key: int) -> int:
    while place >= count:
        place = _scrambled(place, count, key)
    return place


@inline
def permuted(place: int, count: int, key: int) -> int:
    """The network is applied again for as long as the result is not below `count`."""
    return _within_count(_scrambled(place, count, key), count, key)


@inline
def part_of(starts: Ints, record: int) -> int:
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if starts[middle] <= record else (low, middle)
    return low


@inline
def _permute_ahead(parts: Table, starts: Ints, key: int, place: int, records: Ints) -> None:
    """`permuted` for many places, in separate loops, so that the CPU can overlap their work."""
    count = starts[-1]
    for index in range(len(records)):
        records[index] = _scrambled(place + index, count, key)
    for index in range(len(records)):
        records[index] = _within_count(records[index], count, key)
    for record in records:
        part = part_of(starts, record)
        anchor = (parts[part, PART_FIRST] + record - starts[part]) // RECORDS_PER_ANCHOR
        sizes = bytes_at(parts[part, SIZES], 0)
        prefetch(sizes, 4 * RECORDS_PER_ANCHOR * anchor, 4 * RECORDS_PER_ANCHOR)
        prefetch(bytes_at(parts[part, ANCHORS], 0), 8 * anchor, 1)


@kernel
def refer_to_permuted(
    parts: Table,
    starts: Ints,
    length_bytes: int,
    key: int,
    source: int,
    epoch: int,
    place: int,
    stop: int,
    out: Table,
    places: Ints,
) -> tuple[int, int]:
    """Refer to the chosen records from `place` on, and note in `places` the place after each.

    `starts` counts the records before each part, and then all. An unreadable record is the last
    one written. Returns how many were, and the place reached.
    """
    given = next_ahead = end_ahead = 0
    while place < stop and given < len(out):
        if next_ahead == end_ahead:  # the unwritten rest of `places` holds the coming records
            next_ahead, end_ahead = given, min(given + min(_AHEAD, stop - place), len(out))
            _permute_ahead(parts, starts, key, place, places[next_ahead:end_ahead])
        record = places[next_ahead]
        place, next_ahead = place + 1, next_ahead + 1
        part = part_of(starts, record)
        number, length = parts[part, PART_FIRST] + record - starts[part], 0
        if parts[part, LENGTHS] and length_bytes == 8:
            length = load64(bytes_at(parts[part, LENGTHS] + 8 * number, 8), 0)
        elif parts[part, LENGTHS]:
            length = cast_int(np.int32(load32(bytes_at(parts[part, LENGTHS] + 4 * number, 4), 0)))
        if length == NOT_CHOSEN:
            continue
        anchor, since = divmod(number, RECORDS_PER_ANCHOR)
        offset = load64(bytes_at(parts[part, ANCHORS] + 8 * anchor, 8), 0)
        sizes = bytes_at(parts[part, SIZES] + 4 * (number - since), 4 * since + 4)
        for earlier in range(since):
            offset += HEADER + load32(sizes, 4 * earlier) + FOOTER
        out[given, ADDRESS] = out[given, FIRST] = 0
        out[given, SOURCE], out[given, EPOCH], out[given, FILE] = (
            source,
            epoch,
            parts[part, PART_FILE],
        )
        out[given, NUMBER], out[given, OFFSET] = number, offset
        out[given, SIZE], out[given, LENGTH] = load32(sizes, 4 * since), length
        places[given] = place
        given += 1
        if length == UNREADABLE:
            break
    return given, place
