"""A source is a fixed list of files, with the way to decode them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.native.jit import Bytes
from pipeline.reading.decoder import open_tfrecord
from pipeline.reading.items import Decoder, Place
from pipeline.runtime.limits import KIB, Limits
from pipeline.storage.base import File, Storage

HEAD_BYTES = 4 * KIB  # enough to tell what a file is


@dataclass(frozen=True)
class Source:
    """TFRecord files. Another kind of source overrides the methods."""

    storage: Storage
    files: Sequence[File]  # in the order that `shuffle: false` reads them
    limits: Limits
    compression_type: str = ""

    def decoder(self, file: File, head: Bytes, place: Place) -> Decoder:
        return open_tfrecord(file, head, place, self.compression_type, self.limits)

    def unshuffled_turns(self) -> tuple[int, int]:
        """With `shuffle: false`: how many files take turns, and the records in one turn."""
        return 1, 1 << 62

    def check_epoch(self, records: int) -> None:
        """Told how many records a whole epoch held, for a source that knows what to expect."""

    @cached_property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def identity(self) -> bytes:
        """Equal for two sources on this server only if they hold the very same bytes."""
        described = (self.storage.root, self.compression_type, list(self.files))
        return hashlib.sha256(ascii(described).encode()).digest()
