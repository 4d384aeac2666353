"""Fills planned rows. A piece whose owner is negative is a record at fault, and becomes padding."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import copy
from recordfeed_engine.core.native.jit import (
    Bytes,
    Ints,
    MutableBytes,
    Table,
    brief_kernel,
    inline,
    kernel,
)
from recordfeed_engine.core.tensors.kernels import fill
from recordfeed_engine.order.draw_kernels import split_mix
from recordfeed_engine.order.reference_kernels import (
    EPOCH,
    FILE,
    FIRST,
    LENGTH,
    NUMBER,
    SOURCE,
    copy_row,
)


@inline
def _is_same_record(one: Ints, other: Ints) -> bool:
    differences = one[NUMBER] ^ other[NUMBER] | one[FILE] ^ other[FILE]
    return bool(differences | one[EPOCH] ^ other[EPOCH] | one[SOURCE] ^ other[SOURCE] == 0)


@brief_kernel
def distinct_records(pieces: Table, buckets: Ints, records: Table, owners: Ints) -> int:
    """Write each record once, as its earliest piece, and which of those each piece belongs to.

    `buckets` is room for a hash table: a power of two, and more than the pieces. Returns how many
    records there are.
    """
    buckets[:] = -1
    count, last = 0, len(buckets) - 1
    for row in range(len(pieces)):
        piece = pieces[row]
        file = split_mix(split_mix(piece[SOURCE], piece[EPOCH]), piece[FILE])
        bucket = split_mix(file, piece[NUMBER]) & last
        while buckets[bucket] >= 0 and not _is_same_record(records[buckets[bucket]], piece):
            bucket = (bucket + 1) & last
        is_new = buckets[bucket] < 0
        if is_new:
            buckets[bucket], count = count, count + 1
        owners[row] = owner = buckets[bucket]
        if is_new or piece[FIRST] < records[owner, FIRST]:
            copy_row(records, owner, pieces, row)
    return count


@kernel
def fill_rows(
    values: Bytes,
    starts: Ints,
    counts: Ints,
    pieces: Table,
    owners: Ints,
    splits: Ints,
    length: int,
    eos: Bytes,
    pad: Bytes,
    out: MutableBytes,
) -> None:
    """Record r has `counts[r]` values from `starts[r]` on, and then `eos`."""
    item = len(pad)
    for row in range(len(splits) - 1):
        to = row * length * item
        for piece in range(splits[row], splits[row + 1]):
            owner, end = owners[piece], to + pieces[piece, LENGTH] * item
            if owner < 0:
                fill(out, to, end, pad)
            else:
                first = min(pieces[piece, FIRST], counts[owner])
                size = min(counts[owner] - first, pieces[piece, LENGTH]) * item
                copy(out, to, values, (starts[owner] + first) * item, size)
                fill(out, to + size, end, eos)
            to = end
        fill(out, to, (row + 1) * length * item, pad)


@inline
def _add_segment(segments: Table, count: int, tokens: int, segment_id: int, owner: int) -> int:
    segments[0, count], segments[1, count], segments[2, count] = tokens, segment_id, owner
    return count + (tokens > 0)


@brief_kernel
def list_segments(
    pieces: Table, owners: Ints, splits: Ints, length: int, segments: Table, row_splits: Ints
) -> None:
    """Write each segment's length, its id and its owner into the three rows of `segments`.

    Padding has the id 0 and the owner -1. A segment with no tokens takes an id, but is left out.
    """
    count = row_splits[0] = 0
    for row in range(len(splits) - 1):
        rest, last_id = length, 0
        for piece in range(splits[row], splits[row + 1]):
            is_sound, tokens = int(owners[piece] >= 0), pieces[piece, LENGTH]
            last_id += is_sound
            count = _add_segment(segments, count, tokens, last_id * is_sound, owners[piece])
            rest -= tokens
        count = row_splits[row + 1] = _add_segment(segments, count, rest, 0, -1)
