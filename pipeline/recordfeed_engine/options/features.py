"""Feature specs: the friendly way to say what to parse."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, GetPydanticSchema, PrivateAttr, ValidationInfo, WrapValidator

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.decoding.lookup import Lookup
from recordfeed_engine.batch.decoding.text import TextType
from recordfeed_engine.batch.decoding.values import BadValues, Spans
from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.dtypes import FLOAT32, STRING, DType
from recordfeed_engine.core.tensors.literal import tensor_from_lists, tensor_from_object
from recordfeed_engine.core.tensors.tensor_proto import declared_bytes
from recordfeed_engine.core.tensors.types import Shape, Strings, Tensor, dtype_of
from recordfeed_engine.options.attr import Context, resolve, unwrap
from recordfeed_engine.options.base import (
    INT64_MAX,
    Attr,
    BoundOptions,
    Dimensions,
    Options,
    Positive,
    Text,
    Type,
    carried,
    choice,
    integer,
)
from recordfeed_engine.options.decode import DecodeSpec, refuse

Kind = Annotated[
    Literal["dense", "ragged", "sparse", "padded"], choice("dense", "ragged", "sparse", "padded")
]
VALUE_KINDS = ("s", "i", "f", "tensor", "list.s", "list.i", "list.f")
_Keys = Annotated[list[str], Attr("list.s")]
_MOST_BUCKETS = INT64_MAX - (1 << 32)  # which leaves room for a vocabulary's places before them
_MOST_LEVELS = 16
_MOST_PARTS = 255  # since a join's parts are numbered in a uint8


def tensor_of(value: Any, dtype: DType, context: Context, what: str = "default") -> Tensor:
    """Read a tensor of this type, whether it is spelled as lists, an object or an AttrValue."""
    if isinstance(value, dict) and "values" in value:
        value = tensor_from_object({"dtype": dtype.name} | value, context.admit)
    if not isinstance(value, np.ndarray | Strings):
        return tensor_from_lists(value, dtype)
    if dtype_of(value) is not dtype:
        raise InvalidArgument(f"the {what} is {dtype_of(value).name}, not {dtype.name}")
    return value


def broadcast(default: Tensor, shape: Shape, context: Context) -> Tensor:
    context.admit(declared_bytes(shape, 8 + default.nbytes) if default.size == 1 else 0)
    if default.size == 1:
        return default.reshape((1,))[np.zeros(shape, np.int64).reshape(-1)].reshape(shape)
    if default.shape in (shape, (int(np.prod(shape)),)):
        return default.reshape(shape)
    raise InvalidArgument(f"the default has the shape {list(default.shape)}, not {list(shape)}")


class FeatureSpec(Options):
    dtype: Type = Field(description="`int64`, `float32` or `string`, as stored.")
    kind: Kind = Field("dense", description="`dense`, `ragged`, `sparse` or `padded`.")
    shape: Dimensions = Field((), description="Of one record's value, or of one row or step.")
    length: Positive | None = Field(None, description="Pad or cut padded output to this length.")
    default: Annotated[Any, Attr(*VALUE_KINDS)] = Field(
        None, description="For a missing value and for padding. A scalar is broadcast."
    )
    key: Text | None = Field(None, description="The stored key, if it is not the output's name.")
    join: _Keys | None = Field(
        None, description="Stored keys whose values are laid end to end. It adds `NAME_part`."
    )
    row_lengths: _Keys | None = Field(
        None, description="Stored keys whose lengths give further ragged levels, outermost first."
    )
    decode: DecodeSpec | None = Field(None, description="Turns each string into numbers.")
    vocabulary: Annotated[Any, Attr("list.s", "list.i", "tensor")] = Field(
        None, description="A value becomes its place in this list, and any other becomes -1."
    )
    vocabulary_file: Text | None = Field(
        None, description="The same, from a text file under ROOT with one entry a line."
    )
    hash_buckets: Annotated[int, integer(1, _MOST_BUCKETS)] | None = Field(
        None, description="A value becomes its hash modulo this, after any vocabulary's places."
    )
    bitcast: Type | None = Field(None, description="Reads a number's bits as this type.")
    cast: Type | None = Field(None, description="The numeric type to deliver.")
    # What the file that it names holds: a tokenizer, or a vocabulary's words.
    _attached: TextType | Tensor | None = PrivateAttr(None)

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        given = resolve(given, context)
        if not isinstance(given, dict) or given.keys() in ({"s"}, {"type"}):
            given = {"dtype": unwrap(given, ("type", "s"), context)}
        return super().prepare(given, context)

    def attaching(self, contents: TextType | Tensor) -> Self:
        """Return a copy that has the contents of its `decode.tokenizer` or `vocabulary_file`."""
        copy = self.model_copy()
        copy._attached = contents
        return copy

    def column(self, name: str, is_list: bool, context: Context) -> Column:
        padded = self.kind == "padded" or (is_list and self.kind == "dense")
        shape_keys = self.decode.shape_keys if self.decode else ()
        refuse(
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
            (self.row_lengths and self.kind != "ragged", "row_lengths needs the kind ragged"),
            (
                len(self.row_lengths or ()) > _MOST_LEVELS,
                f"row_lengths has over {_MOST_LEVELS} keys",
            ),
            (
                shape_keys and self.default is not None,
                "decode.shape_key takes no default, which would have no stored shape",
            ),
        )
        is_assembled = self.join is not None or (self.decode and self.decode.tokenizer is not None)
        if is_assembled:
            self._check_assembly(is_list)
        conversion = self._conversion(context)
        if conversion and self.join:
            conversion = conversion.as_tokens()
        if self.length:
            size = declared_bytes((self.length, *self.shape), 4 if self.dtype is FLOAT32 else 8)
            context.limits.check("max_tensor_bytes", size, "bytes in one padded row")
        default = None
        if self.default is not None and is_assembled:
            default = self._padding(conversion, context)
        elif self.default is not None:
            default = broadcast(tensor_of(self.default, self.dtype, context), self.shape, context)
        elif self.kind != "dense" or is_list:
            context.admit(declared_bytes(self.shape))  # a row of padding is prepared
        stored_key = self.join[0] if self.join else name if self.key is None else self.key
        return Column(
            name=name,
            key=stored_key.encode(),
            dtype=self.dtype,
            kind=self.kind,
            is_list=is_list,
            shape=self.shape,
            default=default,
            length=self.length,
            conversion=conversion,
            row_lengths=tuple(key.encode() for key in self.row_lengths or ()),
            shape_keys=tuple(key.encode() for key in shape_keys),
            join=tuple(key.encode() for key in self.join or ()),
            examples_only=True,
        )

    def _check_assembly(self, is_list: bool) -> None:
        """A join and a tokenizer each make one flat row of a record's values."""
        option = "decode.tokenizer" if self.join is None else "join"
        decode = self.decode
        decodes_tokens = decode and (
            decode.tokenizer is not None
            or (decode.raw and decode.shape in (None, (-1,)) and not decode.shape_keys)
        )
        refuse(
            (is_list, f"{option} applies to features, not to sequence_features"),
            (self.kind not in ("ragged", "padded"), f"{option} needs the kind ragged or padded"),
            (self.shape, f"{option} takes no shape"),
            (self.row_lengths, f"{option} cannot be combined with row_lengths"),
            (self.join is not None and self.key is not None, "give only one of join and key"),
            (
                self.join is not None and not 1 <= len(self.join) <= _MOST_PARTS,
                f"join takes from 1 to {_MOST_PARTS} keys",
            ),
            (
                decode and (not decodes_tokens or decode.pad),
                "with join, decode takes a tokenizer, or raw with the shape [-1] and no pad",
            ),
        )

    def _padding(self, conversion: Conversion | None, context: Context) -> Tensor:
        """The default of a joined or tokenized feature, as it is delivered."""
        if conversion and conversion.gives_tokens:  # no string would stand for one token
            return broadcast(
                tensor_of(self.default, conversion.dtype(self.dtype), context), (1,), context
            )
        default = broadcast(tensor_of(self.default, self.dtype, context), (1,), context)
        if conversion is None:
            return default
        try:
            stored = Spans.of(default) if isinstance(default, Strings) else default
            return conversion.apply(stored, None, None, context.admit).values
        except BadValues as bad:
            raise InvalidArgument(f"the default {bad.why(0)}") from None

    def _conversion(self, context: Context) -> Conversion | None:
        lookups = ("vocabulary", "vocabulary_file", "hash_buckets")
        looks_up = [name for name in lookups if getattr(self, name) is not None]
        if self.vocabulary is not None and self.vocabulary_file is not None:
            raise InvalidArgument("give only one of vocabulary and vocabulary_file")
        steps = {"decode": self.decode, "bitcast": self.bitcast}
        steps_given = [name for name, step in steps.items() if step]
        if looks_up and steps_given:
            raise InvalidArgument(f"{looks_up[0]} cannot be combined with {steps_given[0]}")
        if looks_up and self.dtype is FLOAT32:
            raise InvalidArgument("vocabulary and hash_buckets apply only to strings and integers")
        if self.bitcast and (
            STRING in (self.dtype, self.bitcast)
            or self.bitcast.numpy.itemsize != self.dtype.numpy.itemsize
        ):
            raise InvalidArgument("bitcast reads a number as another type of the same size")
        if self.cast is STRING:
            raise InvalidArgument("cast takes a numeric type")
        if self.decode:
            conversion = self.decode.conversion(context.limits)
            if self.decode.tokenizer is not None:
                if not isinstance(self._attached, TextType):
                    raise _no_files("decode.tokenizer")
                conversion = replace(conversion, text=self._attached)
        elif looks_up:
            conversion = Conversion(lookup=Lookup(self._words(context), self.hash_buckets))
        elif self.bitcast or self.cast:
            conversion = Conversion(bitcast=self.bitcast)
        else:
            return None
        if self.cast and conversion.dtype(self.dtype) is STRING:
            raise InvalidArgument("a string needs decode before cast")
        return replace(conversion, cast=self.cast)

    def _words(self, context: Context) -> Tensor | None:
        if self.vocabulary_file is not None:
            if not isinstance(self._attached, np.ndarray | Strings):
                raise _no_files("vocabulary_file")
            return self._attached
        if self.vocabulary is None:
            return None
        words = tensor_of(self.vocabulary, self.dtype, context, "vocabulary")
        if len(words.shape) != 1 or not words.size:
            raise InvalidArgument("vocabulary is a flat list of one value or more")
        listed = words.flat_list() if isinstance(words, Strings) else words.tolist()
        if len(set(listed)) < len(listed):
            [(word, _)] = Counter(listed).most_common(1)
            raise InvalidArgument(f"vocabulary holds {quoted(word)} more than once")
        return words


def _no_files(option: str) -> InvalidArgument:
    return InvalidArgument(f"{option} names a file, which this kind of request cannot read")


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
    for name, count in Counter(name for each in columns for name in each.output_names).items():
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
