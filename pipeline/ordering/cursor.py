"""A position as a string that any server with the same files can resume from.

Version 1 is unpadded URL-safe base64 of: the byte 1, a JSON array, and a CRC-32 of both.
"""

import base64
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import orjson
from pydantic import Field, TypeAdapter

from pipeline.ordering.order import Checkpoint, Order, Position
from pipeline.reading.items import Place
from pipeline.runtime.errors import Conflict, InvalidArgument
from pipeline.storage.base import File

VERSION = 1

_Count = Annotated[int, Field(ge=0, lt=1 << 61)]
_Lane = tuple[_Count, _Count, _Count]
_Checkpoint = tuple[_Count, _Count, Annotated[int, Field(ge=1)], _Count, list[_Lane]]
_Files = tuple[int, str, str]
_Settings = list[bool | int | float | None]
_BODY = TypeAdapter(tuple[_Settings, _Files, _Checkpoint | None, _Count, _Count, _Count])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


class Cursors:
    """Writes and reads the cursors of one order. `settings` holds the options that decide it."""

    def __init__(self, order: Order, settings: Mapping[str, Any], files: Sequence[File]) -> None:
        self._order = order
        self._settings = settings
        self._files = (
            len(files),
            _digest("\0".join(file.path for file in files)),
            _digest(",".join(str(file.size) for file in files)),
        )
        self._checkpoint: Checkpoint | None = None
        self._prefix = self._prefix_for(None)

    def write(self, position: Position, next_index: int) -> str:
        if position.checkpoint is not self._checkpoint:
            self._checkpoint = position.checkpoint
            self._prefix = self._prefix_for(position.checkpoint)
        body = b"%b,%d,%d,%d]" % (self._prefix, position.epoch, position.emitted, next_index)
        return base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).rstrip(b"=").decode()

    def read(self, cursor: str) -> tuple[Position, int]:
        """The position, and the index of the batch that follows it."""
        damaged = InvalidArgument("the cursor is damaged, cut short or no cursor", option="cursor")
        try:
            raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True)
            if len(raw) < 5 or zlib.crc32(raw[:-4]).to_bytes(4) != raw[-4:]:
                raise damaged
            if raw[0] != VERSION:
                message = f"the cursor has version {raw[0]}; this server reads up to {VERSION}"
                raise Conflict(message, option="cursor")
            settings, files, stored, epoch, emitted, index = _BODY.validate_json(raw[1:-4])
            self._compare(dict(zip(self._settings, settings, strict=True)), files)
        except ValueError:
            raise damaged from None
        checkpoint = None
        if stored:
            lanes = tuple((ordinal, Place(*place)) for ordinal, *place in stored[4])
            checkpoint = Checkpoint(*stored[:4], lanes)
            if not self._is_possible(checkpoint, emitted):
                raise damaged
        return Position(epoch, emitted, checkpoint), index

    def _prefix_for(self, checkpoint: Checkpoint | None) -> bytes:
        stored = checkpoint and [
            *checkpoint[:4],
            [(ordinal, *place) for ordinal, place in checkpoint.lanes],
        ]
        array = orjson.dumps([list(self._settings.values()), self._files, stored])
        return bytes([VERSION]) + array[:-1]

    def _compare(self, settings: Mapping[str, Any], files: _Files) -> None:
        differences = [
            f"{name} was {orjson.dumps(was).decode()} and is {orjson.dumps(now).decode()}"
            for name, was in settings.items()
            if was != (now := self._settings[name]) and None not in (was, now)
        ]
        if files[0] != self._files[0]:
            differences.append(f"there were {files[0]} files and are {self._files[0]}")
        elif files != self._files:
            differences.append(
                f"the files' {'names' if files[1] != self._files[1] else 'sizes'} differ"
            )
        if differences:
            message = "the cursor belongs to another stream: " + "; ".join(differences)
            raise Conflict(message, option="cursor")

    def _is_possible(self, checkpoint: Checkpoint, emitted: int) -> bool:
        order, ordinals = self._order, {ordinal for ordinal, _ in checkpoint.lanes}
        return (
            checkpoint.entered <= emitted
            and emitted > 0
            and checkpoint.lane < len(checkpoint.lanes) == len(ordinals) <= order.lanes
            and checkpoint.turn_left <= order.turn_size
            and max(ordinals) < checkpoint.next_ordinal <= order.files
        )
