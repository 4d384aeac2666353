"""Brings together the frames that a job's clips hold, without reading the rest of their records.

A record's layout says where its frames lie, and has a checksum for each. The global shuffle keeps
layouts in its index. Under any other order, the first job to meet a record reads it whole, checks
it, and leaves its layout for the jobs that follow.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import anyio
import numpy as np

from recordfeed_engine.batch.selection.frames import Frames
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import PADDING, Bytes, Ints, Table
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.reading.local_files import LocalFiles
from recordfeed_engine.order.clips import frame_counts
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    DAMAGED,
    FILE,
    NUMBER,
    ROW_BYTES,
    SIZE,
    SOURCE,
)
from recordfeed_engine.order.references import new_references
from recordfeed_engine.stream import clip_kernels
from recordfeed_engine.stream.clip_kernels import FACT_COLUMNS
from recordfeed_engine.stream.clips import ClipContents
from recordfeed_engine.stream.fetch import Changed, Fetch
from recordfeed_engine.stream.fetch_kernels import MISSING
from recordfeed_engine.stream.inputs import SourcePlan

_WHOLE_BYTES_AT_ONCE = 16 * MIB
_FEWEST_RECENT = 512
_BOOKKEEPING_PER_PIECE = ROW_BYTES + 8 * (FACT_COLUMNS + 3)  # bytes, with those that Fetch adds

_RecordKey: TypeAlias = tuple[int, ...]  # its source, file, number and frames


class _Layout(NamedTuple):
    pairs: Array
    rewritten: Bytes | None = None  # the copy that it describes, if not the stored record


class RecentLayouts:
    """The layouts that one stream's jobs have made lately. Many threads look in it."""

    def __init__(self, most: int) -> None:
        self.making = anyio.Lock()  # so that two jobs do not read the same record whole
        self._most = max(most, _FEWEST_RECENT)
        self._layouts: OrderedDict[_RecordKey, Array] = OrderedDict()

    def get(self, record: _RecordKey) -> Array | None:
        return self._layouts.get(record)

    def keep(self, record: _RecordKey, pairs: Array) -> None:
        """Only while `making` is held."""
        self._layouts[record] = pairs
        if len(self._layouts) > self._most:
            self._layouts.popitem(last=False)


