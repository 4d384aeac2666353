"""Serializes Examples: many at once from columns, or one at a time from Python's values.

Both ways give the bytes of protobuf's own deterministic form, in which keys are sorted.
"""

import array
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.writing import kernels
from recordfeed_engine.files.writing.columns import (
    EXACT_IN_FLOAT32,
    Column,
    FeatureTypes,
    Kind,
    Locate,
    Rows,
)
from recordfeed_engine.files.writing.from_python import is_column, take_apart
from recordfeed_engine.files.writing.pieces import Pieces, read_only

_FIRST, _SECOND = bytes([kernels.FIRST]), bytes([kernels.SECOND])
_BYTES_AT_ONCE = 4 * MIB  # so that a large table is never copied whole
_pack_float = struct.Struct("<f").pack


def serialize_columns(columns: Sequence[Column], count: int) -> Iterator[Pieces]:
    """Yield the Examples of `count` rows, some thousands at a time."""
    columns = sorted(columns, key=lambda column: column.rows.key)
    weights = 32 * len(columns) * np.arange(count + 1)  # roughly the bytes before each row
    for column in columns:
        values, splits = column.values, column.rows.splits
        weights += values.bounds[splits] if isinstance(values, Pieces) else 4 * splits
    cuts = np.flatnonzero(np.diff(weights[:-1] // _BYTES_AT_ONCE)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), count]):
        yield _entries(columns, start, stop).as_fields(_FIRST)


def _entries(columns: Sequence[Column], start: int, stop: int) -> Pieces:
    """Return each of these rows' entries in the map of features, end to end."""
    sizes, arguments = np.zeros(stop - start, np.int64), []
    for column in columns:
        values = _values(column, column.rows.splits[start : stop + 1])
        present = read_only(column.rows.present[start:stop])
        key, kind = read_only(column.rows.key.encode()), column.kind.value[0] if column.kind else 0
        kernels.add_entry_sizes(values.bounds, present, key, kind, sizes)
        arguments.append((values.data, values.bounds, present, key, kind))
    bounds = splits_of(sizes)
    out, places = np.empty(bounds[-1], np.uint8), bounds.copy()
    for each in arguments:
        kernels.write_entries(*each, out, places)
    return Pieces(read_only(out), bounds)


def _values(column: Column, splits: Ints) -> Pieces:
    """Encode the values between each two splits: numbers end to end, and strings as fields."""
    values = column.values
    if isinstance(values, Pieces):
        return values.between(splits[0], splits[-1]).as_fields(_FIRST).grouped(splits - splits[0])
    if column.kind is Kind.int64:
        return Pieces.of_varints(values, splits)
    return Pieces(read_only(values), 4 * splits)


class RecordSerializer:
    """Serializes one record at a time, and holds it to the types of the records before it."""

    def __init__(self) -> None:
        self.types = FeatureTypes()
        self.list_types = FeatureTypes()  # of a SequenceExample's feature lists

    def serialize(
        self, features: Mapping[str, Any], lists: Mapping[str, Any] | None, locate: Locate
    ) -> bytes:
        entries: list[tuple[str, bytes]] = []
        columns: list[Column] = []
        for key, value in _items(features, "a record"):
            if value is None:
                continue
            if entry := self._familiar_entry(key, value):
                entries.append((key, entry))
            else:
                columns += take_apart(Rows.top(key, 1, locate), [value])
        step_columns = [] if lists is None else list(_step_columns(lists, locate))
        if columns or step_columns:
            familiar = [Column.empty(Rows.top(key, 1, locate)) for key, _ in entries if "/" in key]
            doubts = self.types.check(columns + familiar) + self.list_types.check(step_columns)
            if doubts:
                raise doubts[0]
            self.types.note(columns)
            self.list_types.note(step_columns)
            for column in columns:
                typed = with_known_kind(column, self.types)
                entries.append((column.rows.key, _entries([typed], 0, 1)[0]))
        record = _map_field(_FIRST, entries)
        if lists is not None:
            record += _map_field(_SECOND, list(map(self._list_entry, step_columns)))
        return record

    def _familiar_entry(self, key: str, value: Any) -> bytes | None:
        """The quick way, for a plain value of the type that its key has had before.

        It gives None for all else, and so leaves every check and error to the columns.
        """
        kind, given = self.types.kinds.get(key), type(value)
        if given is list and len(value) == 1:
            value = value[0]
            given = type(value)
        if kind is Kind.int64:
            packed = _varint(value) if given is int and 0 <= value < 1 << 63 else _varints(value)
        elif kind is Kind.float32:
            is_safe = given is float and abs(value) <= EXACT_IN_FLOAT32
            is_familiar = is_safe and (key in self.types.with_fractions or value.is_integer())
            packed = _pack_float(value) if is_familiar else None
        elif kind is Kind.string and given is bytes:
            packed = value
        elif kind is Kind.string and given is str:
            try:
                packed = value.encode()
            except UnicodeEncodeError:
                return None
        else:
            return None
        return _entry_start(key, kind._value_, len(packed)) + packed if packed else None

    def _list_entry(self, column: Column) -> tuple[str, bytes]:
        column = with_known_kind(column, self.list_types)
        steps = _values(column, column.rows.splits)
        if column.kind is not Kind.string:
            steps = steps.as_fields(_FIRST, omit_empty=True)
        if column.kind is not None:
            steps = steps.as_fields(column.kind.value)
        entry = _field(_key_field(column.rows.key), bytes(steps.as_fields(_FIRST).whole))
        return column.rows.key, _field(_FIRST, entry)


def with_known_kind(column: Column, types: FeatureTypes) -> Column:
    """An empty list is stored with the type that its feature has had so far, or with none.

    Its own type tells nothing: `np.array([])` is of floats, even among arrays of token ids.
    """
    kind = types.kinds.get(column.rows.key)
    if kind is column.kind:
        return column
    return Column(column.rows, kind, Pieces.of([]) if kind is Kind.string else np.empty(0, int))


def _items(features: Mapping[str, Any], what: str) -> Any:
    if not hasattr(features, "items"):
        raise InvalidArgument(f"{what} is a dict of features, not {type(features).__name__}")
    return features.items()


def _step_columns(lists: Mapping[str, Any], locate: Locate, outer: str = "") -> Iterator[Column]:
    """Each step of a feature list is treated as a row."""
    for name, steps in _items(lists, "`sequence_features`"):
        name = f"{outer}{name}" if outer else name
        if isinstance(steps, Mapping):
            yield from _step_columns(steps, locate, f"{name}/")
        elif is_column(steps):
            rows = Rows.top(name, len(steps), lambda step: f"{locate(0)}, step {step}")
            yield from take_apart(rows, steps)
        elif steps is not None:
            message = f"{locate(0)}: the feature list {quoted(name)} must be a list of steps"
            raise InvalidArgument(message, feature=name)


def _varints(value: Any) -> bytes | None:
    """Encode a list of integers, or an array of a type that int64 holds."""
    if type(value) is list:
        with suppress(TypeError, OverflowError):
            value = np.frombuffer(array.array("q", value), np.int64)
    if not (type(value) is np.ndarray or isinstance(value, np.integer)):
        return None
    if value.dtype.kind not in "biu" or value.dtype == np.uint64:
        return None
    values = np.array(value, np.int64, order="C").reshape(-1)
    return Pieces.of_varints(values, np.array([0, len(values)]))[0]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(tag: bytes, contents: bytes) -> bytes:
    return tag + _varint(len(contents)) + contents


def _key_field(key: str) -> bytes:
    """Return a map entry's key, followed by the tag of its value."""
    return _field(_FIRST, key.encode()) + _SECOND


def _map_field(tag: bytes, entries: list[tuple[str, bytes]]) -> bytes:
    return _field(tag, b"".join([entry for _, entry in sorted(entries)]))


@lru_cache(maxsize=1 << 14)
def _entry_start(key: str, kind_tag: bytes, size: int) -> bytes:
    """Return all of a feature's entry that comes before its `size` bytes of values."""
    start = b""
    for tag in (_FIRST, kind_tag, _key_field(key), _FIRST):
        start = tag + _varint(len(start) + size) + start
    return start
