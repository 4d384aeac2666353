"""The options that make rows or batches of several records, or clips of one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.options.attr import Context, resolve, unwrap, whole_number
from recordfeed_engine.options.base import Attr, Options, carried, choice, integer

_MOST_TOKENS = _MOST_FRAMES = (1 << 31) - 1
_MOST_OFFSETS = 4096  # of one feature
_Tokens = Annotated[int, integer(1, _MOST_TOKENS)]
_Window = Annotated[int, integer(1, 1 << 17)]
_NUMBER: TypeAdapter[int | float] = TypeAdapter(int | float)


def _read_number(value: Any, context: Context) -> int | float:
    number = unwrap(value, ("i", "f", "b"), context)
    if isinstance(number, int | float):
        return number
    try:
        return _NUMBER.validate_python(number)
    except ValidationError:
        raise InvalidArgument(f"a number is needed, not {quoted(number, 80)}") from None


def _read_by_feature(value: Any, context: Context) -> Any:
    """A plain map, so that a feature may be named `i`; or one number for all features."""
    if isinstance(value := resolve(value, context), dict):
        given = {name: each for name, each in value.items() if each is not None}
        return {name: _read_number(each, context) for name, each in given.items()}
    return _read_number(value, context)


def _read_names(value: Any, context: Context) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(
            f"it takes a feature's name or a list of them, not {quoted(value, 80)}"
        )
    context.limits.check("max_features", len(names), "features named")
    return tuple(names)


ByFeature = Annotated[
    dict[str, int | float] | int | float, BeforeValidator(carried(_read_by_feature))
]


def _read_row_length(value: Any, context: Context) -> int | dict[str, int]:
    """One length for all features, or a map from features' names to their lengths."""
    value = resolve(value, context)
    if isinstance(value, dict) and value.keys() not in ({"i"}, set()):
        context.limits.check("max_features", len(value), "features named")
        return {name: _read_tokens(each, context) for name, each in value.items()}
    return _read_tokens(value, context)


def _read_tokens(value: Any, context: Context) -> int:
    if not 1 <= (tokens := whole_number(unwrap(value, ("i",), context))) <= _MOST_TOKENS:
        wanted = "at least 1" if tokens < 1 else f"at most {_MOST_TOKENS}"
        raise InvalidArgument(f"it must be {wanted}, not {quoted(tokens, 40)}")
    return tokens


_RowLength = Annotated[
    int | dict[str, int],
    BeforeValidator(carried(_read_row_length), json_schema_input_type=_Tokens | dict[str, _Tokens]),
]
_NAMES_SCHEMA = {"type": ["string", "array"], "items": {"type": "string"}}


class PackOptions(Options):
    length: _RowLength = Field(description="Tokens in a row, or a map of them by feature.")
    method: Annotated[Literal["concat", "best_fit"], choice("concat", "best_fit")] = Field(
        "concat", description="`concat` cuts records wherever a row ends; `best_fit` does not."
    )
    window: _Window = Field(4096, description="Records that `best_fit` arranges together.")
    too_long: Annotated[str, choice("error", "split", "truncate", "skip")] = Field(
        "error", description="For `best_fit`: `error`, `split`, `truncate` or `skip`."
    )
    max_segments: _Tokens | None = Field(
        None, description="For `best_fit`: the most records in one row."
    )
    eos: ByFeature | None = Field(None, description="By feature, a value appended to each record.")
    pad: ByFeature = Field(0, description="By feature, the padding value.")

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        given = resolve(given, context)
        is_length = not isinstance(given, dict) or given.keys() == {"i"}
        return super().prepare({"length": given} if is_length else given, context)


class ByLengthOptions(Options):
    by: Annotated[tuple[str, ...], Attr("s", "list.s", then=_read_names, schema=_NAMES_SCHEMA)] = (
        Field(description="The feature whose length counts, or a list, whose longest does.")
    )
    max_tokens: _Tokens = Field(
        description="The most that a batch's size times its longest may be."
    )
    multiple: _Tokens = Field(1, description="Rounds that length up, and padded outputs' width.")
    window: _Window = Field(4096, description="Records that are sorted together.")
    too_long: Annotated[str, choice("error", "skip")] = Field(
        "error", description="`error` or `skip`, for a record past the budget."
    )

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        return super().prepare(resolve(given, context), context)


def _read_offsets(value: Any, context: Context) -> dict[str, int | tuple[int, ...]]:
    if not isinstance(value := resolve(value, context), dict) or not value:
        wanted = "a map from features' names to a frame's offset or a list of them"
        raise InvalidArgument(f"it takes {wanted}, not {quoted(value, 80)}")
    context.limits.check("max_features", len(value), "features named")
    offsets: dict[str, int | tuple[int, ...]] = {}
    for name, given in value.items():
        given = unwrap(given, ("i", "list.i"), context)
        listed = given if isinstance(given, list) else [given]
        if not 1 <= len(listed) <= _MOST_OFFSETS:
            message = f"{quoted(name)} has {len(listed):,} offsets, not from 1 to {_MOST_OFFSETS:,}"
            raise InvalidArgument(message, feature=name)
        numbers = tuple(map(whole_number, listed))
        if max(map(abs, numbers)) > _MOST_FRAMES:
            message = f"{quoted(name)} has an offset of more than {_MOST_FRAMES:,} frames"
            raise InvalidArgument(message, feature=name)
        offsets[name] = numbers if isinstance(given, list) else numbers[0]
    return offsets


_Offsets = Annotated[
    dict[str, int | tuple[int, ...]],
    BeforeValidator(carried(_read_offsets), json_schema_input_type=dict[str, int | list[int]]),
]
_Frames = Annotated[int, integer(1, _MOST_FRAMES)]


class ClipOptions(Options):
    offsets: _Offsets = Field(
        description="By output name, which may hold `*`: the frames wanted, counted from this one."
    )
    edges: Annotated[Literal["repeat", "drop"], choice("repeat", "drop")] = Field(
        "repeat",
        description="For an offset past either end: `repeat` that frame, or `drop` the clip.",
    )
    stride: _Frames = Field(1, description="Only every n-th frame has a clip.")
    per_record: _Frames | None = Field(
        None, description="Only this many clips of each record, chosen afresh each epoch."
    )
    window: _Window = Field(
        256, description="Under `shuffle: true`, the records whose clips are shuffled together."
    )

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        return super().prepare(resolve(given, context), context)


def with_clip_features(given: dict[str, Any], context: Context) -> dict[str, Any]:
    """A request for clips that names no features asks for those that have offsets."""
    if "clips" not in given or any(map(given.get, ("features", "sequence_features", "parse"))):
        return given
    clips = resolve(given["clips"], context)
    offsets = resolve(clips.get("offsets"), context) if isinstance(clips, dict) else None
    return given | {"features": list(offsets)} if isinstance(offsets, dict) else given
