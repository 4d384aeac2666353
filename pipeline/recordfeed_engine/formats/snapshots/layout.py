"""Finds a snapshot's files in any of TensorFlow's layouts, and refuses one that is not whole."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format
from pydantic import ValidationError

from recordfeed_engine.core.errors import DataLoss, InvalidArgument, NotFound, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.tensor_proto import declared_bytes
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.storage.base import File, Folder, Storage, join
from recordfeed_engine.formats.snapshots.elements import compression_of
from recordfeed_engine.formats.snapshots.members import Member, members_from_spec
from recordfeed_engine.formats.snapshots.messages import (
    METADATA_FILE,
    SPEC_FILE,
    SUMMARY_FILE,
    DistributedMetadata,
    Metadata,
    Summary,
    parsed,
)
from recordfeed_engine.formats.snapshots.source import Shards, SnapshotSource

_RUN_ID = re.compile(r"[\w-]{1,200}")
_SHARD = re.compile(r"-?[0-9]+\.shard")
_DATA_FILE = re.compile(r"([0-9]+)\.snapshot")
_CHUNK = re.compile(r"chunk_([0-9]+)_([0-9]+)_([0-9]+)")


@dataclass(frozen=True)
class Snapshot:
    source: SnapshotSource
    dtypes: Sequence[int]  # of each stored component
    members: Sequence[Member] | None  # None where no spec was stored
    summary: Summary | None  # only if recordfeed wrote it
    paths: list[str]  # of all its data files

    def is_batched(self, option: bool | None) -> bool:
        return self.summary is not None if option is None else option


class Finder:
    def __init__(self, storage: Storage, limits: Limits, disk: Pool) -> None:
        self._storage = storage
        self._limits = limits
        self._disk = disk
        self._folder = ""
        self._listed = 0

    async def open(self, path: str) -> Snapshot:
        self._folder = await self._disk.run(self._metadata_folder, path)
        stored = await self._read(METADATA_FILE) or b""
        if stored.startswith((b"element_spec", b"compression")):
            return await self._distributed(stored)
        metadata = parsed(Metadata, stored, quoted(join(self._folder, METADATA_FILE)))
        if not metadata.finalized:
            raise self._loss("it is not finalized: its writer is still at work, or was stopped")
        if metadata.version not in (1, 2):
            message = f"{quoted(path)} has format version {metadata.version}; 1 and 2 are supported"
            raise InvalidArgument(message, file=path)
        if not _RUN_ID.fullmatch(metadata.run_id):
            raise self._loss(f"its run id, {quoted(metadata.run_id)}, is no folder's name")
        spec = await self._read(SPEC_FILE)
        members = None if spec is None else members_from_spec(spec)
        dtypes = list(metadata.dtype)
        if members is not None and dtypes != [member.stored_dtype for member in members]:
            raise self._loss(f"{SPEC_FILE} and {METADATA_FILE} list different components")
        # Only `Dataset.save` counts elements and stores a spec. Without a spec, 0 means unknown.
        total = metadata.num_elements if metadata.num_elements >= (spec is None) else None
        shards, in_turns = await self._disk.run(self._run_files, metadata.run_id, total)
        compression = None
        if metadata.version == 1 and (first := next((s[0] for s in shards if s[0].size), None)):
            head = await self._storage.read(first, 0, min(first.size, HEAD_BYTES))
            compression = compression_of(head, 1)
        counts = [total] if len(shards) == 1 and total is not None else []
        source = self._source(
            shards, counts, dtypes, members, metadata.version, compression, in_turns, total
        )
        paths = [file.path for files in shards for file in files]
        return Snapshot(source, dtypes, members, await self._summary(metadata.run_id), paths)

    async def _distributed(self, stored: bytes) -> Snapshot:
        """Open a snapshot that `distributed_save` wrote."""
        try:
            metadata: Any = text_format.Parse(stored, DistributedMetadata())
        except (text_format.ParseError, ValueError):
            raise self._loss(f"{METADATA_FILE} is not well-formed") from None
        members = members_from_spec(metadata.element_spec)
        dtypes = [member.stored_dtype for member in members]
        chunks = await self._disk.run(self._chunks)
        shards = [[file] for file in chunks]
        known = metadata.compression if metadata.compression in ("GZIP", "SNAPPY") else None
        source = self._source(shards, list(chunks.values()), dtypes, members, 2, known, True, None)
        return Snapshot(source, dtypes, members, None, [file.path for file in chunks])

    def _source(
        self,
        shards: list[list[File]],
        counts: list[int],
        dtypes: list[int],
        members: list[Member] | None,
        version: int,
        compression: str | None,
        in_turns: bool,
        total: int | None,
    ) -> SnapshotSource:
        if not dtypes:
            raise InvalidArgument(f"the elements of {quoted(self._folder)} hold no tensor")
        self._limits.check("max_features", len(dtypes), "members in the snapshot")
        for member in members or ():
            size = declared_bytes(member.shape or (), 1)
            if member.kind != "sparse":
                self._limits.check("max_batch_bytes", size, f"values in {quoted(member.name)}")
        storage = Shards(self._storage, shards)
        return SnapshotSource(
            storage,
            list(storage.parts),
            self._limits,
            folder=self._folder,
            version=version,
            compression=compression,
            components=len(dtypes),
            shards=len(shards),
            in_turns=in_turns,
            counts={file.path: count for file, count in zip(storage.parts, counts, strict=False)},
            total=total,
        )

    def _metadata_folder(self, path: str) -> str:
        """Return the folder that holds the metadata file.

        `Dataset.snapshot` and the legacy writer put it one level down, in a folder named by a hash.
        """
        if not isinstance(self._storage.find(path), Folder):
            raise NotFound(f"there is no snapshot folder {quoted(path)}", option="snapshot_path")
        self._folder = path
        if self._has(METADATA_FILE):
            return path
        inner = sorted(
            child.path
            for child in self._storage.children(path, lambda name: not name.startswith("."))
            if isinstance(child, Folder) and self._storage.find(join(child.path, METADATA_FILE))
        )
        if len(inner) > 1:
            message = f"{quoted(path)} holds {len(inner)} snapshots; name one of {quoted(inner)}"
            raise InvalidArgument(message, option="snapshot_path")
        if inner:
            return inner[0]
        if self._has(SPEC_FILE):
            raise self._loss(f"{METADATA_FILE} is missing")
        message = f"{quoted(path)} is no snapshot: it has no {METADATA_FILE}"
        raise NotFound(message, option="snapshot_path")

    def _run_files(self, run_id: str, total: int | None) -> tuple[list[list[File]], bool]:
        """Return the files of each shard, and whether the shards take turns."""
        run = join(self._folder, run_id)
        if not self._has(run_id):
            if total == 0:
                return [], True
            raise self._loss(f"the folder of its data, {quoted(run_id)}, is missing")
        if legacy := self._data_files(run):
            return [[file] for file in legacy], False
        folders = sorted(child.path for child, _ in self._matching(run, _SHARD))
        shards = [self._data_files(folder) for folder in folders]
        for folder, files in zip(folders, shards, strict=True):
            if not files or not all(file.size for file in files):  # TensorFlow writes no empty one
                raise self._loss(f"a file in {quoted(folder)} is missing or empty")
        if total and not shards:
            raise self._loss(f"it declares {total:,} elements, but has no shard")
        return shards, True

    def _data_files(self, folder: str) -> list[File]:
        found = self._matching(folder, _DATA_FILE)
        files = {numbers[0]: file for file, numbers in found if isinstance(file, File)}
        for number in range(len(files)):
            if number not in files:
                raise self._loss(f"{quoted(join(folder, f'{number:08d}.snapshot'))} is missing")
        return [files[number] for number in range(len(files))]

    def _chunks(self) -> dict[File, int]:
        """Return the chunk files in order, each with the element count that its name declares."""
        if self._has("ERROR") or not self._has("DONE"):
            raise self._loss("it has an ERROR file, or no DONE file: its writers did not finish")
        if not self._has("chunks"):
            raise self._loss("its chunks are missing")
        chunks, following = {}, defaultdict[int, int](int)
        found = self._matching(join(self._folder, "chunks"), _CHUNK)
        for file, (stream, index, count) in sorted(found, key=lambda each: each[1][1::-1]):
            if index != following[stream] or not isinstance(file, File):
                raise self._loss(f"chunk {following[stream]} of stream {stream} is missing")
            chunks[file], following[stream] = count, index + 1
        return chunks

    def _matching(
        self, folder: str, name: re.Pattern[str]
    ) -> list[tuple[File | Folder, list[int]]]:
        """Return the folder's entries that match `name`, each with the numbers in its name."""
        found = []
        for child in self._storage.children(folder, lambda child: bool(name.fullmatch(child))):
            self._listed += 1
            self._limits.check("max_files", self._listed, "files in the snapshot")
            numbers = re.findall("[0-9]+", child.path.rpartition("/")[2])
            found.append((child, list(map(int, numbers))))
        return found

    async def _summary(self, run_id: str) -> Summary | None:
        if (stored := await self._read(SUMMARY_FILE)) is None:
            return None
        summary = read_summary(stored, self._folder)
        return summary if summary.run_id == run_id else None  # or TensorFlow has saved over it

    async def _read(self, name: str) -> bytes | None:
        file = await self._disk.run(self._storage.find, join(self._folder, name))
        if not isinstance(file, File):
            return None
        self._limits.check("max_tensor_bytes", file.size, f"bytes in {name}", file=file.path)
        return (await self._storage.read(file, 0, file.size)).tobytes() if file.size else b""

    def _has(self, name: str) -> bool:
        return self._storage.find(join(self._folder, name)) is not None

    def _loss(self, reason: str) -> DataLoss:
        folder = self._folder or "."
        return DataLoss(f"the snapshot {quoted(folder)} cannot be read: {reason}", file=folder)


def read_summary(stored: bytes, folder: str) -> Summary:
    try:
        return Summary.model_validate_json(stored)
    except ValidationError:
        path = join(folder, SUMMARY_FILE)
        raise DataLoss(f"{quoted(path)} is damaged, or from a later release", file=path) from None
