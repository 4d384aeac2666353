"""The options that say which records are meant."""

import math
from collections.abc import Callable, Hashable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.core.errors import Error, InvalidArgument, TooLarge, quoted
from recordfeed_engine.files.reading.inflate import COMPRESSIONS
from recordfeed_engine.options.attr import Context, resolve, unwrap
from recordfeed_engine.options.base import (
    Attr,
    BoundOptions,
    Flag,
    Options,
    Text,
    carried,
    choice,
    integer,
)

MOST_SOURCES = 1000
MAX_COUNT = 1 << 48
_ORIGINS = ("file_pattern", "tfds", "sources", "snapshot", "snapshot_path")
_FLAG = TypeAdapter(bool)


def _read_pattern(value: Any, _: Context) -> str | tuple[str, ...]:
    parts = value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, str) and part for part in parts):
        raise InvalidArgument(f"it takes a pattern or a list of them, not {quoted(value, 80)}")
    return value if isinstance(value, str) else tuple(parts)


def _read_shuffle(value: Any, _: Context) -> bool | str:
    if isinstance(value, str) and value.strip().lower() == "global":
        return "global"
    try:
        return _FLAG.validate_python(value)
    except ValidationError:
        raise InvalidArgument(f'it is true, false or "global", not {quoted(value, 80)}') from None


def _read_weight(value: Any, _: Context) -> float:
    try:
        weight = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InvalidArgument(f"it must be a finite number, 0 or more, not {quoted(value, 80)}")
    return weight


def _expression(name: str, parse: Callable[[str], object]) -> Attr:
    """Blank text chooses everything, as an empty box or shell variable means to."""

    def read(value: Any, _: Context) -> object:
        if not isinstance(value, str):
            raise InvalidArgument(f"it takes text, not {quoted(value, 80)}")
        try:
            return parse(value) if value.strip() else None
        except Error as error:  # the option's path will stand before it
            details = {key: detail for key, detail in error.details.items() if key != "option"}
            raise type(error)(error.message.removeprefix(f"{name}: "), **details) from None

    return Attr("s", then=read, schema={"type": "string"})


_PATTERN_SCHEMA = {"type": ["string", "array"], "items": {"type": "string"}}
_SHUFFLE_SCHEMA = {"oneOf": [{"type": "boolean"}, {"const": "global"}]}
Pattern = Annotated[
    str | tuple[str, ...], Attr("s", "list.s", then=_read_pattern, schema=_PATTERN_SCHEMA)
]
Compression = Annotated[str, choice(*COMPRESSIONS)]
Shuffle = Annotated[
    bool | Literal["global"], Attr("b", "s", then=_read_shuffle, schema=_SHUFFLE_SCHEMA)
]
BufferSize = Annotated[int, integer(1, MAX_COUNT)]
_Weight = Annotated[
    float, Attr("f", "i", then=_read_weight, schema={"type": "number", "minimum": 0})
]


class _Choice(Options):
    file_pattern: Pattern | None = Field(
        None,
        description="A glob, a folder, `name@N`, several of these joined by commas, or a list.",
    )
    tfds: Text | None = Field(None, description="A TFDS dataset's folder, in place of a pattern.")
    compression_type: Compression = Field(
        "", description="A codec to insist on; empty tells each file's kind from its bytes."
    )
    split: Annotated[Split, _expression("split", Split)] | None = Field(
        None, description="Slices of the records in stored order, such as `[:90%]`."
    )
    where: Annotated[Where, _expression("where", Where)] | None = Field(
        None, description="A condition that records must meet, such as `fare > 0`."
    )

    def check_source(self) -> None:
        offered = [name for name in _ORIGINS if name in type(self).model_fields]
        given = [name for name in offered if getattr(self, name) is not None]
        if not given:
            message = f"file_pattern: it is required, unless {' or '.join(offered[1:])} is given"
            raise InvalidArgument(message, option="file_pattern")
        if len(given) > 1:
            raise InvalidArgument(f"give only one of {' and '.join(given)}", option=given[1])

    @property
    def origin(self) -> Hashable:
        """Equal for options that find the same files. Only a TFDS split chooses among files."""
        split = self.split.canonical if self.split and self.tfds is not None else None
        return self.file_pattern, self.tfds, split, self.compression_type

    @property
    def source_name(self) -> str:
        """A short name for logs and status."""
        origin = next(filter(None, (getattr(self, name, None) for name in _ORIGINS)), "")
        return (origin if isinstance(origin, str) else ",".join(list(origin)[:100]))[:200]


