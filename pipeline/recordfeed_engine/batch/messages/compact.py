"""The compact form of a batch's tensors, which docs/api.md specifies.

Integers travel in the narrowest type that holds them, and what packed rows repeat for each token
travels once for each segment. Both are found by looking at the values, so no feature can come out
wrong by having a name or a shape like those of packed rows.
"""

from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages import compact_kernels as kernels
from recordfeed_engine.batch.messages.base import admit_beside
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.shortened import is_shortened, unwrapped, widened
from recordfeed_engine.core.tensors.types import Array, Features, raw_bytes

_SMALLEST_BYTES = 16 * KIB  # a smaller tensor takes less time to send than to shrink and restore
_BRIEF_BYTES = 256 * KIB
_SAMPLED_VALUES = 16
_SHORTEST_MEAN_SEGMENT = 4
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


def by_segment(features: Features, admit: Admit) -> dict[str, Sent]:
    """By name, the tensors that can travel once for each segment, and the segments' lengths."""
    sent: dict[str, Sent] = {}
    for name in features.loose:
        if name.endswith("segment_ids"):
            sent |= _segmented_by(name, features, admit)
    return sent


def _segmented_by(ids_name: str, features: Features, admit: Admit) -> dict[str, Sent]:
    positions_name = ids_name.removesuffix("segment_ids") + "positions"
    lengths_name = f"{ids_name}:lengths"
    ids, positions = features.loose[ids_name], features.loose.get(positions_name)
    if not (
        isinstance(ids, np.ndarray)
        and isinstance(positions, np.ndarray)
        and ids.dtype == positions.dtype == np.int32
        and ids.shape == positions.shape
        and ids.nbytes >= _SMALLEST_BYTES
        and lengths_name not in features.names
    ):
        return {}
    admit_beside(admit, 8 * ids.size // _SHORTEST_MEAN_SEGMENT)
    lengths = np.empty(ids.size // _SHORTEST_MEAN_SEGMENT, np.int64)
    if (first := kernels.find_segments(raw_bytes(ids), raw_bytes(positions), lengths)) < 0:
        return {}
    lengths = lengths[first:]

    def restore(wide: Array, method: str) -> bytes:
        dtype = BY_NUMPY[wide.dtype].safetensors
        return to_json({"dtype": dtype, "shape": ids.shape, method: lengths_name})

    sent = {}
    for name, array in features.loose.items():
        if not isinstance(array, np.ndarray) or array.shape != ids.shape or array is positions:
            continue
        if (values := _one_value_each(array, lengths, admit)) is not None:
            narrow = _unsigned(values) if name == ids_name else values
            sent[name] = Sent(narrow, restore(values, "repeat"))
    if ids_name not in sent:
        return {}
    sent[positions_name] = Sent(sent[ids_name].array != 0, restore(positions, "count"))
    return sent | {lengths_name: Sent(_unsigned(lengths))}


def _one_value_each(array: Array, lengths: Ints, admit: Admit) -> Array | None:
    admit_beside(admit, len(lengths) * array.itemsize)
    values = np.empty(len(lengths), array.dtype)
    if kernels.one_value_per_segment(raw_bytes(array), array.itemsize, lengths, raw_bytes(values)):
        return widened(values)
    return None


def _unsigned(numbers: Array) -> Array:
    """In the narrowest type that holds their bits."""
    bits = numbers.view(f"u{numbers.itemsize}")
    return bits.astype(np.min_scalar_type(bits.max()))
