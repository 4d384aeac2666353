"""The strings that a condition works on, left where they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from recordfeed_engine.batch.selection import where_kernels
from recordfeed_engine.core.native.farmhash import DECIMAL_BYTES
from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import Array


@dataclass(frozen=True)
class PackedSpans:
    data: Bytes
    spans: Ints  # each is `start << 32 | size`

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> Self:
        joined = Records.of(strings)
        return cls(joined.data, joined.bounds[:-1] << 32 | np.diff(joined.bounds))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, places: Ints) -> "PackedSpans":
        return PackedSpans(self.data, self.spans[places])

    @property
    def sizes(self) -> Ints:
        return self.spans & 0xFFFFFFFF

    def hold(self, parts: "PackedSpans") -> Array:
        """Mark the strings in which their part occurs. A single part is sought in all of them."""
        out = np.empty(len(self.spans), np.int64)
        where_kernels.find_substrings(self.data, self.spans, parts.data, parts.spans, out)
        return out.astype(bool)

    def order(self, other: "PackedSpans") -> Ints:
        """Numbers that compare with zero as these strings compare with the others."""
        out = np.empty(max(len(self.spans), len(other.spans)), np.int64)
        where_kernels.order_strings(self.data, self.spans, other.data, other.spans, out)
        return out

    def is_among(self, members: "PackedSpans") -> Array:
        """`members` is sorted."""
        out = np.zeros(len(self.spans), np.int64)
        where_kernels.find_strings(self.data, self.spans, members.data, members.spans, out)
        return out.astype(bool)


def fingerprints(values: PackedSpans | Array) -> Array:
    """Return FarmHash fingerprints, as uint64. Integers are hashed as their decimal text."""
    if isinstance(values, PackedSpans):
        out = np.empty(len(values.spans), np.int64)
        where_kernels.hash_strings(values.data, values.spans, out)
    elif values.dtype == np.int64:
        out = np.empty(len(values), np.int64)
        where_kernels.hash_integers(values, np.empty(DECIMAL_BYTES, np.uint8), out)
    else:  # wider than int64, as a hash of a hash is
        return fingerprints(PackedSpans.of(values.astype(bytes).tolist()))
    return out.view(np.uint64)
