"""Finds each wanted feature in each record, whatever the order and length of the keys."""

from __future__ import annotations

from pipeline.native.intrinsics import load8, load64, shift_right, signed, wrapping_multiply
from pipeline.native.jit import Bytes, Ints, Table, inline, kernel
from pipeline.parsing.wire_kernels import (
    BAD,
    FIELD_1,
    FIELD_2,
    MISSING,
    cell_of,
    field,
    first_bytes,
)

# A bucket of the key table. LABEL is the key's size, doubled, plus 1 for a feature list.
HASH, LABEL, TEXT, KEY, BUCKET_COLUMNS = range(5)
_SPREAD = signed(0x9E3779B97F4A7C15)


@inline
def _hash(data: Bytes, at: int, size: int) -> int:
    """For up to eight bytes it is the text itself, which then needs no comparing."""
    if size <= 8:
        return first_bytes(load64(data, at), size) if size else 0
    mixed = 0
    for word in range(at, at + size - 8, 8):
        mixed = wrapping_multiply(mixed ^ load64(data, word), _SPREAD)
        mixed ^= shift_right(mixed, 32)
    return mixed ^ load64(data, at + size - 8)


@inline
def _same_text(data: Bytes, at: int, texts: Bytes, text: int, size: int) -> bool:
    """Given equal hashes, the last word is equal if those before it are."""
    difference = 0
    for word in range(0, size - 8, 8):
        difference |= load64(data, at + word) ^ load64(texts, text + word)
    return difference == 0


@inline
def _bucket(buckets: Table, texts: Bytes, data: Bytes, at: int, size: int, is_list: int) -> int:
    """The bucket that holds this key, or the empty one where it would go."""
    hashed = _hash(data, at, size)
    spread = wrapping_multiply(hashed ^ shift_right(hashed, 29), _SPREAD)
    bucket = shift_right(spread, 40) & (len(buckets) - 1)
    while buckets[bucket, KEY] != MISSING and not (
        buckets[bucket, HASH] == hashed
        and buckets[bucket, LABEL] == 2 * size + is_list
        and _same_text(data, at, texts, buckets[bucket, TEXT], size)
    ):
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@kernel
def insert_keys(buckets: Table, texts: Bytes, bounds: Ints, is_list: Ints) -> None:
    for key in range(len(is_list)):
        at, size = bounds[key], bounds[key + 1] - bounds[key]
        bucket = _bucket(buckets, texts, texts, at, size, is_list[key])
        buckets[bucket, HASH] = _hash(texts, at, size)
        buckets[bucket, LABEL] = 2 * size + is_list[key]
        buckets[bucket, TEXT], buckets[bucket, KEY] = at, key


@inline
def _index_map(
    data: Bytes, at: int, end: int, is_list: int, buckets: Table, texts: Bytes, cells: Ints
) -> int:
    """Returns 1 if some key is not in the table, BAD for an unusual entry, or else 0."""
    strangers = 0
    while at < end:
        entry, at = field(data, at, end, FIELD_1)
        if at == BAD:
            return BAD
        key, key_end = field(data, entry, at, FIELD_1)
        if key_end == BAD:  # an empty key may be left out
            key = key_end = entry
        value, value_end = field(data, key_end, at, FIELD_2)
        if value_end != at:
            if key_end != at:
                return BAD
            value = at  # and so may an empty value
        wanted = buckets[_bucket(buckets, texts, data, key, key_end - key, is_list), KEY]
        if wanted == MISSING:
            strangers = 1
        else:
            cells[wanted] = cell_of(value, at)  # as in protobuf, the last entry wins
    return strangers


@kernel
def index_records(
    data: Bytes, bounds: Ints, buckets: Table, texts: Bytes, lists: bool, cells: Table, notes: Ints
) -> int:
    """Fill a row of `cells` for each record, and return how many records are BAD.

    A record's note is BAD, 1 if it has keys that were not asked for, or 0.
    """
    bad = 0
    for record in range(len(notes)):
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
