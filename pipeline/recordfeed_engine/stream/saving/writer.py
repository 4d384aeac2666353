"""Writes a stream in the layout of `Dataset.save`, each batch as one element.

There is one shard, since TensorFlow's order for several depends on the reader's core count,
and one file in it, since `Dataset.load` fails at a shard's second file.
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import anyio

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Features
from recordfeed_engine.formats.snapshots.encoding import Outline, encode, outline_of
from recordfeed_engine.formats.snapshots.members import Member, spec_of
from recordfeed_engine.formats.snapshots.messages import (
    METADATA_FILE,
    SPEC_FILE,
    SUMMARY_FILE,
    Metadata,
    Summary,
    TensorSummary,
)
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.saving.draft import Draft
from recordfeed_engine.stream.saving.options import WriteOptions
from recordfeed_engine.stream.stream import Batch, Stream

OpenStream = Callable[[StreamOptions, Render], Awaitable[Stream]]


class Writer:
    """Call `begin`, then `finish`. Either cleans up after itself if it fails or is cancelled."""

    def __init__(self, destination: Path, request: WriteOptions, resources: Resources) -> None:
        if not (request.options.num_epochs or request.options.max_batches):
            message = "an endless stream cannot be written: give num_epochs or max_batches"
            raise InvalidArgument(message, option="num_epochs")
        self._request = request
        self._disk = resources.disk
        self._members: list[Member] = []
        run_id = str(secrets.randbits(63))
        self._draft = Draft(destination, f"{run_id}/00000000.shard/00000000.snapshot")
        self.summary = Summary(
            run_id=run_id, version=request.version, compression=request.compression
        )

    async def begin(self, open_stream: OpenStream) -> Stream:
        try:
            await self._disk.run(self._draft.begin)
            return await open_stream(self._request.options, self._render)
        except BaseException:
            await self._discard()
            raise

    async def finish(self, stream: Stream, progress: Callable[[], None] = lambda: None) -> None:
        summary = self.summary
        try:
            with closing(stream):
                while batches := await stream.next():
                    await self._append(batches)
                    del batches  # the next call gives their memory back
                    summary.batches, summary.records = stream.batches, stream.records
                    summary.skipped = stream.skipped
                    progress()
            self._note_warnings(stream.end_fields())
            summary.skipped, summary.dropped = stream.skipped, stream.dropped
            if not summary.batches:
                nothing, _ = stream.plan.parser.parse(Records.of([]), lambda _: None)
                self._note(outline_of(nothing))
            await self._disk.run(self._draft.publish, self._small_files())
        finally:
            await self._discard()

    async def _append(self, batches: list[Batch]) -> None:
        await self._disk.run(self._draft.append, [batch.body[1] for batch in batches])
        for batch in batches:
            outline, data = batch.body
            self._note(outline)
            self._note_warnings(batch.fields)
            self.summary.stored_bytes += len(data)

    async def _discard(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._disk.run(self._draft.discard)

    def _note_warnings(self, fields: dict[str, Any]) -> None:
        self.summary.warnings += fields.get("warnings", [])

    def _render(self, features: Features, admit: Admit) -> tuple[Outline, bytes]:
        features = Features(dict(features))  # each is looked up several times
        request = self._request
        return outline_of(features), encode(features, request.version, request.compression, admit)

    def _note(self, outline: Outline) -> None:
        summary = self.summary
        if not self._members:
            self._members, summary.features = outline.members, outline.kinds
            summary.tensors = {
                name: TensorSummary(
                    dtype=dtype.tensorflow, tensor_shape=list(shape), tensor_size_bytes=size
                )
                for name, (dtype, shape, size) in outline.tensors.items()
            }
        self._members = list(map(Member.widened, self._members, outline.members))
        for name, (_, _, size) in outline.tensors.items():
            summary.tensors[name].total_bytes += size

    def _small_files(self) -> dict[str, bytes]:
        metadata = Metadata(
            run_id=self.summary.run_id,
            creation_timestamp=time.time_ns() // 1000,
            version=self.summary.version,
            dtype=[member.stored_dtype for member in self._members],
            num_elements=self.summary.batches,
            finalized=True,
        )
        return {
            SPEC_FILE: spec_of(self._members),
            SUMMARY_FILE: self.summary.model_dump_json(indent=1).encode() + b"\n",
            METADATA_FILE: metadata.SerializeToString(),
        }
