"""One feature's values for many rows, checked and in the type that an Example stores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeAlias

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.types import Array, splits_of
from recordfeed_engine.files.writing.pieces import Pieces

Locate: TypeAlias = Callable[[int], str]
"""Names a row for a message, as in `row 7` or `'a.jsonl', line 8`."""

EXACT_IN_FLOAT32 = 2**24  # float32 holds every whole number up to this one


class Kind(Enum):
    """The three lists that a Feature may hold. Each value is the tag of that protobuf field."""

    string = b"\x0a"
    float32 = b"\x12"
    int64 = b"\x1a"


@dataclass(frozen=True)
class Rows:
    """Says which row each of a feature's items belongs to, while its nesting is taken apart.

    At first there is one item for each row. Then nulls are left out, and lists are replaced by
    their contents, until the items are numbers or strings.
    """

    key: str
    locate: Locate
    present: Array  # false for a row that lacks the feature
    splits: Ints  # row i has the items from splits[i] up to splits[i + 1]
    in_list: bool = False

    @classmethod
    def top(cls, key: object, count: int, locate: Locate) -> "Rows":
        rows = cls(str(key), locate, np.ones(count, bool), np.arange(count + 1))
        return rows.named(key)

    def named(self, name: object, outer: str = "") -> "Rows":
        if not isinstance(name, str) or any("\ud800" <= letter <= "\udfff" for letter in name):
            raise self.error(0, f"has the name {quoted(name)}, and a name must be Unicode text")
        return replace(self, key=outer + name)

    def field(self, name: object) -> "Rows":
        return self.named(name, f"{self.key}/")

    def without_nulls(self, is_valid: Array) -> "Rows":
        if self.in_list:
            reason = "has a null inside a list, which an Example cannot hold"
            raise self.error(int(is_valid.argmin()), reason)
        if len(is_valid) == len(self.present):  # no row has been left out yet
            return replace(self, present=is_valid, splits=splits_of(is_valid))
        splits = splits_of(is_valid)[self.splits]
        return replace(self, present=np.diff(splits) > 0, splits=splits)

    def flattened(self, lengths: Array) -> "Rows":
        """Each item was a list of that length. Inner lists must make a rectangle in each row."""
        if self.in_list:
            uneven = np.setdiff1d(np.flatnonzero(np.diff(lengths)) + 1, self.splits)
            if uneven.size:
                reason = (
                    "holds lists of differing lengths, which could not be told apart once flat; "
                    "give it to Writer.write in `sequence_features`"
                )
                raise self.error(int(uneven[0]), reason)
        return replace(self, splits=splits_of(lengths)[self.splits], in_list=True)

    def error(self, item: int, reason: str) -> InvalidArgument:
        row = int(np.searchsorted(self.splits[:-1], item, "right")) - 1
        message = f"{self.locate(max(row, 0))}: the feature {quoted(self.key)} {reason}"
        return InvalidArgument(message, feature=self.key)


@dataclass(frozen=True)
class Column:
    rows: Rows
    kind: Kind | None  # None if no value or type says what it is
    values: Array | Pieces
    has_fraction: bool = False
    altered: InvalidArgument | None = None  # for the first whole number that float32 would alter

    @classmethod
    def empty(cls, rows: Rows) -> "Column":
        return cls(rows, None, np.empty(0, np.int64))

    @classmethod
    def of_numbers(cls, rows: Rows, values: Array) -> "Column":
        if values.dtype.kind not in "biu":
            return cls._of_floats(rows, values)
        if values.dtype == np.uint64 and (is_past := values >= 1 << 63).any():
            raise past_int64(rows, item := int(is_past.argmax()), int(values[item]))
        return cls(rows, Kind.int64, np.require(values, np.int64, ["C", "A", "W"]))

    @classmethod
    def _of_floats(cls, rows: Rows, values: Array) -> "Column":
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.ascontiguousarray(values, "<f4")
            is_finite = np.isfinite(values)
            has_fraction = bool((is_finite & (np.trunc(values) != values)).any())
        if (is_past := is_finite & np.isinf(stored)).any():
            item = int(is_past.argmax())
            raise rows.error(item, f"is {values[item]}, which is past the range of float32")
        altered = None
        if not has_fraction and values.itemsize > stored.itemsize:
            # A number that is too large for any integer type is a measurement, and no id.
            is_altered = (stored != values) & (np.abs(values) <= 2.0**64)
            if is_altered.any():
                item = int(is_altered.argmax())
                reason = (
                    f"holds whole numbers, and float32 would make {int(values[item])} into "
                    f"{int(stored[item])}; convert it to int64, or to float32 if that does no harm"
                )
                altered = rows.error(item, reason)
        return cls(rows, Kind.float32, stored, has_fraction, altered)


def past_int64(rows: Rows, item: int, value: int) -> InvalidArgument:
    shown = value if value.bit_length() < 200 else f"an integer of {value.bit_length()} bits"
    return rows.error(item, f"is {shown}, which is past the range of int64")


def cannot_hold(rows: Rows, item: int, what: object) -> InvalidArgument:
    reason = f"is of the type {what}, which an Example cannot hold; convert it to numbers or text"
    return rows.error(item, reason)


class FeatureTypes:
    """What the records so far have stored under each key, which later records must agree with."""

    def __init__(self) -> None:
        self.kinds: dict[str, Kind] = {}
        self.with_fractions: set[str] = set()

    def check(self, columns: Iterable[Column]) -> list[InvalidArgument]:
        """Raise if a type has changed. Return the errors that only a later fraction would lift."""
        doubts, keys = [], set()
        for column in columns:
            key = column.rows.key
            if key in keys:
                raise column.rows.error(0, "is given twice")
            keys.add(key)
            earlier = self.kinds.get(key)
            if earlier and column.kind not in (earlier, None) and len(column.values):
                raise column.rows.error(0, changed_type(column.kind, earlier))
            if column.altered and key not in self.with_fractions:
                doubts.append(column.altered)
        return doubts

    def note(self, columns: Iterable[Column]) -> None:
        for column in columns:
            if column.kind and len(column.values):
                self.kinds[column.rows.key] = column.kind
            if column.has_fraction:
                self.with_fractions.add(column.rows.key)


def changed_type(now: Kind | None, earlier: Kind) -> str:
    hint = "; give floats throughout" if {now, earlier} == {Kind.int64, Kind.float32} else ""
    return f"is {now and now.name}, but was {earlier.name} before{hint}"
