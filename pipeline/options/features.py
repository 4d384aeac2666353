"""Feature specs: the friendly way to say what to parse."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, GetPydanticSchema, ValidationInfo, WrapValidator

from pipeline.options.attr import Context, resolve, unwrap
from pipeline.options.base import (
    Attr,
    BoundOptions,
    Dimensions,
    Options,
    Positive,
    Text,
    Type,
    carried,
    choice,
)
from pipeline.parsing.columns import KIND_TAGS, MOST_DECODED_DIMENSIONS, Column, Decode
from pipeline.runtime.errors import Error, InvalidArgument, quoted
from pipeline.runtime.limits import Limits
from pipeline.tensors.dtypes import FLOAT32, STRING, DType
from pipeline.tensors.literal import tensor_from_lists, tensor_from_object
from pipeline.tensors.proto import declared_bytes
from pipeline.tensors.types import Shape, Strings, Tensor, dtype_of

Kind = Annotated[
    Literal["dense", "ragged", "sparse", "padded"], choice("dense", "ragged", "sparse", "padded")
]
VALUE_KINDS = ("s", "i", "f", "tensor", "list.s", "list.i", "list.f")


def tensor_of(value: Any, dtype: DType, context: Context) -> Tensor:
    """A default, from any spelling."""
    if isinstance(value, dict) and "values" in value:
        value = tensor_from_object({"dtype": dtype.name} | value, context.admit)
    if not isinstance(value, np.ndarray | Strings):
        return tensor_from_lists(value, dtype)
    if dtype_of(value) is not dtype:
        raise InvalidArgument(f"the default is {dtype_of(value).name}, not {dtype.name}")
    return value


def broadcast(default: Tensor, shape: Shape, context: Context) -> Tensor:
    context.admit(declared_bytes(shape, 8 + default.nbytes) if default.size == 1 else 0)
    if default.size == 1:
        return default.reshape((1,))[np.zeros(shape, np.int64).reshape(-1)].reshape(shape)
    if default.shape in (shape, (int(np.prod(shape)),)):
        return default.reshape(shape)
    raise InvalidArgument(f"the default has the shape {list(default.shape)}, not {list(shape)}")


class DecodeSpec(Options):
    raw: Type | None = Field(None, description="The string is this type's little-endian bytes.")
    tensor: Type | None = Field(None, description="The string is a TensorProto of this type.")
    shape: Dimensions | None = Field(None, description="Of one decoded string.")

    def decode(self) -> Decode:
        dtype = self.raw or self.tensor
        if dtype is None or (self.raw and self.tensor) or dtype is STRING:
            raise InvalidArgument("decode takes a numeric type under exactly one of raw and tensor")
        if self.shape and self.shape.count(-1) > 1:
            raise InvalidArgument("decode's shape may leave only one size unknown")
        if self.shape and len(self.shape) > MOST_DECODED_DIMENSIONS:
            raise InvalidArgument(f"decode's shape has over {MOST_DECODED_DIMENSIONS} dimensions")
        return Decode("raw" if self.raw else "tensor", dtype, self.shape)


class FeatureSpec(Options):
    dtype: Type = Field(description="`int64`, `float32` or `string`, as stored.")
    kind: Kind = Field("dense", description="`dense`, `ragged`, `sparse` or `padded`.")
    shape: Dimensions = Field((), description="Of one record's value, or of one row or step.")
    length: Positive | None = Field(None, description="Pad or cut padded output to this length.")
    default: Annotated[Any, Attr(*VALUE_KINDS)] = Field(
        None, description="For a missing value and for padding. A scalar is broadcast."
    )
    key: Text | None = Field(None, description="The stored key, if it is not the output's name.")
    decode: DecodeSpec | None = Field(None, description="Turns each string into numbers.")
    cast: Type | None = Field(None, description="The numeric type to deliver.")

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        given = resolve(given, context)
        if not isinstance(given, dict) or given.keys() in ({"s"}, {"type"}):
            given = {"dtype": unwrap(given, ("type", "s"), context)}
        return super().prepare(given, context)

    def column(self, name: str, is_list: bool, context: Context) -> Column:
        padded = self.kind == "padded" or (is_list and self.kind == "dense")
        for wrong, problem in (
            (self.dtype not in KIND_TAGS, "records hold only int64, float32 and string; see cast"),
            (-1 in self.shape, "a shape is fully known; for a varying length use padded or ragged"),
            (0 in self.shape, "a shape has no size of 0"),
            (self.length and not padded, "length applies only to padded output"),
            (
                self.default is not None and self.kind in ("ragged", "sparse"),
                "a missing ragged or sparse feature is an empty row, and takes no default",
            ),
            (
                self.kind == "sparse" and (self.shape or self.decode),
                "sparse takes no shape or decode",
            ),
            (self.decode and self.dtype is not STRING, "decode applies only to strings"),
            (self.cast is STRING, "cast takes a numeric type"),
            (
                self.cast and self.dtype is STRING and not self.decode,
                "a string needs decode before cast",
            ),
        ):
            if wrong:
                raise InvalidArgument(problem)
        if self.length:
            size = declared_bytes((self.length, *self.shape), 4 if self.dtype is FLOAT32 else 8)
            context.limits.check("max_tensor_bytes", size, "bytes in one padded row")
        default = None
        if self.default is not None:
            default = broadcast(tensor_of(self.default, self.dtype, context), self.shape, context)
        elif self.kind != "dense" or is_list:
            context.admit(declared_bytes(self.shape))  # a row of padding is prepared
        return Column(
            name=name,
            key=(name if self.key is None else self.key).encode(),
            dtype=self.dtype,
            kind=self.kind,
            is_list=is_list,
            shape=self.shape,
            default=default,
            length=self.length,
            decode=self.decode.decode() if self.decode else None,
            cast=self.cast,
        )


def _specs(given: Any, context: Context) -> Any:
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",")] if given.strip() != "auto" else "auto"
    if given == "auto":
        return Inferred(None)
    if isinstance(given, list | dict):
        context.limits.check("max_features", len(given), "features asked for")
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        return Inferred(tuple(dict.fromkeys(given))) if given else {}
    if not isinstance(given, dict):
        raise InvalidArgument('it is "auto", a list of names, or a map from names to specs')
    return given


class Inferred:
    """Specs to be inferred from the data: for these names, or for all that are found."""

    def __init__(self, names: tuple[str, ...] | None) -> None:
        self.names = names


def _specs_or_inferred(given: Any, handler: Any, info: ValidationInfo) -> Any:
    specs = carried(_specs)(given, info)
    return specs if isinstance(specs, Inferred) else handler(specs)


SpecsInput = Literal["auto"] | list[str] | dict[str, str | FeatureSpec]
Specs = Annotated[
    Any,
    GetPydanticSchema(lambda _, handler: handler(dict[str, FeatureSpec])),
    WrapValidator(_specs_or_inferred, json_schema_input_type=SpecsInput),
]
"""Holds either `Inferred` or a map from names to FeatureSpec."""


class FeatureOptions(BoundOptions):
    features: Specs = Field(
        default={}, description='What to parse: `"auto"`, a list of names, or a map of specs.'
    )
    sequence_features: Specs = Field(
        default={}, description="The same for a SequenceExample's feature lists."
    )

    @property
    def needs_inference(self) -> bool:
        return isinstance(self.features, Inferred) or isinstance(self.sequence_features, Inferred)


def columns_of(
    features: Mapping[str, FeatureSpec], lists: Mapping[str, FeatureSpec], limits: Limits
) -> list[Column]:
    limits.check("max_features", len(features) + len(lists), "features asked for")
    columns, context = [], Context(limits)
    for option, specs in (("features", features), ("sequence_features", lists)):
        for name, spec in specs.items():
            try:
                columns.append(spec.column(name, option != "features", context))
            except Error as error:
                message = f"{option} {quoted(name)}: {error.message}"
                raise type(error)(message, option=option, feature=name, **error.details) from None
    check_names(columns)
    return columns


def check_names(columns: Sequence[Column]) -> None:
    """Refuse outputs that would share a name, or whose flat parts would, as `a` and `a:values`."""
    flat_names = Counter(["__metadata__"])
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InvalidArgument(
                f"two outputs are named {quoted(name)}; rename one and give it a `key`",
                feature=name,
            )
    for column in columns:
        flat_names.update(column.flat_names())
    for name, count in flat_names.items():
        if count > 1:
            raise InvalidArgument(f"the output name {quoted(name)} collides with another's part")
