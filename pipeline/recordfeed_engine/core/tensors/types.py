"""What a batch is made of."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Bytes, Ints
from recordfeed_engine.core.tensors import kernels
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY, STRING, DType

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
_LARGE_STRING = 1 << 14
NO_BYTES = np.empty(0, np.uint8)


def splits_of(lengths: Array) -> Ints:
    """Return where each piece starts, and then where the last one ends."""
    splits = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def raw_bytes(array: Array) -> Bytes:
    return array.ravel().view(np.uint8)


class Strings:
    """A string tensor: each string's size, in the tensor's shape, and all their bytes."""

    def __init__(self, sizes: Ints, data: Bytes | list[memoryview]) -> None:
        self.sizes = sizes
        self._data = data

    @classmethod
    def of(cls, values: Sequence[bytes], shape: Shape | None = None) -> Self:
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        data = np.frombuffer(b"".join(values), np.uint8)
        return cls(sizes if shape is None else sizes.reshape(shape), data)

    @classmethod
    def gathered(
        cls, data: Bytes, starts: Ints, sizes: Ints, spare: Bytes = NO_BYTES, among: int = 0
    ) -> Self:
        """Large strings, such as images, stay where they are: a socket can gather them itself.

        They are copied if they would keep far more bytes alive than their own. If `data` is shared
        with other batches, which are let go together, `among` is this one's part of it.
        """
        total = int(sizes.sum())
        is_large = total > _LARGE_STRING * sizes.size and 2 * total > (among or len(data))
        if is_large and starts.min() >= 0:
            spans = map(slice, starts.ravel().tolist(), (starts + sizes).ravel().tolist())
            return cls(sizes, list(map(data.data.__getitem__, spans)))
        out = np.empty(total, np.uint8)
        kernels.gather(data, spare, starts.ravel(), sizes.ravel(), out)
        return cls(sizes, out)

    @property
    def data(self) -> Bytes:
        if isinstance(self._data, list):
            self._data = np.concatenate(self._data)
        return self._data

    @property
    def pieces(self) -> list[memoryview]:
        """Return the same bytes as `data`, without joining them."""
        return self._data if isinstance(self._data, list) else [self._data.data]

    @property
    def shape(self) -> Shape:
        return self.sizes.shape

    @property
    def size(self) -> int:
        return self.sizes.size

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def starts(self) -> Ints:
        return splits_of(self.sizes)[:-1].reshape(self.shape)

    def reshape(self, shape: Shape) -> "Strings":
        return Strings(self.sizes.reshape(shape), self._data)

    def __getitem__(self, rows: Any) -> "Strings":
        return Strings.gathered(self.data, np.array(self.starts[rows]), np.array(self.sizes[rows]))

    def flat_list(self) -> list[bytes]:
        data, splits = self.data.tobytes(), splits_of(self.sizes).tolist()
        return [data[splits[index] : splits[index + 1]] for index in range(self.size)]


Tensor: TypeAlias = Array | Strings


def dtype_of(tensor: Tensor) -> DType:
    return STRING if isinstance(tensor, Strings) else BY_NUMPY[tensor.dtype]


@dataclass(frozen=True)
class Ragged:
    values: Tensor
    row_splits: tuple[Array, ...]  # outermost first


@dataclass(frozen=True)
class Sparse:
    indices: Array
    values: Tensor
    dense_shape: Array


@dataclass(frozen=True)
class Padded:
    values: Tensor
    lengths: Array


Feature: TypeAlias = Tensor | Ragged | Sparse | Padded
_KINDS = {Ragged: "ragged", Sparse: "sparse", Padded: "padded"}


def kind_of(feature: Feature) -> str:
    return _KINDS.get(type(feature), "dense")


def parts_of(name: str, feature: Feature) -> dict[str, Tensor]:
    """Return a feature's tensors under their flat names, such as `tokens:row_splits:0`."""
    if isinstance(feature, Ragged):
        splits = {f"{name}:row_splits:{n}": part for n, part in enumerate(feature.row_splits)}
        return {f"{name}:values": feature.values, **splits}
    if isinstance(feature, Sparse | Padded):
        return {f"{name}:{part}": tensor for part, tensor in vars(feature).items()}
    return {name: feature}


