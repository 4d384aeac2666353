"""Many byte strings in one array, and the steps that build records from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER
from recordfeed_engine.files.writing import kernels

_LONGEST_VARINT = 10


@dataclass(frozen=True, slots=True)
class Pieces:
    """Piece i is `data[bounds[i] : bounds[i + 1]]`. The bounds need not start at 0."""

    data: Bytes
    bounds: Ints

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> Self:
        sizes = np.fromiter(map(len, strings), np.int64, len(strings))
        return cls(read_only(b"".join(strings)), splits_of(sizes))

    @classmethod
    def of_varints(cls, values: Ints, splits: Ints) -> Self:
        """Each piece is the varints of the values between two splits."""
        out = np.empty(_LONGEST_VARINT * int(splits[-1] - splits[0]), np.uint8)
        kernels.write_varints(values, splits, out, bounds := np.empty(len(splits), np.int64))
        return cls(read_only(out), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()

    @property
    def whole(self) -> memoryview:
        return self.data[self.bounds[0] : self.bounds[-1]].data

    def between(self, start: int, stop: int) -> "Pieces":
        return Pieces(self.data, self.bounds[start : stop + 1])

    def grouped(self, splits: Ints) -> "Pieces":
        """The pieces between two splits become one."""
        return Pieces(self.data, self.bounds[splits])

    def as_fields(self, tag: bytes, omit_empty: bool = False) -> "Pieces":
        """Each piece as a length-delimited protobuf field."""
        out = np.empty(len(self.whole) + len(self) * (len(tag) + _LONGEST_VARINT), np.uint8)
        bounds = np.empty_like(self.bounds)
        kernels.write_fields(self.data, self.bounds, read_only(tag), omit_empty, out, bounds)
        return Pieces(read_only(out), bounds)

    def framed(self) -> "Pieces":
        """Each piece as a record of a TFRecord file, with its length and checksums."""
        bounds = self.bounds - self.bounds[0] + (HEADER + FOOTER) * np.arange(len(self.bounds))
        kernels.write_frames(self.data, self.bounds, out := np.empty(bounds[-1], np.uint8))
        return Pieces(read_only(out), bounds)


def read_only(buffer: Any) -> Bytes:
    """View a buffer as the kernels' signatures have it, so that each is compiled only once."""
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)
