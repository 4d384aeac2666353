"""The base of every options model, and the field types that take either kind of JSON."""

from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.dtypes import DType, dtype_named
from recordfeed_engine.core.tensors.tensor_proto import declared_bytes
from recordfeed_engine.core.tensors.types import Shape, Strings
from recordfeed_engine.options.attr import Context, unwrap, whole_number
from recordfeed_engine.options.synonyms import hint_for_unknown

INT64_MAX = (1 << 63) - 1
ATTR_VALUE_MARK = "x-attr-value"  # the web layer puts a reference to AttrValue's schema here


class _Refusal(ValueError):
    """Carries our error through pydantic, which adds where it happened."""

    def __init__(self, error: Error) -> None:
        self.error = error


def carried(read: Callable[[Any, Context], Any]) -> Callable[[Any, ValidationInfo], Any]:
    def validator(value: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        try:
            return read(value, info.context)
        except Error as error:
            raise _Refusal(error) from None

    return validator


class Attr:
    """Marks a field as taking these AttrValue kinds beside plain JSON.

    `then` finishes the plain value. With `schema`, the JSON schema of that plain value, `then`
    alone validates it.
    """

    def __init__(
        self,
        *kinds: str,
        then: Callable[[Any, Context], Any] = lambda value, _: value,
        schema: JsonSchemaValue | None = None,
    ) -> None:
        self._kinds = kinds
        self._then = then
        self._schema = schema

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        read = carried(
            lambda value, context: self._then(unwrap(value, self._kinds, context), context)
        )
        inner = handler(source) if self._schema is None else core_schema.any_schema()
        return core_schema.with_info_before_validator_function(read, inner)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        plain = handler(schema) if self._schema is None else dict(self._schema)
        return {"anyOf": [plain, {ATTR_VALUE_MARK: list(self._kinds)}]}


class Options(BaseModel):
    """A null is the same as leaving the option out."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def read(cls, given: Any, limits: Limits | Context) -> Self:
        context = limits if isinstance(limits, Context) else Context(limits)
        try:
            return cls.model_validate(given, context=context)
        except ValidationError as invalid:
            problem = invalid.errors(include_url=False)[0]
        refusal = problem.get("ctx", {}).get("error")
        if isinstance(refusal, _Refusal):
            error = refusal.error
        elif problem["type"] == "missing":
            error = InvalidArgument("it is required")
        else:
            wanted = problem["msg"].replace("Input should", "it should")
            error = InvalidArgument(f"{wanted}, not {quoted(problem['input'], 80)}")
        if not problem["loc"]:
            raise error
        path = ".".join(quoted(part, 80).strip("'") for part in problem["loc"])
        option = path.removeprefix("options.").split(".")[0]
        raise type(error)(f"{path}: {error.message}", **{"option": option} | error.details)

    @model_validator(mode="before")
    @classmethod
    def _known_options(cls, given: Any, info: ValidationInfo) -> Any:
        return carried(cls.prepare)(given, info)

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        if not isinstance(given, dict):
            raise InvalidArgument(f"a JSON object is needed, not {quoted(given, 80)}")
        options = {
            name: value
            for name, value in given.items()
            if value is not None and not name.startswith("_")
        }
        for name in options:
            if name not in cls.model_fields:
                hint = hint_for_unknown(name, cls.model_fields)
                message = f"unknown option {quoted(name)}; {hint}"
                raise InvalidArgument(message, option=name[:200])
        if isinstance(bindings := options.get("bindings"), dict):
            context.bindings = {**context.bindings, **bindings}
        return options


class BoundOptions(Options):
    bindings: dict[str, Any] = Field(default={}, description="Values for placeholders, by name.")


def integer(low: int = 0, high: int = INT64_MAX) -> Attr:
    def read(value: Any, _: Context) -> int:
        if not low <= (number := whole_number(value)) <= high:
            wanted = f"at least {low}" if number < low else f"at most {high}"
            raise InvalidArgument(f"it must be {wanted}, not {quoted(number, 40)}")
        return number

    return Attr("i", then=read, schema={"type": "integer", "minimum": low, "maximum": high})


def choice(*allowed: str) -> Attr:
    """One of a few words, in any letter case."""

    def read(value: Any, _: Context) -> str:
        for word in allowed:
            if isinstance(value, str) and value.strip().lower() == word.lower():
                return word
        raise InvalidArgument(f"it must be one of {list(allowed)}, not {quoted(value, 80)}")

    return Attr("s", then=read, schema={"type": "string", "enum": list(allowed)})


def read_dtype(value: Any, _: Context) -> DType:
    return value if isinstance(value, DType) else dtype_named(value)


def read_shape(value: Any, context: Context) -> Shape:
    """An unknown size, -1 or null, comes out as -1."""
    sizes = value if isinstance(value, list) else [value]
    shape = tuple(-1 if size is None else whole_number(size) for size in sizes)
    if any(size < -1 for size in shape):
        raise InvalidArgument(f"the shape {quoted(list(shape))} has a negative size")
    # A shape alone allocates nothing, so it is refused only if no batch could hold one such value.
    # Defaults and padding that are built from it count against --max-tensor-bytes.
    context.limits.check("max_batch_bytes", declared_bytes(shape, 1), "values in the shape")
    return shape


def as_list(value: Any, _: Context) -> Any:
    """An op's input may be given as a tensor where its attr would be a list."""
    if isinstance(value, Strings):
        return [text.decode(errors="surrogateescape") for text in value.flat_list()]
    return value.ravel().tolist() if isinstance(value, np.ndarray) else value


DTYPE_SCHEMA = {"type": "string", "examples": ["int64", "DT_FLOAT"]}
SHAPE_SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": -1}}

Text = Annotated[str, Attr("s")]
Flag = Annotated[bool, Attr("b")]
Count = Annotated[int, integer()]
Positive = Annotated[int, integer(1)]
Seed = Annotated[int, integer(-INT64_MAX - 1)]
Type = Annotated[DType, Attr("type", "s", then=read_dtype, schema=DTYPE_SCHEMA)]
Dimensions = Annotated[Shape, Attr("shape", "list.i", then=read_shape, schema=SHAPE_SCHEMA)]
