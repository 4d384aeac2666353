"""The stored components of a batch of elements, each read for all the elements at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Bytes, Ints, Table
from recordfeed_engine.core.tensors.dtypes import BOOL, STRING, DType
from recordfeed_engine.core.tensors.kernels import gather
from recordfeed_engine.core.tensors.protobuf_messages import TensorProto
from recordfeed_engine.core.tensors.records import Admit, Records, Unparsable
from recordfeed_engine.core.tensors.tensor_proto import shape_fields
from recordfeed_engine.core.tensors.types import NO_BYTES, Array, Shape, Strings, Tensor
from recordfeed_engine.files.reading import snappy
from recordfeed_engine.files.reading.inflate import BrokenCompression
from recordfeed_engine.formats.snapshots import kernels
from recordfeed_engine.formats.snapshots.kernels import COLUMN, FAULTS, LENGTH, MOST_AXES
from recordfeed_engine.formats.snapshots.members import VARIANT, Member
from recordfeed_engine.formats.snapshots.messages import (
    SnapshotRecord,
    SnapshotTensorMetadata,
    parsed,
)
from recordfeed_engine.formats.snapshots.source import SnapshotSource

_BYTES_PER_CELL = 32


@dataclass(slots=True)
class Components:
    """Where a batch's components lie in `data`.

    `dims` has a row for each element, with every component's rank and sizes from its entry in
    `columns` on. The other tables have a row for each component, and a column for each element.
    """

    data: Bytes
    columns: Sequence[int]
    dims: Table
    heads: Table
    starts: Table
    sizes: Table
    counts: Table

    def shape(self, component: int, element: int) -> Shape:
        row, column = self.dims[element], self.columns[component]
        return tuple(row[column + 1 : column + 1 + row[column]].tolist())

    def shapes(self, component: int, rank: int) -> Table:
        first = self.columns[component] + 1
        return self.dims[:, first : first + rank]

    def numbers(self, components: int | Ints, dtype: DType) -> Array:
        """Return the values of these components as one flat array, component by component."""
        out = self._bytes(components)
        return out != 0 if dtype is BOOL else out.view(dtype.numpy)

    def strings(self, component: int) -> Strings:
        counts = self.counts[component]
        sizes = np.empty(counts.sum(), np.int64)
        kernels.read_lengths(self.data, self.heads[component], counts, sizes)
        return Strings(sizes, self._bytes(component))

    def values(self, component: int, dtype: DType) -> Tensor:
        return self.strings(component) if dtype is STRING else self.numbers(component, dtype)

    def _bytes(self, components: int | Ints) -> Bytes:
        sizes = self.sizes[components].ravel()
        out = np.empty(sizes.sum(), np.uint8)
        gather(self.data, NO_BYTES, self.starts[components].ravel(), sizes, out)
        return out


class Locator:
    """Checks elements against their members. `sampled` shapes are a guess, not a declaration."""

    def __init__(self, source: SnapshotSource, members: Sequence[Member], sampled: bool) -> None:
        self._source = source
        self._members = members
        self._sampled = sampled
        self._numeric = [m.stored_dtype not in (STRING.number, VARIANT) for m in members]
        wanted, pattern = [], list[int]()
        for member, numeric in zip(members, self._numeric, strict=True):
            shape = member.shape if member.kind == "dense" else None
            item_size = member.dtype.numpy.itemsize if numeric else 0
            rank = -1 if shape is None else len(shape)
            wanted.append((member.stored_dtype, item_size, rank, len(pattern)))
            pattern += [rank, *([-1] * MOST_AXES if shape is None else shape)]
        self._wanted, self._pattern = np.array(wanted, np.int64), np.array(pattern, np.int64)
        self.columns: list[int] = self._wanted[:, COLUMN].tolist()

    def locate(self, records: Records, admit: Admit) -> Components:
        """Find every element's components. Raise Unparsable if any does not fit its member."""
        if self._source.has_tensor_metadata:
            records = self._expanded(records, admit)
        count, width = len(records), len(self._members)
        admit(count * (_BYTES_PER_CELL * width + self._pattern.nbytes))
        dims = np.zeros((count, len(self._pattern)), np.int64)
        heads, starts, sizes, counts = np.empty((4, width, count), np.int64)
        faults = np.empty(count, np.int64)
        hollow = kernels.locate(
            records.data,
            records.bounds,
            self._source.version == 2,
            self._wanted,
            self._pattern,
            dims.reshape(-1),
            heads,
            starts,
            sizes,
            counts,
            faults,
        )
        if faults.any():
            faulty = np.flatnonzero(faults).tolist()
            raise Unparsable({index: self._explained(int(faults[index])) for index in faulty})
        strings = counts[self._wanted[:, kernels.ITEM_SIZE] == 0].sum()
        admit(records.nbytes + 8 * int(hollow + strings))
        return Components(records.data, self.columns, dims, heads, starts, sizes, counts)

    def misfit(self, member: Member) -> Error:
        message = f"the member {quoted(member.name)} is not {member}"
        if not self._sampled:
            return DataLoss(f"{message}, as the snapshot declares", feature=member.name)
        advice = "as it is in the first elements; `batched` delivers each element as it is stored"
        return InvalidArgument(f"{message}, {advice}", feature=member.name)

    def _explained(self, fault: int) -> Error:
        member = self._members[fault // FAULTS]
        if fault % FAULTS == kernels.WRONG_SHAPE:
            return self.misfit(member)
        how = "has another dtype" if fault % FAULTS == kernels.WRONG_DTYPE else "is not well-formed"
        return DataLoss(f"the member {quoted(member.name)} {how}", feature=member.name)

    def _expanded(self, records: Records, admit: Admit) -> Records:
        """Rewrite version 1's Snappy elements as uncompressed version 1 elements."""
        expanded, faults = [], dict[int, Error]()
        metadata, spans = None, list[tuple[bytes, int, int]]()
        for index in range(len(records)):
            record = records[index]
            end = LENGTH + int.from_bytes(record[:LENGTH], "little")
            try:
                if record[LENGTH:end] != metadata:  # it seldom changes
                    spans, metadata = self._spans(record[LENGTH:end]), record[LENGTH:end]
                block = snappy.expand(memoryview(record)[end + LENGTH :], admit)
                if len(block) != spans[-1][2]:
                    raise DataLoss("its tensors do not have the sizes in its TensorMetadata")
            except (DataLoss, BrokenCompression) as damage:
                faults[index] = DataLoss(str(damage))
                continue
            tensors = [head + block[start:stop] for head, start, stop in spans]
            expanded.append(bytes(LENGTH) + SnapshotRecord(tensor=tensors).SerializeToString())
        if faults:
            raise Unparsable(faults)
        return Records.of(expanded)

    def _spans(self, metadata: bytes) -> list[tuple[bytes, int, int]]:
        """Return, for each component, its TensorProto's header and its span in the block."""
        listed = parsed(SnapshotTensorMetadata, metadata, "its TensorMetadata").tensor_metadata
        sizes = [each.tensor_size_bytes for each in listed]
        if len(sizes) != len(self._members) or min(sizes) < 0:
            raise DataLoss("its TensorMetadata does not fit the snapshot's components")
        spans = []
        for index, stop in enumerate(accumulate(sizes)):
            head = b""
            if self._numeric[index]:
                shape = shape_fields([dim.size for dim in listed[index].tensor_shape.dim])
                proto = TensorProto(dtype=self._members[index].stored_dtype, tensor_shape=shape)
                head = proto.SerializeToString() + _content_tag(sizes[index])
            spans.append((head, stop - sizes[index], stop))
        return spans


def _content_tag(size: int) -> bytes:
    """Return the protobuf tag and length that precede a `tensor_content` of this size."""
    *first, last = (size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7))
    return bytes([0x22, *(group | 0x80 for group in first), last])
