"""Decodes one TFRecord file: inflate, then frame."""

from collections.abc import Iterator

from pipeline.native.jit import Bytes
from pipeline.reading.framing import Framer, starts_with_frame
from pipeline.reading.inflate import (
    MOST_DEFLATE_RATIO,
    BrokenCompression,
    Inflater,
    detect_compression,
    inflater_for,
)
from pipeline.reading.items import Item, Place
from pipeline.runtime.errors import InvalidArgument, quoted
from pipeline.runtime.limits import MIB, Limits
from pipeline.storage.base import File

_HARMLESS_INFLATION = MIB


class FileDecoder:
    """Starts at `place`. Only a plain file can be entered there; others inflate from the start."""

    def __init__(
        self,
        file: File,
        place: Place,
        inflater: Inflater,
        framer: Framer,
        seekable: bool,
        limits: Limits,
    ) -> None:
        self._file = file
        self._inflater = inflater
        self._framer = framer
        self._limits = limits
        self._resume_offset = place.offset
        self.start = self._inflated = place.offset if seekable else 0
        self.done = False
        self.pending_bytes = 0

    def decode(self, data: Bytes, last: bool) -> Iterator[tuple[list[Item], bool]]:
        items: list[Item] = []
        try:
            for piece, more in self._inflater.inflate(data):
                already_delivered = max(0, self._resume_offset - self._inflated)
                self._count(len(piece))
                items = self._framer.push(piece[already_delivered:])
                if not more or self._framer.broken:
                    break
                self.pending_bytes = self._framer.pending_bytes
                yield items, True
                items = []
            if last and not self._framer.broken:
                self._inflater.finish()
                items += self._framer.finish()
        except BrokenCompression as damage:
            items.append(self._framer.lose_rest(str(damage)))
        self.done = last or self._framer.broken
        self.pending_bytes = 0 if self.done else self._framer.pending_bytes
        yield items, False

    def _count(self, size: int) -> None:
        self._inflated += size
        if self._inflated > _HARMLESS_INFLATION:
            what = f"times its size that {quoted(self._file.path)} inflates to"
            ratio = -(-self._inflated // self._file.size)
            self._limits.check("max_inflation", ratio, what, file=self._file.path)


def open_tfrecord(
    file: File, head: Bytes, place: Place, declared: str, limits: Limits
) -> FileDecoder:
    """`head` is the file's first bytes, and `declared` the compression_type option."""
    found = detect_compression(head)
    if declared and found is not None and found != declared:
        raise InvalidArgument(
            f"compression_type is {declared}, but {quoted(file.path)} is "
            f"{found or 'plain, uncompressed TFRecord'}; leave the option out to detect each file",
            option="compression_type",
            file=file.path,
        )
    most_bytes = file.size * (MOST_DEFLATE_RATIO if found else 1)
    if place.offset > most_bytes:
        raise InvalidArgument(f"the cursor points past the end of {quoted(file.path)}")
    framer = Framer(file.path, place, most_bytes, limits)
    return FileDecoder(file, place, inflater_for(found), framer, not found, limits)


def holds_records(head: Bytes) -> bool:
    """Whether a file that starts with these bytes is TFRecord, under any compression."""
    first, _ = next(inflater_for(detect_compression(head)).inflate(head))
    return starts_with_frame(first)
