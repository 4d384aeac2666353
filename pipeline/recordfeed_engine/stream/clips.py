"""What a clip holds: which stored bytes it is made from, and which outputs they become.

A job builds a small record for each clip, with only its frames, and the ordinary parser reads that.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.frames import EVENLY, NO_FRAMES, Frames, StoredFeature
from recordfeed_engine.catalog.survey.names import matching, nearest
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Table
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import Features, Padded
from recordfeed_engine.options.grouping import ClipOptions
from recordfeed_engine.order.clips import Spacing, frame_counts, own_frames
from recordfeed_engine.stream.clip_kernels import MOST_HEADER_BYTES

PAD_SUFFIX = "_is_pad"
Offsets: TypeAlias = int | tuple[int, ...]
# By a key of a clip's record, and whether it is a feature list: what it is taken from.
_Taken: TypeAlias = dict[tuple[bool, bytes], tuple[StoredFeature, tuple[int, ...]]]


def spacing_of(options: ClipOptions) -> Spacing:
    before = after = 0
    if options.edges == "drop":
        offsets = [each for own in options.offsets.values() for each in _listed(own)]
        before, after = max(0, -min(offsets)), max(0, *offsets)
    return Spacing(before, after, options.stride, options.per_record)


class ClipContents:
    def __init__(self, options: ClipOptions, columns: Sequence[Column]) -> None:
        self._offsets = _offsets_by_output(options.offsets, columns)
        self._framed = [column for column in columns if column.name in self._offsets]
        taken: _Taken = {
            (column.is_list, key): (StoredFeature(column.is_list, key, NO_FRAMES), (0,))
            for column in columns
            if column.name not in self._offsets
            for key in (*column.keys, *column.row_lengths, *column.shape_keys)
        }
        parsed = {
            each.name: _of_clip(each, self._offsets[each.name], taken) for each in self._framed
        }
        self.parser = ExampleParser([parsed.get(column.name, column) for column in columns])
        self.pad_names = [
            name + PAD_SUFFIX for name, own in self._offsets.items() if isinstance(own, tuple)
        ]

        # Sorted, so that an index serves any stream that reads the same stored features.
        stored = sorted(
            {feature for feature, _ in taken.values()},
            key=lambda each: (each.width == NO_FRAMES, each),
        )
        self.frames = Frames(stored)
        # These tables are as `clip_kernels` takes them.
        places = {feature: place for place, feature in enumerate(stored)}
        pieces = [(places[feature], each) for feature, own in taken.values() for each in own]
        self.pieces = np.array(pieces, np.int64)
        self.keys = Records.of([key for _, key in taken])
        piece_spans = pairwise(accumulate((len(own) for _, own in taken.values()), initial=0))
        rows = zip(piece_spans, taken, pairwise(self.keys.bounds.tolist()), strict=True)
        self.features = np.array([(*own, key[0], *text) for own, key, text in rows], np.int64)
        self.header_bytes = len(taken) * MOST_HEADER_BYTES + len(self.keys.data)  # of one clip

    def finish(self, parsed: Features, clips: Table) -> Features:
        """Make the parser's padded outputs dense, and add those that mark repeated frames."""
        outputs, names = dict(parsed.loose), list(parsed.names)
        for column in self._framed:
            offsets, own = self._offsets[column.name], outputs[column.name]
            if column.gives_tokens:
                continue
            for name in column.output_names:
                padded = outputs[name]
                assert isinstance(padded, Padded)
                shape = padded.values.shape
                shape = shape if isinstance(offsets, tuple) else (shape[0], *shape[2:])
                outputs[name] = padded.values.reshape(shape)
            if isinstance(offsets, tuple):
                assert isinstance(own, Padded)
                frames = own_frames(clips)[:, None] + np.array(offsets)
                is_lacking = own.lengths[:, None] == 0  # its source's `keys` say that it has none
                is_beyond = (frames < 0) | (frames >= frame_counts(clips)[:, None])
                outputs[column.name + PAD_SUFFIX] = is_beyond | is_lacking
                names.insert(names.index(column.name) + 1, column.name + PAD_SUFFIX)
        return Features(outputs, parsed.slabs, tuple(names))


def _listed(offsets: Offsets) -> tuple[int, ...]:
    return offsets if isinstance(offsets, tuple) else (offsets,)


def _refusal(name: str, problem: str) -> InvalidArgument:
    message = f"clips.offsets: the feature {quoted(name)} {problem}"
    return InvalidArgument(message, option="clips", feature=name)


def _offsets_by_output(
    given: Mapping[str, Offsets], columns: Iterable[Column]
) -> dict[str, Offsets]:
    """An output's own name comes before any pattern that matches it."""
    outputs, found = dict.fromkeys(column.name for column in columns), dict[str, Offsets]()
    for pattern, offsets in given.items():
        if not (names := matching(pattern, outputs)):
            near = nearest(pattern, outputs)
            hint = "" if near is None else f"; the nearest is {quoted(near)}"
            raise _refusal(pattern, f"is not among the stream's features{hint}")
        for name in names:
            if found.setdefault(name, given.get(name, offsets)) != offsets and name not in given:
                raise _refusal(name, "matches two patterns whose offsets differ; name it in full")
    return found


def _of_clip(column: Column, offsets: Offsets, taken: _Taken) -> Column:
    """Return the column that reads these frames from a clip's record, and add them to `taken`."""
    _check_has_frames(column, offsets)

    def key_in_clip(key: bytes, width: int) -> bytes:
        wanted = (
            StoredFeature(column.is_list, key, 1 if column.is_list else width),
            _listed(offsets),
        )
        # Two outputs may take different frames of one stored feature, so each needs its own key.
        while taken.setdefault((column.is_list, key), wanted) != wanted:
            key += b"'"
        return key

    column = replace(
        column,
        key=key_in_clip(column.key, column.width),
        shape_keys=tuple(key_in_clip(key, EVENLY) for key in column.shape_keys),
    )
    if column.gives_tokens:
        return column
    return replace(column, kind="padded", length=len(_listed(offsets)))


def _check_has_frames(column: Column, offsets: Offsets) -> None:
    if column.is_fixed or column.kind == "sparse" or column.join:
        problem = (
            "has no frames, which are the rows of a ragged feature or the steps of a feature list; "
            "leave it out of offsets, or give it the kind ragged and the shape of one frame"
        )
    elif column.row_lengths or (column.is_list and column.kind == "ragged"):
        problem = (
            "has frames of varying sizes, or is absent from some records; a clip's frames must "
            "all have one shape, so give it a spec with that shape"
        )
    elif column.gives_tokens and isinstance(offsets, tuple):
        problem = "is tokenized, so it takes one offset and not a list"
    else:
        return
    raise _refusal(column.name, problem)
