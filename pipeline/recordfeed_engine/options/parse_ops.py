"""The attrs and inputs of ParseExampleV2 and ParseSequenceExampleV2, under TensorFlow's names."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from recordfeed_engine.batch.parsing.columns import KIND_TAGS, Column
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import INT32, INT64, STRING, DType, dtype_named
from recordfeed_engine.core.tensors.literal import tensor_from_lists
from recordfeed_engine.core.tensors.tensor_proto import declared_bytes
from recordfeed_engine.core.tensors.types import Shape, Strings, Tensor, dtype_of
from recordfeed_engine.options.attr import Context, unwrap
from recordfeed_engine.options.base import (
    DTYPE_SCHEMA,
    SHAPE_SCHEMA,
    Attr,
    BoundOptions,
    Count,
    as_list,
    read_dtype,
    read_shape,
)
from recordfeed_engine.options.features import VALUE_KINDS, broadcast, tensor_of


def _list_of(kinds: Sequence[str], read: Callable[[Any, Context], Any], schema: Any) -> Attr:
    def read_items(value: Any, context: Context) -> list[Any]:
        if not isinstance(value, list):
            raise InvalidArgument(f"it takes a list, not {quoted(value, 80)}")
        context.limits.check("max_features", len(value), "features asked for")
        return [read(unwrap(item, kinds, context), context) for item in value]

    return Attr(f"list.{kinds[0]}", then=read_items, schema={"type": "array", "items": schema})


def _types(*allowed: DType) -> Attr:
    def read(value: Any, context: Context) -> DType:
        if (dtype := read_dtype(value, context)) not in allowed:
            raise InvalidArgument(f"{dtype.name} is not one of {[each.name for each in allowed]}")
        return dtype

    return _list_of(["type"], read, DTYPE_SCHEMA)


def _read_keys(value: Any, context: Context) -> Any:
    """Keys are bytes, so one may also be given as `{"b64": ...}`."""
    if isinstance(value, list):
        value = tensor_from_lists([unwrap(item, ["s"], context) for item in value], STRING)
    return as_list(value, context)


Keys = Annotated[list[str], Attr("list.s", "tensor", then=_read_keys)]
Flags = Annotated[list[bool], Attr("list.b", "tensor", then=as_list)]
ValueTypes = Annotated[list[DType], _types(*KIND_TAGS)]
SplitTypes = Annotated[list[DType], _types(INT32, INT64)]
Shapes = Annotated[list[Shape], _list_of(["shape"], read_shape, SHAPE_SCHEMA)]
Defaults = Annotated[list[Any], _list_of(["tensor", *VALUE_KINDS], lambda value, _: value, {})]


class ParseOp(BoundOptions):
    """Counts and types that follow from other options may be left out."""

    names_option: ClassVar[str]

    def columns(self, context: Context) -> list[Column]:
        """Each is named by its key. Within a section they go sparse, dense, ragged."""
        columns = list(self._columns(context))
        context.limits.check("max_features", len(columns), "features asked for")
        layouts: dict[tuple[bool, bytes], str] = {}
        for column in columns:
            layout = "dense" if column.kind == "padded" else column.kind
            if (other := layouts.setdefault((column.is_list, column.key), layout)) != layout:
                raise InvalidArgument(
                    f"the key {quoted(column.name)} is asked for as both {other} and {layout}",
                    feature=column.name,
                )
        return columns

    def _columns(self, context: Context) -> Iterator[Column]:
        raise NotImplementedError

    def _agree(self, keys: str, *others: str, optional: Sequence[str] = ()) -> None:
        expected = len(getattr(self, keys))
        for name in [*others, *(name for name in optional if name in self.model_fields_set)]:
            value = getattr(self, name)
            if (found := len(value) if isinstance(value, Sized) else value) != expected:
                message = f"{keys} has {expected} items, but {name} counts {found}"
                raise InvalidArgument(message, option=name)

    def _sparse(self, prefix: str, count: str) -> Iterator[Column]:
        self._agree(f"{prefix}sparse_keys", optional=[count])
        self._agree(f"{prefix}sparse_keys", f"{prefix}sparse_types")
        keys, types = (getattr(self, f"{prefix}sparse_{part}") for part in ("keys", "types"))
        for key, dtype in zip(keys, types, strict=True):
            yield _column(key, dtype, "sparse", prefix)

    def _ragged(self, prefix: str) -> Iterator[Column]:
        names = [f"{prefix}ragged_{part}" for part in ("keys", "value_types", "split_types")]
        self._agree(*names)
        for key, dtype, splits in zip(*(getattr(self, name) for name in names), strict=True):
            yield _column(key, dtype, "ragged", prefix, splits_dtype=splits)

    def _dense(
        self, prefix: str, types: str, context: Context
    ) -> Iterator[tuple[str, DType, Shape, Tensor | None]]:
        keys, shapes, defaults = (
            f"{prefix}dense_{part}" for part in ("keys", "shapes", "defaults")
        )
        self._agree(keys, shapes, optional=[types, defaults])
        for index, key in enumerate(getattr(self, keys)):
            dtype = next(iter(getattr(self, types)[index:]), None)
            given: Any = next(iter(getattr(self, defaults)[index:]), [])
            try:
                dtype = dtype or _dtype_of_default(given, types)
                default = tensor_of(given, dtype, context)
            except InvalidArgument as error:
                raise InvalidArgument(f"{defaults}[{index}]: {error}", option=defaults) from None
            yield key, dtype, getattr(self, shapes)[index], default if default.size else None


def _dtype_of_default(given: Any, types: str) -> DType:
    if isinstance(given, dict) and "dtype" in given:
        dtype = dtype_named(given["dtype"])
    elif isinstance(given, np.ndarray | Strings):
        dtype = dtype_of(given)
    elif (tensor := tensor_from_lists(given)).size:
        dtype = dtype_of(tensor)
    else:
        raise InvalidArgument(f"the default has no type, so {types} is needed")
    if dtype not in KIND_TAGS:
        raise InvalidArgument(f"the default is {dtype.name}, which records do not hold")
    return dtype


def _column(
    key: str,
    dtype: DType,
    kind: Literal["dense", "ragged", "sparse", "padded"],
    prefix: str,
    **rest: Any,
) -> Column:
    stored = key.encode(errors="surrogateescape")
    name = stored.decode(errors="backslashreplace")
    return Column(name, stored, dtype, kind, is_list=prefix == "feature_list_", **rest)


def _check_shape(option: str, key: str, shape: Shape, known: Shape, smallest: int) -> None:
    if any(size < smallest for size in known):
        message = (
            f"{option}: the shape {list(shape)} of {quoted(key)} needs sizes of at least {smallest}"
        )
        raise InvalidArgument(message, option=option)


def _check_default(key: str, default: Tensor | None, shape: Shape) -> None:
    if default is not None and default.shape != shape:
        raise InvalidArgument(
            f"the default of {quoted(key)} has the shape {list(default.shape)}, not {list(shape)}"
        )


class ParseExampleV2(ParseOp):
    names_option = "names"

    names: Keys = []
    num_sparse: Count = 0
    sparse_keys: Keys = []
    sparse_types: ValueTypes = []
    dense_keys: Keys = []
    dense_shapes: Shapes = []
    dense_defaults: Defaults = []
    Tdense: ValueTypes = []
    ragged_keys: Keys = []
    ragged_value_types: ValueTypes = []
    ragged_split_types: SplitTypes = []

    def _columns(self, context: Context) -> Iterator[Column]:
        yield from self._sparse("", "num_sparse")
        for key, dtype, shape, default in self._dense("", "Tdense", context):
            varies = shape[:1] == (-1,)
            _check_shape("dense_shapes", key, shape, shape[varies:], 1)
            if not varies:
                _check_default(key, default, shape)
                yield _column(key, dtype, "dense", "", shape=shape, default=default)
            elif default is None or default.size != 1:
                raise InvalidArgument(
                    f"{quoted(key)} varies in length, so its default is the one value to pad with",
                    option="dense_defaults",
                )
            else:
                padding = broadcast(default, shape[1:], context)
                yield _column(key, dtype, "padded", "", shape=shape[1:], default=padding)
        yield from self._ragged("")


class ParseSequenceExampleV2(ParseOp):
    names_option = "debug_name"

    debug_name: Keys = []
    Ncontext_sparse: Count = 0
    context_sparse_keys: Keys = []
    context_sparse_types: ValueTypes = []
    context_dense_keys: Keys = []
    context_dense_shapes: Shapes = []
    context_dense_defaults: Defaults = []
    Tcontext_dense: ValueTypes = []
    context_ragged_keys: Keys = []
    context_ragged_value_types: ValueTypes = []
    context_ragged_split_types: SplitTypes = []
    Nfeature_list_sparse: Count = 0
    feature_list_sparse_keys: Keys = []
    feature_list_sparse_types: ValueTypes = []
    Nfeature_list_dense: Count = 0
    feature_list_dense_keys: Keys = []
    feature_list_dense_shapes: Shapes = []
    feature_list_dense_types: ValueTypes = []
    feature_list_dense_missing_assumed_empty: Flags = []
    feature_list_ragged_keys: Keys = []
    feature_list_ragged_value_types: ValueTypes = []
    feature_list_ragged_split_types: SplitTypes = []

    def _columns(self, context: Context) -> Iterator[Column]:
        yield from self._sparse("context_", "Ncontext_sparse")
        for key, dtype, shape, default in self._dense("context_", "Tcontext_dense", context):
            _check_shape("context_dense_shapes", key, shape, shape, 0)
            _check_default(key, default, shape)
            yield _column(
                key, dtype, "dense", "", shape=shape, default=default, no_kind_is_missing=False
            )
        yield from self._ragged("context_")

        prefix = "feature_list_"
        yield from self._sparse(prefix, "Nfeature_list_sparse")
        self._agree(
            "feature_list_dense_keys",
            "feature_list_dense_shapes",
            "feature_list_dense_types",
            optional=["Nfeature_list_dense", "feature_list_dense_missing_assumed_empty"],
        )
        may_be_missing = self.feature_list_dense_missing_assumed_empty
        for index, key in enumerate(self.feature_list_dense_keys):
            shape, dtype = (
                self.feature_list_dense_shapes[index],
                self.feature_list_dense_types[index],
            )
            _check_shape("feature_list_dense_shapes", key, shape, shape, 1)
            context.admit(declared_bytes(shape))  # a step of padding is prepared
            kind: Literal["padded", "dense"] = (
                "padded" if any(may_be_missing[index:][:1]) else "dense"
            )
            yield _column(key, dtype, kind, prefix, shape=shape)
        yield from self._ragged(prefix)


PARSE_OPS: dict[str, type[ParseOp]] = {
    "ParseExampleV2": ParseExampleV2,
    "ParseSequenceExampleV2": ParseSequenceExampleV2,
}


def read_parse_op(name: str, options: Any, context: Context) -> ParseOp:
    if name not in PARSE_OPS:
        raise InvalidArgument(f"the op is one of {list(PARSE_OPS)}, not {quoted(name)}")
    return PARSE_OPS[name].read(options, context)
