"""Counts the frames in records, and finds where they lie, so that clips can be read alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing import frame_kernels
from recordfeed_engine.batch.parsing.columns import Column, Renames
from recordfeed_engine.batch.parsing.explain import key_text
from recordfeed_engine.batch.parsing.frame_kernels import PAIR_BYTES
from recordfeed_engine.batch.parsing.index import KeyIndex, in_canonical_form, malformed
from recordfeed_engine.batch.parsing.protobuf_kernels import BAD
from recordfeed_engine.batch.selection.selector import Lengths, renames_of
from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.dtypes import INT64
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array, splits_of
from recordfeed_engine.order.index import Layouts

# In place of a width: the feature holds the shapes of another's frames, or it has no frames.
EVENLY, NO_FRAMES = 0, -1


class StoredFeature(NamedTuple):
    """A stored feature that clips take something from."""

    is_list: bool
    key: bytes
    width: int  # values or steps in one frame


class _Counted(NamedTuple):
    records: Records  # with the unusual ones in canonical form
    rewritten: Ints  # which those are
    cells: Table
    counts: Table  # of values or steps, for each feature that has frames
    frames: Ints  # 0 for a record that is at fault
    faults: dict[int, Error]


class LaidOut(NamedTuple):
    layouts: Layouts
    frames: Ints
    # The layouts of these records describe this canonical form of them, not the stored bytes.
    rewritten: dict[int, bytes]
    faults: dict[int, Error]


class Frames(Lengths):
    """Measures records in frames. Of the `features`, those that have frames come first."""

    def __init__(self, features: Sequence[StoredFeature], renames: Renames | None = None) -> None:
        framed = [each for each in features if each.width != NO_FRAMES]
        columns = [Column("", each.key, INT64, "ragged", each.is_list) for each in framed]
        super().__init__(columns, "equal")
        self.features = features
        self.with_frames = len(framed)
        self._renames = {key: renames[key] for _, key, _ in features if renames and key in renames}
        keys = [(each.is_list, each.key) for each in features]
        self._index = KeyIndex(keys, any(is_list for is_list, _ in keys), [self._renames])
        self._wanted = np.array([(self._index.columns[key], key[0]) for key in keys], np.int64)
        # A feature that a source is said to be without has no say in how many frames there are.
        self._held = [
            (place, each)
            for place, each in enumerate(framed)
            if self._renames.get(each.key, each.key) is not None
        ]

    @property
    def identity(self) -> tuple[Any, ...]:
        return "frames", [tuple(each) for each in self.features], self._renames

    def for_source(self, keys: Mapping[str, str | None]) -> "Frames":
        own = Frames(self.features, renames_of(keys)) if keys else self
        if not any(each.width for _, each in own._held):
            name = key_text(self.features[0].key)
            message = f"keys: it has no {name}, so its records have no frames"
            raise InvalidArgument(message, option="sources", feature=self.names[0])
        return own

    def measure(
        self, records: Records, chosen: Array, admit: Admit
    ) -> tuple[Ints, dict[int, Error]]:
        counted = self._count(records, admit)
        return counted.frames, {at: error for at, error in counted.faults.items() if chosen[at]}

    def lay_out(self, records: Records, chosen: Array, admit: Admit) -> LaidOut:
        """Return the chosen records' layouts, as `frame_kernels` describes them."""
        records, rewritten, cells, counts, frames, faults = self._count(records, admit)
        frames = frames * chosen
        pairs = (frames + 1) * self.with_frames + 2 * (len(self.features) - self.with_frames)
        splits = splits_of(pairs * (frames > 0))
        admit(size := PAIR_BYTES * int(splits[-1]))
        out = np.empty(size, np.uint8)
        frame_kernels.lay_out(
            records.data, records.bounds, cells, self._wanted, counts, frames, out
        )
        copies = {at: records[at] for at in rewritten.tolist() if frames[at]}
        return LaidOut(Layouts(out.view(np.uint64), splits), frames, copies, faults)

    def stored_layouts(self, records: Records, chosen: Array, admit: Admit) -> Layouts:
        """The same for an index, which keeps none for a record that has to be rewritten."""
        laid_out = self.lay_out(records, chosen, admit)
        if laid_out.rewritten:
            chosen = chosen.copy()
            chosen[list(laid_out.rewritten)] = False
            laid_out = self.lay_out(records, chosen, admit)
        return laid_out.layouts

    def _count(self, records: Records, admit: Admit) -> _Counted:
        faults: dict[int, Error] = {}
        cells, counts, rewritten = self._locate(records, admit)
        if len(rewritten):
            admit(records.nbytes)
            records, faults = in_canonical_form(records, rewritten.tolist(), self._index.lists)
            cells, counts, unreadable = self._locate(records, admit)
            faults |= {at: malformed(self._index.lists) for at in unreadable.tolist()}
        first_place, first = next((place, each) for place, each in self._held if each.width)
        frames = counts[:, first_place] // first.width
        for place, feature in self._held:
            own = counts[:, place]
            width = feature.width or own // np.maximum(frames, 1)
            for at in np.flatnonzero(own != frames * width).tolist():
                faults.setdefault(at, _misfit(feature, own.item(at), first, frames.item(at)))
        frames[list(faults)] = 0
        return _Counted(records, rewritten, cells, counts, frames, faults)

    def _locate(self, records: Records, admit: Admit) -> tuple[Table, Table, Ints]:
        """Return the cells, the counts, and the records that the kernels cannot read as stored."""
        cells, notes, _ = self._index.locate(records, admit)
        counts = np.empty((len(records), self.with_frames), np.int64)
        frame_kernels.count_items(records.data, cells, self._wanted, counts)
        return cells, counts, np.flatnonzero((notes == BAD) | (counts == BAD).any(axis=1))


def _misfit(feature: StoredFeature, count: int, first: StoredFeature, frames: int) -> Error:
    if feature.width == EVENLY:
        problem = f"has {count:,} sizes, which are not the shapes of {frames:,} frames"
    elif count % feature.width:
        problem = f"has {count:,} values, which do not fill frames of {feature.width:,}"
    else:
        problem = f"has {count // feature.width:,} frames, but {key_text(first.key)} has {frames:,}"
        if count and frames and max(count, frames) % min(count, frames) == 0:
            problem += "; if a frame holds several values, give its `shape` in the feature's spec"
    name = feature.key.decode(errors="backslashreplace")
    message = f"clips: feature {key_text(feature.key)} {problem}"
    return InvalidArgument(message, option="clips", feature=name)
