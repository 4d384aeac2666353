"""The members of an element, and the `dataset_spec.pb` that lists them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import DataLoss, InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import (
    DTYPE_NUMBERS,
    INT32,
    INT64,
    STRING,
    DType,
    dtype_named,
)
from recordfeed_engine.core.tensors.tensor_proto import shape_fields, shape_from_proto
from recordfeed_engine.core.tensors.types import Ragged, Shape, Sparse, Strings, Tensor, dtype_of
from recordfeed_engine.formats.snapshots.messages import SPEC_FILE, StructuredValue, parsed

Value = Tensor | Ragged | Sparse
Keys = tuple[str, ...]

VARIANT = DTYPE_NUMBERS["DT_VARIANT"]
_SPARSE_CLASS, _RAGGED_CLASS = 1, 3


@dataclass(frozen=True)
class Member:
    """One leaf of an element's structure: a dense, ragged or sparse tensor."""

    keys: Keys  # its path through the element's dicts and tuples
    kind: str  # dense, ragged or sparse
    dtype: DType
    shape: Shape | None  # -1 is a size that varies, and None a rank that does
    ragged_rank: int = 0
    splits: DType = INT64

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    @property
    def stored_dtype(self) -> int:
        return self.dtype.number if self.kind == "dense" else VARIANT

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else list(self.shape)
        return f"{self.kind} {self.dtype.name} {shape}"

    def widened(self, other: "Member") -> "Member":
        """Return this member with a shape that covers the other's shape too."""
        if self.shape == other.shape:
            return self
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return replace(self, shape=None)
        sizes = zip(self.shape, other.shape, strict=True)
        return replace(self, shape=tuple(own if own == size else -1 for own, size in sizes))

    def covers(self, other: "Member") -> bool:
        if replace(other, shape=self.shape) != self:
            return False
        if self.shape is None or other.shape is None:
            return self.shape is None
        return len(self.shape) == len(other.shape) and all(
            -1 in (own, size) or own == size
            for own, size in zip(self.shape, other.shape, strict=True)
        )

    def stacked(self) -> "Member":
        """Return the member that results from stacking several of these into a batch."""
        assert self.shape is not None
        if self.kind == "sparse":
            return replace(self, shape=(-1, *self.shape))
        varying = max((axis + 1 for axis, size in enumerate(self.shape) if size < 0), default=0)
        depth = self.ragged_rank + 1 if self.ragged_rank else varying
        kind = "ragged" if depth else "dense"
        return replace(self, kind=kind, shape=(-1, *self.shape), ragged_rank=depth)

    def empty(self) -> Value:
        """A value with no rows."""
        shape = (0, *(max(size, 0) for size in (self.shape or ())[self.ragged_rank + 1 :]))
        flat = (0,) if self.kind == "sparse" else shape
        values = Strings.of([], flat) if self.dtype is STRING else np.empty(flat, self.dtype.numpy)
        if self.kind == "sparse":
            return Sparse(np.empty((0, len(shape)), np.int64), values, np.array(shape, np.int64))
        splits = (np.zeros(1, self.splits.numpy),) * self.ragged_rank
        return Ragged(values, splits) if splits else values


def member_of(keys: Keys, value: Value) -> Member:
    if isinstance(value, Sparse):
        return Member(keys, "sparse", dtype_of(value.values), (-1,) * len(value.dense_shape))
    if isinstance(value, Ragged):
        depth, splits = len(value.row_splits), dtype_of(value.row_splits[0])
        shape = (-1,) * (depth + 1) + value.values.shape[1:]
        return Member(keys, "ragged", dtype_of(value.values), shape, depth, splits)
    return Member(keys, "dense", dtype_of(value), value.shape)


def unsupported(keys: Keys, kind: str) -> InvalidArgument:
    name = "/".join(keys)
    message = f"the member {quoted(name)} has the type {quoted(kind)}, which is not supported"
    return InvalidArgument(message, feature=name)


