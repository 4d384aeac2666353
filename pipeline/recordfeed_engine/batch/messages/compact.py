"""The compact form of a batch's tensors, which docs/api.md specifies.

Integers travel in the narrowest type that holds them, and what packed rows repeat for each token
travels once for each segment.
"""

from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages import compact_kernels as kernels
from recordfeed_engine.batch.messages.base import admit_beside
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.shortened import is_shortened, unwrapped
from recordfeed_engine.core.tensors.types import Array, Segments, raw_bytes

_SMALLEST_BYTES = 16 * KIB  # a smaller tensor takes less time to send than to shrink and restore
_BRIEF_BYTES = 256 * KIB
_SAMPLED_VALUES = 16
_RESTORE_WIDTH = {
    (np.dtype(wide), choice): to_json(
        {"dtype": BY_NUMPY[np.dtype(wide)].safetensors} | ({"offset": offset} if offset else {})
    )
    for wide in (np.int64, np.int32, np.uint64, np.uint32)
    for choice, (_, offset) in enumerate(kernels.NARROW_TYPES)
}
_UNSIGNED_CHOICES = {
    np.dtype(kind).itemsize: kernels.NARROW_TYPES.index((kind, 0))
    for kind in (np.uint8, np.uint16, np.uint32)
}


class Sent(NamedTuple):
    array: Array
    restore: bytes = b""  # JSON that tells how to get the original back, unless this is it


def narrowed(array: Array, admit: Admit) -> Sent:
    """Unsigned integers are narrowed as the signed ones with the same bits."""
    if is_shortened(array):
        return _from_shortened(array)
    if array.nbytes < _SMALLEST_BYTES or (array.dtype, 0) not in _RESTORE_WIDTH:
        return Sent(array)
    admit_beside(admit, array.nbytes // 2)
    out = np.empty(array.nbytes // 2, np.uint8)
    kernel = kernels.narrow_briefly if array.nbytes <= _BRIEF_BYTES else kernels.narrow
    if (choice := kernel(raw_bytes(array), array.itemsize, out)) < 0:
        return Sent(array)
    narrow: Array = np.ndarray(array.shape, kernels.NARROW_TYPES[choice][0], out)
    return Sent(narrow, _RESTORE_WIDTH[array.dtype, choice])


def _from_shortened(array: Array) -> Sent:
    short, name = unwrapped(array)
    if short.size * (wide := np.dtype(name)).itemsize < _SMALLEST_BYTES:
        return Sent(short.astype(wide))
    # A few values nearly always show that no narrower type would do.
    if max(short.ravel()[:: short.size // _SAMPLED_VALUES].tolist()) >> 4 * short.itemsize == 0:
        short = _unsigned(short)
    return Sent(short, _RESTORE_WIDTH[wide, _UNSIGNED_CHOICES[short.itemsize]])


def by_segment(segments: Segments) -> dict[str, Sent]:
    """By name, the outputs that travel once for each segment, and the segments' lengths."""
    sent = {segments.lengths_name: Sent(_unsigned(segments.lengths))}
    for name, output in segments.outputs.items():
        values, dtype = output.values, BY_NUMPY[output.dtype].safetensors
        method = "count" if output.are_positions else "repeat"
        restore = to_json({"dtype": dtype, "shape": segments.shape, method: segments.lengths_name})
        sent[name] = Sent(_unsigned(values) if values.dtype.kind in "iu" else values, restore)
    return sent


def _unsigned(numbers: Array) -> Array:
    """In the narrowest type that holds their bits."""
    bits = numbers.view(f"u{numbers.itemsize}")
    return bits.astype(np.min_scalar_type(bits.max(initial=0)))
