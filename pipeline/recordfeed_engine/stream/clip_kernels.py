"""Finds the stored bytes that clips need, and builds a small record of them for each clip.

Those bytes come in pieces: a piece is one frame of one feature, or a feature that has no frames.
"""

from __future__ import annotations

from recordfeed_engine.batch.parsing.frame_kernels import ABSENT, PACKED, PAIR_BYTES, WHOLE
from recordfeed_engine.batch.parsing.protobuf_kernels import FIELD_1, FIELD_2
from recordfeed_engine.core.native.crc import masked_crc
from recordfeed_engine.core.native.intrinsics import bytes_at, copy, load32, store8
from recordfeed_engine.core.native.jit import Bytes, Ints, MutableBytes, Table, inline, kernel
from recordfeed_engine.order.clip_kernels import FRAME_BITS, FRAMES_MASK
from recordfeed_engine.order.reference_kernels import (
    ADDRESS,
    DAMAGED,
    LENGTH,
    OFFSET,
    SIZE,
    copy_row,
)
from recordfeed_engine.stream.fetch_kernels import BAD_PAYLOAD, MISSING

# One of a clip's pieces: its feature's place in a layout, and its frame, counted from the clip's.
FEATURE, FRAME_OFFSET = range(2)
# What a layout says of a piece, besides where it lies.
FORM, CHECKSUM, FACT_COLUMNS = range(3)
# A feature of a clip's record: its first piece, the end of its pieces, whether it is a feature
# list, and where its key starts and ends among the keys.
FIRST_PIECE, STOP_PIECE, IS_LIST, KEY_START, KEY_STOP = range(5)

_HEADER_BYTES = 6  # a tag, and a length that is always written in five bytes
MOST_HEADER_BYTES = 6 * _HEADER_BYTES  # of one feature


@kernel
def find_pieces(
    clips: Table, layouts: Ints, wanted: Table, with_frames: int, pieces: Table, facts: Table
) -> None:
    """Write a reference for each wanted piece of each clip, as if the piece were a record.

    `layouts` has the address of the layout of each clip's record, or 0 if that is at fault. A
    layout's first `with_frames` features have frames.
    """
    for clip in range(len(clips)):
        frames, own_frame = clips[clip, LENGTH] & FRAMES_MASK, clips[clip, LENGTH] >> FRAME_BITS
        for nth in range(len(wanted)):
            piece, feature = clip * len(wanted) + nth, wanted[nth, FEATURE]
            copy_row(pieces, piece, clips, clip)
            if not layouts[clip]:
                pieces[piece, ADDRESS], pieces[piece, SIZE] = DAMAGED, 0
                continue
            head = min(feature, with_frames) * (frames + 1) + 2 * max(feature - with_frames, 0)
            frame = min(max(own_frame + wanted[nth, FRAME_OFFSET], 0), frames - 1)
            frame = frame if feature < with_frames else 0
            pairs = bytes_at(layouts[clip] + PAIR_BYTES * head, PAIR_BYTES * (frame + 2))
            start, last = load32(pairs, PAIR_BYTES * frame), PAIR_BYTES * (frame + 1)
            pieces[piece, ADDRESS] += start if clips[clip, ADDRESS] else 0
            pieces[piece, OFFSET] += start
            pieces[piece, SIZE] = load32(pairs, last) - start
            facts[piece, FORM], facts[piece, CHECKSUM] = load32(pairs, 4), load32(pairs, last + 4)


@inline
def _write_header(out: MutableBytes, at: int, tag: int, end: int) -> int:
    """Begin a length-delimited field that goes on until `end`."""
    size = end - at - _HEADER_BYTES
    store8(out, at, tag)
    for byte in range(4):
        store8(out, at + 1 + byte, size >> 7 * byte & 0x7F | 0x80)
    store8(out, at + 5, size >> 28)
    return at + _HEADER_BYTES


@inline
def _begin_feature(
    out: MutableBytes, at: int, feature: Ints, keys: Bytes, form: int, size: int
) -> int:
    """Write all that comes before `size` bytes of values.

    Each feature is a map of its own, and protobuf reads repeated maps as one.
    """
    key_size = feature[KEY_STOP] - feature[KEY_START]
    headers = 4 + int(form > WHOLE) + int(form > PACKED)
    end = at + headers * _HEADER_BYTES + key_size + size
    at = _write_header(out, at, FIELD_2 if feature[IS_LIST] else FIELD_1, end)
    at = _write_header(out, at, FIELD_1, end)
    at = _write_header(out, at, FIELD_1, at + _HEADER_BYTES + key_size)
    copy(out, at, keys, feature[KEY_START], key_size)
    at = _write_header(out, at + key_size, FIELD_2, end)
    if form > WHOLE:
        at = _write_header(out, at, form & ~PACKED, end)
    if form > PACKED:
        at = _write_header(out, at, FIELD_1, end)
    return at


@kernel
def build_records(
    pieces: Table,
    facts: Table,
    states: Ints,
    features: Table,
    keys: Bytes,
    bounds: Ints,
    out: MutableBytes,
) -> None:
    """Write each clip's record, and `bounds`. A clip with a bad piece gets an empty record.

    The copy is what is checked, since a mapping can change at any moment.
    """
    per_clip = features[-1, STOP_PIECE]
    at = bounds[0] = 0
    for clip in range(len(bounds) - 1):
        first, is_sound = clip * per_clip, True
        for piece in range(first, first + per_clip):
            is_sound &= states[piece] < MISSING
        for feature in features[: len(features) if is_sound else 0]:
            start, stop, size = first + feature[FIRST_PIECE], first + feature[STOP_PIECE], 0
            if facts[start, FORM] == ABSENT:
                continue
            for piece in range(start, stop):
                size += pieces[piece, SIZE]
            at = _begin_feature(out, at, feature, keys, facts[start, FORM], size)
            for piece in range(start, stop):
                size = pieces[piece, SIZE]
                copy(out, at, bytes_at(pieces[piece, ADDRESS], size), 0, size)
                if masked_crc(out, at, at + size) != facts[piece, CHECKSUM]:
                    states[piece], is_sound = BAD_PAYLOAD, False
                at += size
        at = bounds[clip + 1] = at if is_sound else bounds[clip]
