"""Finds each wanted feature in each record, whatever the order and length of the keys."""

from __future__ import annotations

import numpy as np

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    FIELD_1,
    FIELD_2,
    MISSING,
    cell_of,
    field,
)
from recordfeed_engine.core.native.intrinsics import (
    bit_length,
    cast_int,
    load8,
    load16,
    load32,
    load64,
    prefetch,
    shift_right,
    signed,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, Table, inline, kernel

# A bucket of the key table. LABEL is the key's size, doubled, plus 1 for a feature list.
HASH, LABEL, TEXT, KEY, BUCKET_COLUMNS = range(5)
_SPREAD = signed(0x9E3779B97F4A7C15)
_LONG = 8  # the size from which a key no longer fits in a word beside its label
_LONG_MARK = 1 << 62  # in the hash of every long key, and of no short one


@inline
def _hash(data: Bytes, at: int, size: int, label: int) -> int:
    """For a short key it is the label and the text themselves, which then need no comparing."""
    if size < _LONG:
        return load64(data, at) & (1 << 8 * size) - 1 | label << 56
    mixed = 0
    for word in range(at, at + size - 8, 8):
        mixed = wrapping_multiply(mixed ^ load64(data, word), _SPREAD)
        mixed ^= shift_right(mixed, 32)
    return mixed ^ load64(data, at + size - 8) | _LONG_MARK


@inline
def _same_text(data: Bytes, at: int, texts: Bytes, text: int, size: int) -> bool:
    difference = load64(data, at + size - 8) ^ load64(texts, text + size - 8)
    for word in range(0, size - 8, 8):
        difference |= load64(data, at + word) ^ load64(texts, text + word)
    return difference == 0


@inline
def _stored(buckets: Ints, bucket: int, column: int) -> int:
    """An index that may be negative would cost a test, and so would a table's unknown width."""
    return cast_int(buckets[np.uint64(bucket + column)])


@inline
def _bucket(buckets: Ints, texts: Bytes, data: Bytes, at: int, size: int, is_list: int) -> int:
    """Where the bucket that holds this key starts, or the empty one where it would go."""
    label, last = 2 * size + is_list, len(buckets) - BUCKET_COLUMNS
    hashed = _hash(data, at, size, label)
    bucket = shift_right(wrapping_multiply(hashed, _SPREAD), 64 - bit_length(last | 1)) & last
    while True:
        if _stored(buckets, bucket, HASH) == hashed and (
            size < _LONG
            or (
                _stored(buckets, bucket, LABEL) == label
                and _same_text(data, at, texts, _stored(buckets, bucket, TEXT), size)
            )
        ):
            return bucket
        if _stored(buckets, bucket, KEY) == MISSING:
            return bucket
        bucket = (bucket + BUCKET_COLUMNS) & last


@kernel
def insert_keys(buckets: Ints, texts: Bytes, bounds: Ints, is_list: Ints, first: int) -> None:
    """`first` is the column of the first key."""
    for key in range(len(is_list)):
        at, size = bounds[key], bounds[key + 1] - bounds[key]
        bucket = _bucket(buckets, texts, texts, at, size, is_list[key])
        buckets[bucket + LABEL] = label = 2 * size + is_list[key]
        buckets[bucket + HASH] = _hash(texts, at, size, label)
        buckets[bucket + TEXT], buckets[bucket + KEY] = at, first + key


@inline
def _entry(data: Bytes, at: int, end: int) -> tuple[int, int, int, int]:
    """Where a map entry's key starts and ends, where its value starts, and its end or BAD."""
    entry, stop = field(data, at, end, FIELD_1)
    if stop == BAD:
        return at, at, at, BAD
    key, key_end = field(data, entry, stop, FIELD_1)
    if key_end == BAD:  # an empty key may be left out
        key = key_end = entry
    if key_end == stop:  # and so may an empty value
        return key, key_end, stop, stop
    value, value_end = field(data, key_end, stop, FIELD_2)
    return key, key_end, value, stop if value_end == stop else BAD


@inline
def _note_cell(buckets: Ints, bucket: int, cell: int, cells: Ints) -> int:
    """Returns 1 if the bucket is empty, which means that its key was not asked for."""
    key = _stored(buckets, bucket, KEY)
    if key == MISSING:
        return 1
    cells[np.uint64(key)] = cell  # as in protobuf, the last entry wins
    return 0


@inline
def _index_short_entries(
    data: Bytes, at: int, end: int, is_list: int, buckets: Ints, texts: Bytes, cells: Ints
) -> tuple[int, int]:
    """Go on while all three lengths in an entry are single bytes, as in most entries.

    Returns where it stopped, and 1 if it met a key that is not in the table.
    """
    strangers = 0
    while at < end:
        size, key_size = load8(data, at + 1), load8(data, at + 3)
        stop, value = at + 2 + size, at + 6 + key_size
        if load32(data, at) & 0x80FF80FF != FIELD_1 | FIELD_1 << 16 or not value <= stop <= end:
            break
        if load16(data, value - 2) != FIELD_2 | (stop - value) << 8:
            break
        bucket = _bucket(buckets, texts, data, at + 4, key_size, is_list)
        strangers |= _note_cell(buckets, bucket, cell_of(value, stop), cells)
        at = stop
    return at, strangers


@inline
def _index_map(
    data: Bytes, at: int, end: int, is_list: int, buckets: Ints, texts: Bytes, cells: Ints
) -> int:
    """Returns 1 if some key is not in the table, BAD for an unusual entry, or else 0."""
    strangers = 0
    while True:
        at, met_strangers = _index_short_entries(data, at, end, is_list, buckets, texts, cells)
        strangers |= met_strangers
        if at >= end:
            return strangers
        key, key_end, value, at = _entry(data, at, end)
        if at == BAD:
            return BAD
        bucket = _bucket(buckets, texts, data, key, key_end - key, is_list)
        strangers |= _note_cell(buckets, bucket, cell_of(value, at), cells)


@kernel
def index_records(
    data: Bytes,
    bounds: Ints,
    sources: Ints,
    buckets: Ints,
    texts: Bytes,
    lists: bool,
    renames: Table,
    cells: Table,
    notes: Ints,
) -> int:
    """Fill a row of `cells` for each record, and return how many records are BAD.

    A record's note is BAD, 1 if it has keys that were not asked for, or 0. If `renames` has
    columns, the row for a record's source says which of its cells are copied to its first ones.
    """
    bad = 0
    for record in range(len(notes)):
        prefetch(data, bounds[record + 1], min(bounds[record + 1] - bounds[record], 1024))
        for key in range(cells.shape[1]):
            cells[record, key] = MISSING
        at, end, note = bounds[record], bounds[record + 1], 0
        while at < end and note != BAD:
            is_list = int(load8(data, at) == FIELD_2)
            start, at = field(data, at, end, FIELD_2 if is_list else FIELD_1)
            if at == BAD:
                note = BAD
            elif lists or not is_list:
                note = _index_map(data, start, at, is_list, buckets, texts, cells[record]) or note
        for key in range(renames.shape[1]):
            source = sources[record] if len(sources) else 0
            cells[record, key] = cells[record, renames[source, key]]
        notes[record] = note
        bad += note == BAD
    return bad
