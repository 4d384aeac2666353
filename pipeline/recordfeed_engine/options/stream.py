"""Stream options. The reference in docs/options.md is checked against these models."""

from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.warnings import ALLOW_CODES
from recordfeed_engine.options.attr import Context, Func, func_from
from recordfeed_engine.options.base import (
    Attr,
    Count,
    Flag,
    Positive,
    Seed,
    Text,
    choice,
    integer,
)
from recordfeed_engine.options.features import FeatureOptions, check_names
from recordfeed_engine.options.grouping import (
    ByLengthOptions,
    ClipOptions,
    PackOptions,
    with_clip_features,
)
from recordfeed_engine.options.parse_ops import PARSE_OPS, read_parse_op
from recordfeed_engine.options.sources import (
    MAX_COUNT,
    BufferSize,
    MixOptions,
    Shuffle,
    SourceOptions,
)

MAX_PARALLELISM = 256
_MAX_RANKS = 1 << 20
EXTRAS = ("source", "file", "record", "frame", "seed")
FILLING_OPTIONS = ("pad_remainder", "even_remainder")  # which add copies to a short last step


def _some_of(words: tuple[str, ...]) -> Attr:
    """A list of these words, or one string of them joined by commas."""

    def read(value: Any, _: Context) -> tuple[str, ...]:
        names = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(names, list) or not all(name in words for name in names):
            raise InvalidArgument(f"it is a list of some of {list(words)}, not {quoted(value, 80)}")
        return tuple(dict.fromkeys(names))

    return Attr("s", "list.s", then=read, schema={"type": "array", "items": {"enum": list(words)}})


def _read_parse(value: Any, context: Context) -> list[Column]:
    func = value if isinstance(value, Func) else func_from(value)
    columns = read_parse_op(func.name, func.attr, context).columns(context)
    check_names(columns)
    return columns


_FUNC_SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": list(PARSE_OPS)}, "attr": {"type": "object"}},
}
Format = Annotated[Literal["json", "safetensors"], choice("json", "safetensors")]
_Ranks = Annotated[int, integer(1, _MAX_RANKS)]
_Epochs = Annotated[int, integer(0, MAX_COUNT)]
_Extras = Annotated[tuple[str, ...], _some_of(EXTRAS)]


class StreamOptions(FeatureOptions, SourceOptions, MixOptions):
    batch_size: Positive = Field(32, description="Records a batch, for each rank.")
    file_buffer_size: BufferSize = Field(10_000, description="Records in the shuffle buffer.")
    file_parallelism: Annotated[int, integer(1, MAX_PARALLELISM)] = Field(
        16, description="Files read at once, up to 256."
    )
    file_random_seed: Seed = Field(301, description="Seeds the order. 0 is an ordinary seed.")
    file_shuffle_shift_ratio: Annotated[float, Field(ge=0, le=1), Attr("f", "i")] = Field(
        0.0, description="Rotates each epoch's shuffled file list left by this share, 0 to 1."
    )
    shuffle: Shuffle = Field(
        True, description='Through a buffer, `"global"` for a full permutation, or false for none.'
    )
    num_epochs: _Epochs = Field(0, description="Counted from `start_epoch`; 0 is endless.")
    start_epoch: _Epochs = Field(0, description="The first epoch's number.")
    max_batches: Count = Field(0, description="End the response after so many; 0 is no limit.")
    drop_remainder: Flag = Field(False, description="Drop a last step that is not full.")
    pad_remainder: Flag = Field(
        False, description="Fill short batches with copies, and mark the real rows in `_valid`."
    )
    even_remainder: Flag = Field(
        False,
        description="Give all ranks equally many rows of a short last step, by adding copies.",
    )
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
    on_exhausted: Annotated[Literal["stop", "continue"], choice("stop", "continue")] = Field(
        "stop", description="When one of `sources` is spent: `stop`, or `continue` without it."
    )
    pack: PackOptions | None = Field(None, description="Pack records into rows of one length.")
    batch_by_length: ByLengthOptions | None = Field(
        None, description="Batch records of like length, under a budget of tokens."
    )
    clips: ClipOptions | None = Field(
        None, description="Deliver each frame of an episode or a video, with its neighbours."
    )
    extras: _Extras = Field(
        (), description="Outputs to add: `source`, `file`, `record`, `frame`, `seed`."
    )
    allow: Annotated[tuple[str, ...], _some_of(ALLOW_CODES)] = Field(
        (), description="Codes of refusals to waive, such as `missing_shards`, where that is meant."
    )
    edition: Text | None = Field(
        None, description="Asks for batches' `edition`, and fails if the files are not this one."
    )
    format: Format = Field("json", description="`json` or `safetensors`.")

    @classmethod
    def prepare(cls, given: Any, context: Context) -> Any:
        # Clients spell it with an underscore, so that a server which lacks it ignores it.
        if isinstance(given, dict) and "_edition" in given:
            given = {"edition": given["_edition"]} | given
        return with_clip_features(super().prepare(given, context), context)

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
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.sources and not any(source.weight for source in self.sources.values()):
            message = "sources: every weight is 0, so there is nothing to stream"
            raise InvalidArgument(message, option="sources")
        if self.pack and self.batch_by_length:
            message = "give only one of pack and batch_by_length"
            raise InvalidArgument(message, option="batch_by_length")
        for name, other in (
            *product(FILLING_OPTIONS, ("drop_remainder", "batch_by_length")),
            FILLING_OPTIONS,
            *product(("clips",), ("pack", "batch_by_length")),
        ):
            if getattr(self, name) and getattr(self, other):
                raise InvalidArgument(f"give only one of {name} and {other}", option=name)
        if "frame" in self.extras and not self.clips:
            raise InvalidArgument(
                "extras: frame is a clip's own, so it needs clips", option="extras"
            )
        if self.pack and "file" in self.extras:
            message = "extras: file cannot go with pack, whose outputs are numbers; use source"
            raise InvalidArgument(message, option="extras")
        if (budget := self.batch_by_length) and budget.multiple > budget.max_tokens:
            message = "batch_by_length: multiple is more than max_tokens, so no record fits"
            raise InvalidArgument(message, option="batch_by_length")
        for name in ("clips", "features", "sequence_features", "parse", "pack", "batch_by_length"):
            if self.is_snapshot and getattr(self, name):
                message = f"a snapshot takes no {name}: its elements are parsed already"
                raise InvalidArgument(message, option=name)
        if self.is_snapshot and self.shuffle == "global":
            message = (
                'a snapshot takes no shuffle: "global", since its elements have no index; '
                "use a file_buffer_size as large as the snapshot"
            )
            raise InvalidArgument(message, option="shuffle")
