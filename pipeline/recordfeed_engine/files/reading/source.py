"""A source is a fixed list of files, with the way to decode them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from recordfeed_engine.core.errors import DataLoss, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.files.reading.decoder import open_tfrecord
from recordfeed_engine.files.reading.items import Decoder, Place
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.data_cache import DataCache
from recordfeed_engine.files.storage.local import LocalStorage


@dataclass(frozen=True)
class Source:
    """TFRecord files. Another kind of source overrides the methods.

    The cached properties take a time that grows with the number of files.
    """

    storage: Storage
    files: Sequence[File]  # in the order that `shuffle: false` reads them
    limits: Limits
    compression_type: str = ""
    declared_counts: Sequence[int] | None = None  # of each file's records, if the dataset says
    warnings: Sequence[Notice] = ()
    cache: DataCache | None = field(default=None, compare=False)
    _shards: dict[tuple[int, int], Self] = field(default_factory=dict, init=False, compare=False)

    def decoder(self, file: File, head: Bytes, place: Place) -> Decoder:
        return open_tfrecord(file, head, place, self.compression_type, self.limits)

    def unshuffled_turns(self) -> tuple[int, int]:
        """Return how many files take turns under `shuffle: false`, and the records per turn."""
        return 1, 1 << 62

    def check_count(self, index: int, records: int) -> None:
        """Raise if a file's number of records, damaged ones included, is not as declared."""
        if self.declared_counts and records != (declared := self.declared_counts[index]):
            path = self.files[index].path
            message = f"holds {records:,} records, but dataset_info.json declares {declared:,}"
            raise DataLoss(f"{quoted(path)} {message}", file=path)

    def check_epoch(self, records: int) -> None:
        """Raise if an epoch's number of records is wrong. Only snapshots declare one."""

    def shard(self, index: int, count: int) -> Self:
        """Return the source of every `count`-th file from `index`. The result is cached."""
        if count == 1:
            return self
        if (index, count) not in self._shards:
            counts = self.declared_counts and self.declared_counts[index::count]
            files = self.files[index::count]
            self._shards[index, count] = replace(self, files=files, declared_counts=counts)
        return self._shards[index, count]

    @property
    def local_storage(self) -> LocalStorage:
        """The storage as a LocalStorage. Use this only if `storage.is_local`."""
        assert isinstance(self.storage, LocalStorage)
        return self.storage

    @cached_property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def paths(self) -> Records:
        return Records.of([file.path.encode(errors="surrogateescape") for file in self.files])

    @cached_property
    def digests(self) -> tuple[int, str, str]:
        """The number of files, and digests of their names and sizes, the same on any server."""
        names = _digest("\0".join(file.path for file in self.files))
        sizes = _digest(",".join(str(file.size) for file in self.files))
        return len(self.files), names[:12], sizes[:12]

    @cached_property
    def identity(self) -> str:
        """A digest that two sources on this server share only if their records are the same."""
        versions = _digest("\0".join(file.version for file in self.files))
        manner = self.compression_type, self.declared_counts
        return _digest(ascii((self.storage.root, self.digests, versions, manner)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
