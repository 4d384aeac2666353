"""Orders whose units are clips.

A clip is a reference to its record. Its LENGTH holds both the record's number of frames and the
clip's own frame. Its FIRST numbers it among the record's clips in that epoch, so just one has 0
there, and the record's bytes are counted once, as for a record that is cut into pieces.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.order import clip_kernels
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Event, Reader, Run, Skip, misplaced
from recordfeed_engine.order.global_kernels import UNREADABLE
from recordfeed_engine.order.group_notes import Notes, notes_on, restore_lengths
from recordfeed_engine.order.groups import Group, Grouped
from recordfeed_engine.order.index import FileIndex, FileLengths
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    COLUMNS,
    DAMAGED,
    EPOCH,
    FILE,
    LENGTH,
    NUMBER,
    OFFSET,
    ROW_BYTES,
    SIZE,
    SOURCE,
)
from recordfeed_engine.order.references import new_references
from recordfeed_engine.order.replay import Removal
from recordfeed_engine.order.windows import Windowed, state_within

_CLIPS_PER_RUN = 4096


def own_frames(clips: Table) -> Ints:
    return clips[:, LENGTH] >> clip_kernels.FRAME_BITS


def frame_counts(clips: Table) -> Ints:
    """Return how many frames each clip's record has."""
    return clips[:, LENGTH] & clip_kernels.FRAMES_MASK


class Spacing(NamedTuple):
    """Which frames of a record have a clip."""

    before: int  # frames at the start that have none
    after: int  # and at the end
    stride: int
    per_record: int | None

    def available(self, frames: Ints) -> Ints:
        return -(-np.maximum(frames - self.before - self.after, 0) // self.stride)

    def taken(self, frames: Ints) -> Ints:
        """Return how many clips an epoch has of records with so many frames."""
        return self.available(frames).clip(0, self.per_record)


class Clipper(NamedTuple):
    """Gives the clips of some records, shuffled together or in order."""

    spacing: Spacing
    draws: Draws
    shuffles: bool
    fault_of: Callable[[Ints], Error]  # of the damaged record with this reference

    def clips(
        self, records: Table, holds: object, before: Grouped, after: Grouped, notes: Notes
    ) -> Iterator[Event]:
        spacing, epoch = self.spacing, before.epoch
        available, taken = spacing.available(records[:, LENGTH]), spacing.taken(records[:, LENGTH])
        starts = splits_of(taken)
        count = starts.item(-1)
        if before.given and before.given >= count:
            raise misplaced()
        if not before.given:
            # A job reports a damaged record when it meets one of its clips, but these have none.
            for record in records[(records[:, ADDRESS] == DAMAGED) & (taken == 0)]:
                removal = Removal(0, 0, record.item(NUMBER), False)
                yield Skip(self.fault_of(record), record.item(SOURCE), epoch, removal)
        choice = spacing.before, spacing.stride, self.draws.key("clips", epoch)
        shuffle = self.shuffles, self.draws.key(f"window {before.inner.emitted}", epoch)
        for place in range(before.given, count, _CLIPS_PER_RUN):
            out = new_references(min(_CLIPS_PER_RUN, count - place))
            clip_kernels.refer_to_clips(records, available, starts, *choice, *shuffle, place, out)
            start = Grouped(before.inner, place, notes) if place > before.given else before
            states = partial(state_within, start, after, notes, count)
            # With splits, a step is not measured as if each of its clips were a whole record.
            yield Run(out, np.arange(len(out) + 1), states, holds, epoch)


@dataclass(frozen=True)
class WindowedClips(Windowed):
    """The clips of a window of records at a time."""

    clipper: Clipper

    def units(
        self,
        records: Table,
        holds: list[object],
        before: Grouped,
        after: Grouped,
        notes: Notes,
        memory: Allowance,
    ) -> Iterator[Event]:
        return self.clipper.clips(records, holds, before, after, notes)


class IndexedPart(NamedTuple):
    file: int
    numbers: range  # of its records in that file
    file_index: FileIndex
    frames: FileLengths


@dataclass(frozen=True)
class GlobalClips(Group):
    """Each epoch is one permutation of all the clips, as if all the records were one window.

    Its states therefore have notes too, which keep the permutation as it was when a record is
    damaged or repaired, and the index is built again with another number of frames for it.
    """

    source: int
    parts: Sequence[IndexedPart]
    clipper: Clipper

    def epoch(self, start: Grouped, reader: Reader) -> Iterator[Event]:
        count = sum(len(part.numbers) for part in self.parts)
        hold = reader.memory.hold(count * (ROW_BYTES + 3 * 8))  # with the clipper's three counts
        records = self._records(count, start.epoch)
        if start.given and start.notes:
            restore_lengths(records, start.notes)
        after = self.first(start.epoch + 1)
        yield from self.clipper.clips(records, None, start, after, notes_on(records, ()))
        del hold

    def _records(self, count: int, epoch: int) -> Table:
        """Refer to every record. One that is damaged, or that `where` leaves out, has no frames."""
        records, at = np.zeros((count, COLUMNS), np.int64), 0
        records[:, SOURCE], records[:, EPOCH] = self.source, epoch
        for file, numbers, index, frames in self.parts:
            own, wanted = records[at : at + len(numbers)], slice(numbers.start, numbers.stop)
            own[:, FILE], own[:, NUMBER] = file, np.arange(numbers.start, numbers.stop)
            own[:, SIZE], own[:, LENGTH] = index.sizes[wanted], frames.lengths[wanted]
            if numbers:
                first = index.place(numbers.start).offset
                own[:, OFFSET] = first + splits_of(own[:, SIZE] + HEADER + FOOTER)[:-1]
            at += len(numbers)
        records[records[:, LENGTH] == UNREADABLE, ADDRESS] = DAMAGED
        records[:, LENGTH] = records[:, LENGTH].clip(min=0)
        return records
