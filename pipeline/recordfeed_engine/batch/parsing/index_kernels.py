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
    cast_int,
    load8,
    load64,
    prefetch,
    shift_right,
    signed,
    wrapping_multiply,
)
from recordfeed_engine.core.native.jit import Bytes, Ints, Table, brief_kernel, inline, kernel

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
    bucket = shift_right(wrapping_multiply(hashed ^ shift_right(hashed, 29), _SPREAD), 38) & last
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
def insert_keys(buckets: Ints, texts: Bytes, bounds: Ints, is_list: Ints) -> None:
    for key in range(len(is_list)):
        at, size = bounds[key], bounds[key + 1] - bounds[key]
        bucket = _bucket(buckets, texts, texts, at, size, is_list[key])
        buckets[bucket + LABEL] = label = 2 * size + is_list[key]
        buckets[bucket + HASH] = _hash(texts, at, size, label)
        buckets[bucket + TEXT], buckets[bucket + KEY] = at, key


@inline
def _entry(data: Bytes, at: int, end: int) -> tuple[int, int, int, int]:
    """Where a map entry's key starts and ends, where its value starts, and its end or BAD."""
    word = load64(data, at)
    size, key_end = (word >> 8) & 0xFF, at + 4 + ((word >> 24) & 0xFF)
    stop = at + 2 + size
    if (  # most entries are short enough for all three lengths to be single bytes
        word & 0x80FF80FF == FIELD_1 | FIELD_1 << 16
        and key_end + 2 <= stop <= end
        and load64(data, key_end) & 0xFFFF == FIELD_2 | (stop - key_end - 2) << 8
    ):
        return at + 4, key_end, key_end + 2, stop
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
def _index_map(
    data: Bytes, at: int, end: int, is_list: int, buckets: Ints, texts: Bytes, cells: Ints
) -> int:
    """Returns 1 if some key is not in the table, BAD for an unusual entry, or else 0."""
    strangers = 0
    while at < end:
        key, key_end, value, at = _entry(data, at, end)
        if at == BAD:
            return BAD
        wanted = _stored(buckets, _bucket(buckets, texts, data, key, key_end - key, is_list), KEY)
        if wanted == MISSING:
            strangers = 1
        else:
            cells[np.uint64(wanted)] = cell_of(value, at)  # as in protobuf, the last entry wins
    return strangers


@kernel
def index_records(
    data: Bytes, bounds: Ints, buckets: Ints, texts: Bytes, lists: bool, cells: Table, notes: Ints
) -> int:
    """Fill a row of `cells` for each record, and return how many records are BAD.

    A record's note is BAD, 1 if it has keys that were not asked for, or 0.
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
        notes[record] = note
        bad += note == BAD
    return bad


@brief_kernel
def index_few_records(
    data: Bytes, bounds: Ints, buckets: Ints, texts: Bytes, lists: bool, cells: Table, notes: Ints
) -> int:
    return index_records(data, bounds, buckets, texts, lists, cells, notes)