def dtype_numbered(keys: Keys, number: int) -> DType:
    try:
        return dtype_named(number)
    except InvalidArgument:
        names = (name for name, known in DTYPE_NUMBERS.items() if known == number)
        raise unsupported(keys, next(names, f"DataType {number}")) from None


def members_from_spec(spec: bytes) -> list[Member]:
    """Return the members that a `dataset_spec.pb` lists, in their stored order."""
    return list(_members(parsed(StructuredValue, spec, SPEC_FILE), ()))


def _members(value: Any, keys: Keys) -> Iterator[Member]:
    match kind := value.WhichOneof("kind"):
        case "dict_value":
            for pair in sorted(value.dict_value.fields, key=lambda pair: pair.key):
                yield from _members(pair.value, (*keys, pair.key))
        case "named_tuple_value":
            for pair in value.named_tuple_value.values:
                yield from _members(pair.value, (*keys, pair.key))
        case "tuple_value" | "list_value":
            for position, item in enumerate(getattr(value, kind).values):
                yield from _members(item, (*keys, str(position)))
        case "tensor_spec_value":
            keys, spec = keys or ("0",), value.tensor_spec_value
            yield Member(keys, "dense", dtype_numbered(keys, spec.dtype), _shape(spec.shape))
        case "type_spec_value":
            if value.type_spec_value.type_spec_class_name != "tf.NoneTensorSpec":
                yield _composite(value.type_spec_value, keys or ("0",))
        case "none_value":
            pass
        case _:
            raise DataLoss(f"{SPEC_FILE} does not describe tensors")


def _composite(spec: Any, keys: Keys) -> Member:
    state = spec.type_state.tuple_value.values
    if (spec.type_spec_class, len(state)) not in ((_SPARSE_CLASS, 2), (_RAGGED_CLASS, 4)):
        raise unsupported(keys, spec.type_spec_class_name or f"TypeSpec {spec.type_spec_class}")
    shape = _shape(state[0].tensor_shape_value)
    dtype = dtype_numbered(keys, state[1].tensor_dtype_value)
    if spec.type_spec_class == _SPARSE_CLASS:
        return Member(keys, "sparse", dtype, shape)
    depth, splits = state[2].int64_value, dtype_numbered(keys, state[3].tensor_dtype_value)
    if splits not in (INT32, INT64) or not 0 <= depth < (32 if shape is None else len(shape) or 1):
        raise DataLoss(f"{SPEC_FILE} describes the ragged member {quoted('/'.join(keys))} wrongly")
    return Member(keys, "ragged", dtype, shape, depth, splits)


def _shape(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(max(size, -1) for size in shape_from_proto(proto))


def spec_of(members: Sequence[Member]) -> bytes:
    """Return a `dataset_spec.pb` of nested dicts. The members must be sorted by their keys."""
    return bytes(StructuredValue(**_structure(members, 0)).SerializeToString())


def _structure(members: Sequence[Member], depth: int) -> dict[str, Any]:
    if len((member := members[0]).keys) > depth:
        groups = groupby(members, lambda member: member.keys[depth])
        fields = [
            {"key": key, "value": _structure(list(group), depth + 1)} for key, group in groups
        ]
        return {"dict_value": {"fields": fields}}
    shape = {"unknown_rank": True} if member.shape is None else shape_fields(member.shape)
    if member.kind == "dense":
        return {"tensor_spec_value": {"shape": shape, "dtype": member.dtype.number}}
    state: list[Any] = [{"tensor_shape_value": shape}, {"tensor_dtype_value": member.dtype.number}]
    if member.kind == "ragged":
        state += [{"int64_value": member.ragged_rank}, {"tensor_dtype_value": member.splits.number}]
    return {
        "type_spec_value": {
            "type_spec_class": _RAGGED_CLASS if member.kind == "ragged" else _SPARSE_CLASS,
            "type_spec_class_name": f"{member.kind.title()}TensorSpec",
            "type_state": {"tuple_value": {"values": state}},
        }
    }
