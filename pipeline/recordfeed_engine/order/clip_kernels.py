"""The order of clips. Saved cursors depend on every detail here."""

from __future__ import annotations

from recordfeed_engine.core.native.jit import Ints, Table, kernel
from recordfeed_engine.order.draw_kernels import draw, split_mix
from recordfeed_engine.order.global_kernels import part_of, permuted
from recordfeed_engine.order.reference_kernels import FILE, FIRST, LENGTH, NUMBER, copy_row

FRAME_BITS = 31  # a clip's LENGTH has its record's frames in so many bits, and its own frame above
FRAMES_MASK = (1 << FRAME_BITS) - 1


@kernel
def refer_to_clips(
    records: Table,
    available: Ints,
    starts: Ints,
    first_frame: int,
    stride: int,
    choice_key: int,
    shuffles: bool,
    shuffle_key: int,
    place: int,
    out: Table,
) -> None:
    """Fill `out` with the clips from `place` on, as `clips.py` describes them.

    A record has so many clips `available`. `starts` counts those that are taken from the records
    before it, and then from all.
    """
    for row in range(len(out)):
        clip = permuted(place + row, starts[-1], shuffle_key) if shuffles else place + row
        record = part_of(starts, clip)
        nth, taken = clip - starts[record], starts[record + 1] - starts[record]
        copy_row(out, row, records, record)
        out[row, FIRST] = nth
        if taken < available[record]:
            # Even steps from a random start give every clip the same chance, and none comes twice.
            file_key = split_mix(choice_key, records[record, FILE])
            start = draw(file_key, records[record, NUMBER], available[record])
            nth = (nth * available[record] + start) // taken
        out[row, LENGTH] |= (first_frame + nth * stride) << FRAME_BITS
