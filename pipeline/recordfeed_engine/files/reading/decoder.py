"""Turns one TFRecord file's stored bytes into records, by inflating and then framing them."""

from collections.abc import Iterator
from functools import partial

from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, quoted
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.reading.framing import Framer
from recordfeed_engine.files.reading.inflate import (
    MOST_RATIOS,
    BrokenCompression,
    Inflater,
    UnreadCompression,
    detect_compression,
    inflater_for,
)
from recordfeed_engine.files.reading.items import HEAD_BYTES, Damage, Item, Place
from recordfeed_engine.files.reading.kernels import HEADER, starts_with_frame
from recordfeed_engine.files.reading.other_formats import foreign_error, unread_error
from recordfeed_engine.files.reading.snappy import HadoopBlocks, SnappyBlocks
from recordfeed_engine.files.storage.base import File

_HARMLESS_INFLATION = MIB
_ENDINGS_WITH_A_HEADER = (".gz", ".gzip", ".zlib", ".zz", ".deflate", ".bz2", ".zst", ".zstd")
_BLOCK_INFLATERS = {"SNAPPY": SnappyBlocks, "HADOOP_SNAPPY": HadoopBlocks}


class FileDecoder:
    """Yields the records from `place` on.

    A plain file is read from that offset. A compressed file is inflated from its start, and the
    bytes before `place` are dropped.
    """

    def __init__(
        self,
        file: File,
        place: Place,
        inflater: Inflater,
        framer: Framer,
        seekable: bool,
        limits: Limits,
        compression: str = "",
    ) -> None:
        self.compression = compression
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
            for piece, more in self._inflater.inflate(data, last):
                already_delivered = max(0, self._resume_offset - self._inflated)
                self._count_inflated(len(piece))
                items = self._framer.push(piece[already_delivered:])
                if not more or self._framer.broken:
                    break
                self.pending_bytes = self._held_bytes()
                yield items, True
                items = []
            if is_emptied(self._file):
                items.append(Damage(emptied_error(self._file)))
            elif last and not self._framer.broken:
                self._inflater.finish()
                items += self._framer.finish()
        except BrokenCompression as damage:
            items.append(self._framer.lose_rest(str(damage)))
        except UnreadCompression as packing:
            self._framer.broken = True
            items.append(Damage(unread_error(self._file.path, str(packing))))
        self.done = last or self._framer.broken
        self.pending_bytes = 0 if self.done else self._held_bytes()
        yield items, False

    def _held_bytes(self) -> int:
        """Return the memory in use: the unfinished record's size, plus the codec's window."""
        return self._framer.pending_bytes + self._inflater.held_bytes

    def _count_inflated(self, size: int) -> None:
        """Count inflated bytes, and raise if they pass `--max-inflation`."""
        self._inflated += size
        if self._inflated > _HARMLESS_INFLATION:
            what = f"times its size that {quoted(self._file.path)} inflates to"
            ratio = -(-self._inflated // self._file.size)
            self._limits.check("max_inflation", ratio, what, file=self._file.path)


def is_emptied(file: File) -> bool:
    """Return whether the file has no bytes, though its name says that it is compressed."""
    return not file.size and file.path.lower().endswith(_ENDINGS_WITH_A_HEADER)


def emptied_error(file: File) -> Error:
    reason = "it has no bytes, but even an empty compressed file has a header, so it was cut short"
    return DataLoss(reason).at(file.path, 0, 0)


def open_tfrecord(
    file: File,
    head: Bytes,
    place: Place,
    declared: str,
    limits: Limits,
) -> FileDecoder:
    """Detect the file's compression from `head`, its first bytes, and return its decoder.

    `declared` is the `compression_type` option, which must agree with what is detected.
    """
    found = detect_compression(head)
    if declared and found is not None and declared not in (found, found.removeprefix("HADOOP_")):
        raise InvalidArgument(
            f"compression_type is {declared}, but {quoted(file.path)} is "
            f"{found or 'plain, uncompressed TFRecord'}; leave the option out to detect each file",
            option="compression_type",
            file=file.path,
        )
    codec = found or ""
    most_bytes = file.size * MOST_RATIOS[codec]
    if place.offset > most_bytes:
        raise InvalidArgument(f"the cursor points past the end of {quoted(file.path)}")
    copy = head[:HEAD_BYTES].copy()  # a view would keep the whole first read alive
    framer = Framer(file.path, place, most_bytes, limits, partial(identify, file.path, copy))
    if blocks := _BLOCK_INFLATERS.get(codec):
        return FileDecoder(file, place, blocks(file, limits), framer, False, limits, codec)
    return FileDecoder(file, place, inflater_for(codec), framer, not codec, limits, codec)


def holds_records(head: Bytes) -> bool | None:
    """Return whether a file that starts with these bytes is TFRecord, or None if unsure."""
    codec = detect_compression(head) or ""
    if codec in _BLOCK_INFLATERS:  # these are detected by finding a record in the first block
        return True
    start = _inflated_start(head, codec)
    return None if codec and len(start) < HEADER else starts_with_frame(start)


def identify(path: str, head: Bytes) -> Error | None:
    """Return an error that names the file's format, if that is a known one but not TFRecord."""
    head = head[:HEAD_BYTES]
    if holds_records(head):
        return None
    start = _inflated_start(head, detect_compression(head) or "")
    return foreign_error(path, head.tobytes(), start[:HEAD_BYTES].tobytes())


def _inflated_start(head: Bytes, codec: str) -> Bytes:
    start, _ = next(inflater_for(codec).inflate(head, last=True))
    return start
