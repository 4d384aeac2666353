"""Reads what a condition asks of each record, and compares and hashes strings where they lie.

A string is its span in an array of bytes: `start << 32 | size`.
"""

from __future__ import annotations

from recordfeed_engine.batch.parsing.protobuf_kernels import (
    BAD,
    BYTES_LIST,
    FIELD_1,
    FLOAT_LIST,
    INT64_LIST,
    cell_of,
    field,
    item_size,
    read_values,
    span_of,
)
from recordfeed_engine.core.native.farmhash import fingerprint, fingerprint_decimal
from recordfeed_engine.core.native.intrinsics import load8, load32, load64
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel

# The rows of a key's table: how many values or steps, the kind's tag, and the first value's bits.
COUNT, KIND, FIRST, FACTS = range(4)


@kernel
def read_facts(
    data: Bytes,
    cells: Table,
    key: int,
    is_list: bool,
    facts: Table,
    notes: Ints,
    item: MutableBytes,
) -> None:
    """Fill `facts`, which is zeroed, or note the record as BAD. `item` holds one value."""
    for record in range(len(cells)):
        cell = cells[record, key]
        at, end = span_of(cell)
        if cell < 0 or at == end or notes[record] == BAD:
            continue
        if is_list:
            count = 0
            while 0 <= at < end:
                _, at = field(data, at, end, FIELD_1)
                count = BAD if at == BAD else count + 1
        else:
            kind = load8(data, at)
            is_known = kind in (BYTES_LIST, FLOAT_LIST, INT64_LIST)
            count = read_values(data, cell, kind, item, 0, 1) if is_known else BAD
            if count > 0:
                facts[KIND, record] = kind
                facts[FIRST, record] = load32(item, 0) if kind == FLOAT_LIST else load64(item, 0)
        facts[COUNT, record] = count
        if count == BAD:
            notes[record] = BAD


@kernel
def read_all_values(
    data: Bytes, cells: Table, key: int, is_list: bool, kind: int, counts: Ints, out: MutableBytes
) -> None:
    """Count each record's values, and write as many as fit into `out`, end to end.

    A feature list's steps are joined. A record with another kind of value gets the count BAD, and
    is passed over by a later call with the same `counts`. So call it with an empty `out` to learn
    the size, and then again.
    """
    size, written = item_size(kind), 0
    for record in range(len(cells)):
        cell = cells[record, key]
        if cell < 0 or counts[record] == BAD:
            continue
        (at, end), count = span_of(cell), 0
        while at < end and count != BAD:
            start, at = field(data, at, end, FIELD_1) if is_list else (at, end)
            found = BAD
            if at != BAD:
                room = max(len(out) // size - written, 0)
                found = read_values(data, cell_of(start, at), kind, out, size * written, room)
            count = BAD if found == BAD else count + max(found, 0)
            written += max(found, 0)
        counts[record] = count


@inline
def _order(data: Bytes, span: int, other_data: Bytes, other_span: int) -> int:
    """Negative, zero or positive, as the first string sorts before, with or after the other."""
    (at, size), (other_at, other_size) = span_of(span), span_of(other_span)
    for index in range(min(size, other_size)):
        byte, other_byte = load8(data, at + index), load8(other_data, other_at + index)
        if byte != other_byte:
            return byte - other_byte
    return size - other_size


@kernel
def order_strings(data: Bytes, spans: Ints, other_data: Bytes, others: Ints, out: Ints) -> None:
    """A side with one span stands for the same string throughout."""
    for index in range(len(out)):
        span, other = spans[min(index, len(spans) - 1)], others[min(index, len(others) - 1)]
        out[index] = _order(data, span, other_data, other)


@kernel
def find_strings(data: Bytes, spans: Ints, member_data: Bytes, members: Ints, out: Ints) -> None:
    """Set `out`, which is zeroed, to 1 for each string that is among the sorted members."""
    for index in range(len(spans)):
        low, high = 0, len(members)
        while low < high and not out[index]:
            middle = (low + high) >> 1
            order = _order(data, spans[index], member_data, members[middle])
            low, high = (low, middle) if order < 0 else (middle + 1, high)
            out[index] = order == 0


@inline
def _holds(data: Bytes, span: int, part_data: Bytes, part_span: int) -> bool:
    """Whether the second string occurs in the first."""
    (start, size), (part_at, part_size) = span_of(span), span_of(part_span)
    for at in range(start, start + size - part_size + 1):
        same = 0
        while same < part_size and load8(data, at + same) == load8(part_data, part_at + same):
            same += 1
        if same == part_size:
            return True
    return False


@kernel
def find_substrings(data: Bytes, spans: Ints, part_data: Bytes, parts: Ints, out: Ints) -> None:
    """Set `out` to 1 for each string that holds its part. One part stands for all of them."""
    for index in range(len(spans)):
        out[index] = _holds(data, spans[index], part_data, parts[min(index, len(parts) - 1)])


@kernel
def hash_strings(data: Bytes, spans: Ints, out: Ints) -> None:
    for index in range(len(spans)):
        at, size = span_of(spans[index])
        out[index] = fingerprint(data, at, size)


@kernel
def hash_integers(values: Ints, scratch: MutableBytes, out: Ints) -> None:
    for index in range(len(values)):
        out[index] = fingerprint_decimal(values[index], scratch)
