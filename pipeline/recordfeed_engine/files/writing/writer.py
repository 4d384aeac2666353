"""Writes records, given one at a time or as columns, to a set of shards."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter

from recordfeed_engine.core.errors import InvalidArgument, TooLarge, quoted
from recordfeed_engine.core.limits import GIB, MIB
from recordfeed_engine.files.writing.examples import (
    RecordSerializer,
    serialize_columns,
    with_known_kind,
)
from recordfeed_engine.files.writing.folders import explained
from recordfeed_engine.files.writing.from_python import columns_of
from recordfeed_engine.files.writing.pieces import Pieces
from recordfeed_engine.files.writing.shards import ENDINGS, ShardSet

DEFAULT_SHARD_BYTES = "256MiB"
_BUFFER_BYTES = MIB  # single records are framed and stored together, once there are this many
_LONGEST_RECORD = 2 * GIB - MIB  # protobuf reads no longer message, and nor does a server


class RecordWriter:
    """A value that is refused leaves the writer as it was. Any failure to store ends it."""

    def __init__(
        self, prefix: str, shard_bytes: int | str, compression: str | None, overwrite: bool
    ) -> None:
        self._prefix = prefix
        self._shards = ShardSet(prefix, _size_of(shard_bytes), _codec_of(compression), overwrite)
        self._serializer = RecordSerializer()
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._lock = threading.RLock()
        self._process = os.getpid()
        self.types = self._serializer.types
        self.is_open = True
        self.records = 0
        with self._storing():
            self._shards.begin()

    def write(self, features: Mapping[str, Any], lists: Mapping[str, Any] | None) -> None:
        with self._lock:
            self.write_record(self._serializer.serialize(features, lists, self._locate))

    def write_record(self, record: bytes) -> None:
        with self._lock:
            self._check_open()
            self._check_size(len(record), 0)
            self._buffer.append(record)
            self._buffered_bytes += len(record) + 16
            self.records += 1
            if self._buffered_bytes >= _BUFFER_BYTES:
                self._flush()

    def write_batch(self, table: Any) -> None:
        with self._lock:
            self._check_open()
            columns, count = columns_of(table, self._locate_in_batch)
            if doubts := self.types.check(columns):
                raise doubts[0]
            self.types.note(columns)
            typed = [with_known_kind(column, self.types) for column in columns]
            with self._storing():
                for records in serialize_columns(typed, count):
                    self.write_frames(records.framed())

    def write_frames(self, frames: Pieces) -> None:
        """Store records that are framed already, as `convert` has them from its threads."""
        with self._lock:
            self._check_open()
            self._flush()
            with self._storing():
                if len(frames.whole) > _LONGEST_RECORD:
                    sizes = frames.bounds[1:] - frames.bounds[:-1]
                    self._check_size(int(sizes.max()), int(sizes.argmax()))
                self._shards.append(frames)
            self.records += len(frames)

    def close(self) -> list[Path]:
        """Make the shards appear, and return their paths."""
        with self._lock:
            self._check_open()
            self._flush()
            with self._storing():
                paths = self._shards.publish()
            self.discard()
            return paths

    def discard(self) -> None:
        """End the writer. A forked child has a copy of it, and must leave the files alone."""
        if self.is_open and os.getpid() == self._process:
            with self._lock, suppress(OSError):  # the next writer of this name will tidy up
                self.is_open = False
                self._shards.release()

    def _flush(self) -> None:
        if self._buffer:
            with self._storing():
                self._shards.append(Pieces.of(self._buffer).framed())
            self._buffer, self._buffered_bytes = [], 0

    @contextmanager
    def _storing(self) -> Iterator[None]:
        """After a failure or an interruption here, nobody knows which records a shard holds."""
        try:
            with explained(f"write {quoted(self._prefix)}"):
                yield
        except BaseException:
            self.discard()
            raise

    def _check_open(self) -> None:
        if not self.is_open:
            raise InvalidArgument(f"the writer of {quoted(self._prefix)} has closed or failed")
        if os.getpid() != self._process:
            message = "a writer belongs to the process that made it; give each process its own"
            raise InvalidArgument(message)

    def _check_size(self, size: int, row: int) -> None:
        if size > _LONGEST_RECORD:
            limit = f"past the limit of {_LONGEST_RECORD:,}"
            raise TooLarge(f"{self._locate(row)}: the record has {size:,} bytes, {limit}")

    def _locate(self, row: int) -> str:
        return f"row {self.records + row}"

    def _locate_in_batch(self, row: int) -> str:
        return self._locate(row) + (f" (row {row} of this batch)" if self.records else "")


def _size_of(shard_bytes: int | str) -> int:
    with suppress(ValueError):
        # pydantic would take `1,000` for 1, and pass over whatever follows a size.
        if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*[A-Za-z]*\s*", str(shard_bytes)):
            size = TypeAdapter(ByteSize).validate_python(str(shard_bytes))
            if size > 0:
                return size
    raise InvalidArgument(f"a shard's size is given as in '256MiB', not as {quoted(shard_bytes)}")


def _codec_of(compression: str | None) -> str | None:
    name = str(compression or "none").upper()
    if (codec := None if name == "NONE" else name) not in ENDINGS:
        message = f"compression is 'gzip' or 'zlib', which TensorFlow reads, not {compression!r}"
        raise InvalidArgument(message)
    return codec
