"""Stream options. The reference in docs/options.md is checked against these models."""

from typing import Annotated, Any, Literal

from pydantic import Field

from pipeline.options.attr import Context, Func, func_from
from pipeline.options.base import (
    Attr,
    BoundOptions,
    Count,
    Flag,
    Positive,
    Seed,
    Text,
    choice,
    integer,
)
from pipeline.options.features import FeatureOptions, check_names
from pipeline.options.parse_ops import PARSE_OPS, read_parse_op
from pipeline.parsing.columns import Column
from pipeline.runtime.errors import InvalidArgument, quoted
from pipeline.runtime.limits import Limits

MAX_PARALLELISM = 256
_MAX_RANKS = 1 << 20
_MAX_COUNT = 1 << 48
_SOURCES = ("file_pattern", "snapshot", "snapshot_path")


def _read_pattern(value: Any, _: Context) -> str | tuple[str, ...]:
    parts = value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, str) and part for part in parts):
        raise InvalidArgument(f"it takes a pattern or a list of them, not {quoted(value, 80)}")
    return value if isinstance(value, str) else tuple(parts)


def _read_parse(value: Any, context: Context) -> list[Column]:
    func = value if isinstance(value, Func) else func_from(value)
    columns = read_parse_op(func.name, func.attr, context).columns(context)
    check_names(columns)
    return columns


_PATTERN_SCHEMA = {"type": ["string", "array"], "items": {"type": "string"}}
_FUNC_SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": list(PARSE_OPS)}, "attr": {"type": "object"}},
}
Pattern = Annotated[
    str | tuple[str, ...], Attr("s", "list.s", then=_read_pattern, schema=_PATTERN_SCHEMA)
]
Compression = Annotated[str, choice("", "GZIP", "ZLIB")]
Format = Annotated[Literal["json", "safetensors"], choice("json", "safetensors")]
_Ranks = Annotated[int, integer(1, _MAX_RANKS)]
_Epochs = Annotated[int, integer(0, _MAX_COUNT)]
_PATTERN_HELP = "A glob, a folder, `name@N`, several of these joined by commas, or a list."
_COMPRESSION_HELP = "`GZIP` or `ZLIB` to insist on it; empty tells each file's kind from its bytes."


class FileOptions(BoundOptions):
    """What every route that looks at files takes."""

    file_pattern: Pattern = Field(description=_PATTERN_HELP)
    compression_type: Compression = Field("", description=_COMPRESSION_HELP)


class SourceOptions(BoundOptions):
    """Where the records come from: files, or a snapshot."""

    file_pattern: Pattern | None = Field(None, description=_PATTERN_HELP)
    compression_type: Compression = Field("", description=_COMPRESSION_HELP)
    snapshot: Text | None = Field(None, description="A snapshot that was written here, by name.")
    snapshot_path: Text | None = Field(None, description="Any snapshot's folder under ROOT.")
    batched: Flag | None = Field(
        None,
        description="Each stored element is one batch. The default if recordfeed wrote it.",
    )

    def check_source(self) -> None:
        given = [name for name in _SOURCES if getattr(self, name) is not None]
        if not given:
            message = "file_pattern: it is required, unless snapshot or snapshot_path is given"
            raise InvalidArgument(message, option="file_pattern")
        if len(given) > 1:
            raise InvalidArgument(f"give only one of {' and '.join(given)}", option=given[1])
        if self.file_pattern is not None and self.batched:
            raise InvalidArgument("batched applies only to a snapshot", option="batched")
        if self.file_pattern is None and self.compression_type:
            message = "a snapshot takes no compression_type: its compression is detected"
            raise InvalidArgument(message, option="compression_type")


class StreamOptions(FeatureOptions, SourceOptions):
    batch_size: Positive = Field(32, description="Records a batch, for each rank.")
    file_buffer_size: Annotated[int, integer(1, _MAX_COUNT)] = Field(
        10_000, description="Records in the shuffle buffer."
    )
    file_parallelism: Annotated[int, integer(1, MAX_PARALLELISM)] = Field(
        16, description="Files read at once, up to 256."
    )
    file_random_seed: Seed = Field(301, description="Seeds the order. 0 is an ordinary seed.")
    file_shuffle_shift_ratio: Annotated[float, Field(ge=0, le=1), Attr("f", "i")] = Field(
        0.0, description="Rotates each epoch's shuffled file list left by this share, 0 to 1."
    )
    shuffle: Flag = Field(True, description="If false: files sorted by path, records as written.")
    num_epochs: _Epochs = Field(0, description="Counted from `start_epoch`; 0 is endless.")
    start_epoch: _Epochs = Field(0, description="The first epoch's number.")
    max_batches: Count = Field(0, description="End the response after so many; 0 is no limit.")
    drop_remainder: Flag = Field(False, description="Drop a last step that is not full.")
    rank: Count = Field(0, description="Which slice of every step to deliver.")
    world_size: _Ranks = Field(1, description="How many slices a step has.")
    step_offset: Count = Field(0, description="Steps to pass before the first one delivered.")
    step_stride: _Ranks = Field(1, description="Deliver every n-th step.")
    shard_index: Count = Field(0, description="Which of the shards to read.")
    num_shards: _Ranks = Field(1, description="Read only every n-th of the sorted files.")
    cursor: Text | None = Field(None, description="Continue just after the batch that carried it.")
    on_error: Annotated[Literal["fail", "skip"], choice("fail", "skip")] = Field(
        "fail", description="`fail` or `skip`, for damaged and unparsable records."
    )
    max_errors: Count = Field(100, description="Skips allowed in one epoch of one response.")
    parse: Annotated[list[Column], Attr("func", then=_read_parse, schema=_FUNC_SCHEMA)] | None = (
        Field(None, description="One of TensorFlow's parse ops, in place of feature specs.")
    )
    format: Format = Field("json", description="`json` or `safetensors`.")

    def check(self, limits: Limits) -> None:
        """What no single option can tell."""
        limits.check("max_batch_size", self.batch_size, "batch_size", option="batch_size")
        for index, count in (
            ("rank", "world_size"),
            ("step_offset", "step_stride"),
            ("shard_index", "num_shards"),
        ):
            if getattr(self, index) >= getattr(self, count):
                message = f"{index} must be less than {count}, which is {getattr(self, count)}"
                raise InvalidArgument(message, option=index)
        if self.parse is not None and (self.features or self.sequence_features):
            message = (
                "parse takes the place of features and sequence_features; give one or the other"
            )
            raise InvalidArgument(message, option="parse")
        self.check_source()
        for name in ("features", "sequence_features", "parse"):
            if self.file_pattern is None and getattr(self, name):
                message = f"a snapshot takes no {name}: its elements are parsed already"
                raise InvalidArgument(message, option=name)

    def order_settings(self) -> dict[str, Any]:
        """The options that a cursor is tied to; None for those that have no effect."""
        shuffling = (
            "file_random_seed",
            "file_buffer_size",
            "file_parallelism",
            "file_shuffle_shift_ratio",
        )
        return {name: getattr(self, name) for name in ("shuffle", "shard_index", "num_shards")} | {
            name: getattr(self, name) if self.shuffle else None for name in shuffling
        }

    @property
    def source_name(self) -> str:
        """A short name for logs and status."""
        pattern = self.file_pattern or self.snapshot or self.snapshot_path or ""
        return (pattern if isinstance(pattern, str) else ",".join(pattern[:100]))[:200]
