"""Each record's seed, as docs/order.md defines it. Resumed runs depend on every detail here."""

from __future__ import annotations

from recordfeed_engine.core.native.farmhash import fingerprint
from recordfeed_engine.core.native.intrinsics import shift_right
from recordfeed_engine.core.native.jit import Bytes, Ints, kernel
from recordfeed_engine.order.draw_kernels import split_mix


@kernel
def record_seeds(
    keys: Ints, paths: Bytes, bounds: Ints, files: Ints, numbers: Ints, seeds: Ints
) -> None:
    for record in range(len(seeds)):
        at, end = bounds[files[record]], bounds[files[record] + 1]
        file_key = split_mix(keys[record] ^ fingerprint(paths, at, end - at), 0)
        seeds[record] = shift_right(split_mix(file_key, numbers[record]), 1)


@kernel
def clip_seeds(frames: Ints, seeds: Ints) -> None:
    """Replace each record's seed with that of its clip at this frame."""
    for clip in range(len(seeds)):
        seeds[clip] = shift_right(split_mix(seeds[clip], frames[clip]), 1)