class SlabLayout:
    """Dense features of one numeric type, stored one after another in a single array.

    A wide table costs one allocation and one header lookup a batch, not one a feature.
    """

    def __init__(self, dtype: DType, shapes: Mapping[str, Shape]) -> None:
        self.dtype = dtype
        self.shapes = dict(shapes)  # of one record's value
        *starts, self.width = accumulate(map(math.prod, shapes.values()), initial=0)
        self.starts = dict(zip(shapes, starts, strict=True))
        self.header_cache: dict[tuple[int, int], bytes] = {}


@dataclass(frozen=True)
class Slab:
    layout: SlabLayout
    rows: int
    values: Array

    def __getitem__(self, name: str) -> Array:
        shape, start = self.layout.shapes[name], self.layout.starts[name] * self.rows
        return self.values[start : start + self.rows * math.prod(shape)].reshape(self.rows, *shape)


class BySegment(NamedTuple):
    """An output of packed rows, as one value for each segment."""

    values: Array
    # Positions are bools here. A true one stands for 0, 1, 2 and so on, and a false one for zeros.
    are_positions: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The output's type once it is spread over the tokens."""
        return np.dtype(np.int32) if self.are_positions else self.values.dtype


@dataclass(frozen=True, slots=True)
class Segments:
    """The segments of some rows, end to end, and the outputs that go by them.

    A stretch of padding counts as a segment, so each row's lengths add up to `row_length`.
    """

    lengths_name: str  # in a compact message, where no feature has that name
    row_length: int
    row_splits: Ints  # where each row's segments begin
    lengths: Ints
    outputs: dict[str, BySegment]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_splits) - 1, self.row_length

    def __getitem__(self, name: str) -> Array:
        """Spread an output over its segments' tokens, in a new array."""
        values, are_positions = output = self.outputs[name]
        out = np.empty(self.shape, output.dtype)
        if are_positions:
            kernels.count_positions(raw_bytes(values), self.lengths, raw_bytes(out))
        else:
            kernels.repeat_values(raw_bytes(values), values.itemsize, self.lengths, raw_bytes(out))
        return out

    @property
    def nbytes(self) -> int:
        """What the outputs take once they are spread."""
        return math.prod(self.shape) * sum(each.dtype.itemsize for each in self.outputs.values())

    def rows(self, start: int, stop: int) -> "Segments":
        first = self.row_splits.item(start)
        own = slice(first, self.row_splits.item(stop))
        outputs = {
            name: BySegment(values[own], are_positions)
            for name, (values, are_positions) in self.outputs.items()
        }
        row_splits = self.row_splits[start : stop + 1] - first
        return Segments(self.lengths_name, self.row_length, row_splits, self.lengths[own], outputs)


class Features(Mapping[str, Feature]):
    """A batch's features by name, in the order of `names`.

    Those that are not `loose` lie in `slabs` or `segments`, from which a message can be made
    without looking each one up.
    """

    def __init__(
        self,
        loose: dict[str, Feature],
        slabs: Sequence[Slab] = (),
        names: Sequence[str] = (),
        segments: Sequence[Segments] = (),
    ) -> None:
        self.loose = loose
        self.slabs = slabs
        self.names = names or tuple(loose)
        self.segments = segments
        # By row, the records that hold an image which was decoded although it is damaged.
        self.damaged: dict[int, Error] = {}

    def __getitem__(self, name: str) -> Feature:
        for slab in self.slabs:
            if name in slab.layout.shapes:
                return slab[name]
        for segments in self.segments:
            if name in segments.outputs:
                return segments[name]
        return self.loose[name]

    def with_outputs(self, outputs: Mapping[str, Feature]) -> "Features":
        names = (*self.names, *outputs)
        return Features({**self.loose, **outputs}, self.slabs, names, self.segments)

    @property
    def nbytes(self) -> int:
        loose = (part for name in self.loose for part in parts_of(name, self.loose[name]).values())
        slabs = (slab.values for slab in self.slabs)
        return sum(each.nbytes for each in (*slabs, *loose, *self.segments))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
