"""The body of a version 1 cursor: a JSON array. It is frozen, and takes no further option."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter
from pydantic_core import to_json

from recordfeed_engine.files.reading.items import Place
from recordfeed_engine.order.positions import Checkpoint, Position

SHUFFLING = ("file_random_seed", "file_buffer_size", "file_parallelism", "file_shuffle_shift_ratio")
OPTIONS = ("shuffle", "shard_index", "num_shards", *SHUFFLING)
FILES = ("files", "names", "sizes")

_Count = Annotated[int, Field(ge=0, lt=1 << 61)]
_Checkpoint = tuple[_Count, _Count, int, _Count, list[tuple[_Count, _Count, _Count]]]
_Options = list[bool | int | float | None]
_BODY = TypeAdapter(
    tuple[_Options, tuple[int, str, str], _Checkpoint | None, _Count, _Count, _Count]
)


class Body(NamedTuple):
    settings: dict[str, Any]
    position: Position
    next_index: int


def read(body: bytes) -> Body:
    """Raises ValueError."""
    options, files, stored, epoch, emitted, index = _BODY.validate_json(body)
    settings = dict(zip(OPTIONS + FILES, [*options, *files], strict=True))
    checkpoint = None
    if stored:
        lanes = tuple((ordinal, Place(*place)) for ordinal, *place in stored[4])
        checkpoint = Checkpoint(*stored[:4], lanes)
    return Body(settings, Position(epoch, emitted, checkpoint), index)


class Writer:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = [[settings.get(name) for name in names] for names in (OPTIONS, FILES)]
        self._checkpoint: Checkpoint | None = None
        self._prefix = self._prefix_for(None)

    def write(self, position: Position, index: int) -> bytes:
        if position.checkpoint is not self._checkpoint:
            self._checkpoint = position.checkpoint
            self._prefix = self._prefix_for(position.checkpoint)
        return b"%b,%d,%d,%d]" % (self._prefix, position.epoch, position.emitted, index)

    def _prefix_for(self, checkpoint: Checkpoint | None) -> bytes:
        stored = checkpoint and [
            *checkpoint[:4],
            [(ordinal, *place) for ordinal, place in checkpoint.lanes],
        ]
        return to_json([*self._settings, stored])[:-1]