class ClipFetch:
    """Is used as a Fetch is, and gives a small record for each clip."""

    def __init__(
        self,
        clips: Table,
        counts: Sequence[int],
        sources: Sequence[SourcePlan],
        local: LocalFiles,
        admit: Admit,
        contents: ClipContents,
        recent: RecentLayouts,
    ) -> None:
        self._clips = clips
        self._counts = counts
        self._sources = sources
        self._local = local
        self._admit = admit
        self._contents = contents
        self._recent = recent
        self._whole_bytes_read = 0
        self._rows: defaultdict[_RecordKey, list[int]] = defaultdict(list)  # of the clips
        identities = np.column_stack(
            [clips[:, [SOURCE, FILE, NUMBER]], frame_counts(clips)]
        ).tolist()
        for row in np.flatnonzero(clips[:, ADDRESS] != DAMAGED).tolist():
            self._rows[tuple(identities[row])].append(row)
        self._layouts: dict[_RecordKey, _Layout] = {}
        self._faults: dict[int, Error] = {}  # by row
        self._unknown = self._without_layouts(list(self._rows))
        if not self._unknown:
            self._find_pieces()
        self.missing = bool(self._unknown or self._pieces.missing)

    @property
    def bytes_read(self) -> int:
        return self._whole_bytes_read + self._pieces.bytes_read

    async def read_missing(self, resources: Resources) -> None:
        if self._unknown:
            async with self._recent.making:
                for group in self._in_groups(self._without_layouts(self._unknown)):
                    await self._read_whole(group, resources)
            await resources.compute.run(self._find_pieces)
        if self._pieces.missing:
            await self._pieces.read_missing(resources)

    def groups(self, most_bytes: int) -> Iterator[range]:
        return self._pieces.groups(most_bytes)

    def records(self, batches: range) -> tuple[Records, dict[int, Error]]:
        records, faults = self._pieces.records(batches)
        first = sum(self._counts[: batches.start]) if faults else 0
        return records, {row: self._faults.get(first + row, own) for row, own in faults.items()}

    def check_files(self) -> None:
        self._pieces.check_files()

    def _without_layouts(self, records: Sequence[_RecordKey]) -> list[_RecordKey]:
        """Take the layouts that are at hand, and return the records that have none yet."""
        for record in records:
            source, file, number, _ = record
            index, pairs = self._sources[source].index, None
            if index and index.lengths and (stored := index.lengths[file].layouts):
                pairs = stored.of(number)
            if pairs is not None or (pairs := self._recent.get(record)) is not None:
                self._layouts[record] = _Layout(pairs)
        return [record for record in records if record not in self._layouts]

    def _in_groups(self, records: Sequence[_RecordKey]) -> Iterator[list[_RecordKey]]:
        """Yield a few megabytes of one source's records at a time, or else one large record."""
        most = min(_WHOLE_BYTES_AT_ONCE, self._sources[0].source.limits.max_batch_bytes)
        group, total = list[_RecordKey](), 0
        for record in sorted(records):
            size = self._clips.item(self._rows[record][0], SIZE)
            if group and (total + size > most or record[0] != group[0][0]):
                yield group
                group, total = [], 0
            group.append(record)
            total += size
        if group:
            yield group

    async def _read_whole(self, group: Sequence[_RecordKey], resources: Resources) -> None:
        sizes: list[int] = []

        def admit(size: int) -> None:
            self._admit(size)
            sizes.append(size)

        references = self._clips[[self._rows[record][0] for record in group]]
        whole = Fetch(references, [len(group)], self._sources, self._local, admit)
        if whole.missing:
            await whole.read_missing(resources)
        await resources.compute.run(self._lay_out, group, whole, admit)
        self._whole_bytes_read += whole.bytes_read
        self._admit(-sum(sizes))

    def _lay_out(self, group: Sequence[_RecordKey], whole: Fetch, admit: Admit) -> None:
        plan = self._sources[group[0][0]]
        frames = plan.selector and plan.selector.lengths
        assert isinstance(frames, Frames)
        records, damage = whole.records(range(1))
        whole.check_files()
        laid_out = frames.lay_out(records, np.ones(len(records), bool), admit)
        for at, record in enumerate(group):
            _, file, _, expected_frames = record
            if fault := damage.get(at) or laid_out.faults.get(at):
                self._faults |= dict.fromkeys(self._rows[record], fault)
                continue
            if laid_out.frames[at] != expected_frames:
                raise Changed(plan.source.files[file])
            pairs = np.array(laid_out.layouts.of(at))
            if copy := laid_out.rewritten.get(at):
                self._admit(len(copy))  # it is as large as the record, so only this job keeps it
                self._layouts[record] = _Layout(pairs, np.frombuffer(copy, np.uint8))
            else:
                self._layouts[record] = _Layout(pairs)
                self._recent.keep(record, pairs)

    def _find_pieces(self) -> None:
        addresses = [0] * len(self._clips)
        for record, (pairs, rewritten) in self._layouts.items():
            address = pairs.ctypes.data
            for row in self._rows[record]:
                addresses[row] = address
            if rewritten is not None:
                self._clips[self._rows[record], ADDRESS] = rewritten.ctypes.data
        self._pieces = _PieceFetch(
            self._clips,
            np.array(addresses, np.int64),
            self._counts,
            self._sources,
            self._local,
            self._admit,
            self._contents,
        )


class _PieceFetch(Fetch):
    """Reads each piece as a Fetch would read a record, but checks it against its layout."""

    def __init__(
        self,
        clips: Table,
        layouts: Ints,
        counts: Sequence[int],
        sources: Sequence[SourcePlan],
        local: LocalFiles,
        admit: Admit,
        contents: ClipContents,
    ) -> None:
        self._contents = contents
        per_clip = len(contents.pieces)
        admit(len(clips) * per_clip * _BOOKKEEPING_PER_PIECE)
        pieces = new_references(len(clips) * per_clip)
        self._facts = np.empty((len(pieces), FACT_COLUMNS), np.int64)
        clip_kernels.find_pieces(
            clips, layouts, contents.pieces, contents.frames.with_frames, pieces, self._facts
        )
        super().__init__(pieces, [count * per_clip for count in counts], sources, local, admit)

    def _gather(self, start: int, stop: int, size: int) -> tuple[Records, dict[int, Error]]:
        contents = self._contents
        pieces, states = self._references[start:stop], self._states[start:stop]
        per_clip = len(contents.pieces)
        count = len(pieces) // per_clip
        self._admit(size := size + count * contents.header_bytes)
        data, bounds = np.empty(size + PADDING, np.uint8), np.empty(count + 1, np.int64)
        clip_kernels.build_records(
            pieces,
            self._facts[start:stop],
            states,
            contents.features,
            contents.keys.data,
            bounds,
            data,
        )
        bad = {piece // per_clip: piece for piece in np.flatnonzero(states > MISSING).tolist()}
        return Records(data, bounds), {clip: self._fault(start + at) for clip, at in bad.items()}