class ChoiceOptions(_Choice, BoundOptions):
    """Some of the records of some files: what every route that looks at records takes."""


class SourceOptions(ChoiceOptions):
    """The same, or a snapshot."""

    snapshot: Text | None = Field(None, description="A snapshot that was written here, by name.")
    snapshot_path: Text | None = Field(None, description="Any snapshot's folder under ROOT.")
    batched: Flag | None = Field(
        None,
        description="Each stored element is one batch. The default if recordfeed wrote it.",
    )

    @property
    def is_snapshot(self) -> bool:
        return self.snapshot is not None or self.snapshot_path is not None

    def check_source(self) -> None:
        super().check_source()
        if self.batched and not self.is_snapshot:
            raise InvalidArgument("batched applies only to a snapshot", option="batched")
        if self.is_snapshot and self.compression_type:
            message = "a snapshot takes no compression_type: its compression is detected"
            raise InvalidArgument(message, option="compression_type")
        if self.is_snapshot and self.where:
            message = "a snapshot takes no where: its elements are parsed already"
            raise InvalidArgument(message, option="where")


def _read_keys(given: Any, context: Context) -> dict[str, str | None]:
    """A plain map, so that a key may be named `s`."""
    if not isinstance(given := resolve(given, context), dict):
        raise InvalidArgument(f"it maps keys to those that are stored, not {quoted(given, 80)}")
    context.limits.check("max_features", len(given), "keys named")
    keys = {key: stored and unwrap(stored, ("s",), context) for key, stored in given.items()}
    for key, stored in keys.items():
        if not isinstance(stored, str | None):
            raise InvalidArgument(f"{quoted(key)} takes a key or null, not {quoted(stored, 80)}")
    return {key: stored for key, stored in sorted(keys.items()) if stored != key}


class MixedSource(_Choice):
    """What it leaves out comes from the stream."""

    weight: _Weight = Field(1.0, description="Its share of the units. 0 pauses it.")
    shuffle: Shuffle | None = Field(None, description="As for a stream.")
    file_buffer_size: BufferSize | None = Field(None, description="As for a stream.")
    keys: Annotated[dict[str, str | None], BeforeValidator(carried(_read_keys))] = Field(
        {}, description="For each key, the one that this source stores it as, or null for none."
    )

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        given = resolve(given, context)
        return super().prepare(
            {"file_pattern": given} if isinstance(given, str) else given, context
        )


def _read_sources(given: Any, context: Context) -> Any:
    if not isinstance(given := resolve(given, context), dict) or not given:
        raise InvalidArgument(f"it maps names to sources, at least one, not {quoted(given, 80)}")
    if len(given) > MOST_SOURCES:
        raise TooLarge(f"{len(given):,} sources are past the limit of {MOST_SOURCES:,}")
    return dict(sorted(given.items()))


class MixOptions(ChoiceOptions):
    sources: dict[str, MixedSource] | None = Field(
        None, description="Several sources to mix, by name, in place of a pattern."
    )

    @field_validator("sources", mode="before")
    @classmethod
    def _sorted_sources(cls, given: Any, info: ValidationInfo) -> Any:
        return carried(_read_sources)(given, info)

    def check_source(self) -> None:
        super().check_source()
        for name, source in (self.sources or {}).items():
            try:
                source.check_source()
            except Error as error:
                raise error.within(name) from None

    def keys_of(self, source: str | None) -> dict[str, str | None]:
        """Return a source's `keys`. A lone source, whose name is None, has none."""
        return self.sources[source].keys if self.sources and source is not None else {}

    def each_source(self) -> dict[str | None, Self]:
        """These options as they apply to each source, by name. A lone source has no name."""
        if self.sources is None:
            return {None: self}
        inherited = MixedSource.model_fields.keys() - {"weight", "keys"}
        return {
            name: self.model_copy(
                update={"sources": None}
                | {field: getattr(source, field) for field in source.model_fields_set & inherited}
            )
            for name, source in self.sources.items()
        }
