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
    field,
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


@kernel
def hash_strings(data: Bytes, spans: Ints, out: Ints) -> None:
    for index in range(len(spans)):
        at, size = span_of(spans[index])
        out[index] = fingerprint(data, at, size)


@kernel
def hash_integers(values: Ints, scratch: MutableBytes, out: Ints) -> None:
    for index in range(len(values)):
        out[index] = fingerprint_decimal(values[index], scratch)
