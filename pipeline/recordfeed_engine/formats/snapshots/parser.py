"""Makes batches of a snapshot's elements."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import cast

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import STRING, DType
from recordfeed_engine.core.tensors.records import Admit, Parser, Records, Unparsable
from recordfeed_engine.core.tensors.types import (
    Array,
    Feature,
    Features,
    Padded,
    Ragged,
    Slab,
    SlabLayout,
    Sparse,
    Strings,
    Tensor,
    parts_of,
)
from recordfeed_engine.formats.snapshots.components import Components, Locator
from recordfeed_engine.formats.snapshots.members import Member, Value, member_of
from recordfeed_engine.formats.snapshots.source import SnapshotSource
from recordfeed_engine.formats.snapshots.stacking import (
    joined,
    stack_flat,
    stack_ragged,
    stack_sparse,
)
from recordfeed_engine.formats.snapshots.variants import value_from_variants


class ElementParser(Parser):
    """Makes a batch from one element as stored, if `batched`, or by stacking several.

    `kinds` gives the kind of each feature of the stream that was saved, if that is known.
    """

    def __init__(
        self,
        source: SnapshotSource,
        members: Sequence[Member],
        sampled: bool,
        batched: bool,
        kinds: Mapping[str, str],
    ) -> None:
        self._locator = Locator(source, members, sampled)
        self.members = members
        self._batched = batched
        for member in members:
            if member.shape is None and not batched:
                message = f"the member {quoted(member.name)} varies in rank, so it needs `batched`"
                raise InvalidArgument(message, option="batched", feature=member.name)
        self._outputs = members if batched else [member.stacked() for member in members]

        position = {m.keys: index for index, m in enumerate(members) if m.kind == "dense"}
        self._padded = {
            name: (position[name, "values"], position[name, "lengths"])
            for name, kind in kinds.items()
            if batched and kind == "padded" and {(name, "values"), (name, "lengths")} <= {*position}
        }
        self._parts = {index for pair in self._padded.values() for index in pair}
        names = [m.name for index, m in enumerate(members) if index not in self._parts]
        order = {name: index for index, name in enumerate(kinds)}
        self._names = tuple(sorted([*names, *self._padded], key=lambda name: order.get(name, 0)))

        groups: defaultdict[DType, list[int]] = defaultdict(list)
        for index, output in enumerate(self._outputs):
            regular = output.shape and -1 not in output.shape[1:] and output.dtype is not STRING
            if regular and members[index].kind == output.kind == "dense":
                groups[output.dtype] += [] if index in self._parts else [index]
        self._slabs = [
            (self._layout(dtype, group), np.array(group))
            for dtype, group in groups.items()
            if group
        ]
        in_slabs = {index for group in groups.values() for index in group}
        self._loose = [index for index in range(len(members)) if index not in in_slabs]
        self._row_columns = np.array([self._locator.columns[i] + 1 for i in in_slabs], np.int64)
        self._check_names()

    def parse(self, records: Records, admit: Admit) -> tuple[Features, int]:
        if not len(records):
            return self._empty(), 0
        found = self._locator.locate(records, admit)
        rows = set(found.dims[0, self._row_columns].tolist()) if self._batched else {len(records)}
        loose, slabs = range(len(self.members)) if len(rows) > 1 else self._loose, []
        if len(rows) == 1:
            slabs = [
                Slab(layout, min(rows), found.numbers(group, layout.dtype))
                for layout, group in self._slabs
            ]
        values = {index: self._value(found, index, admit) for index in loose}
        sizes = rows | set(map(_rows_of, values.values()))
        size = sizes.pop() if len(sizes) == 1 else -1
        return self._features(values, slabs), 1 if size < 0 else size

    def _value(self, found: Components, index: int, admit: Admit) -> Value:
        member, output = self.members[index], self._outputs[index]
        if member.kind == "dense":
            flat = found.values(index, member.dtype)
            if self._batched:
                return flat.reshape(found.shape(index, 0))
            return stack_flat(flat, found.shapes(index, output.ragged_rank), output)
        rows = self._composites(found, index, admit)
        if self._batched:
            return rows[0]
        admit(2 * sum(part.nbytes for row in rows for part in parts_of("", row).values()))
        if member.kind == "sparse":
            return stack_sparse(cast(list[Sparse], rows))
        if member.ragged_rank:
            try:
                return stack_ragged(cast(list[Ragged], rows), member.splits)
            except DataLoss:
                message = f"the inner sizes of {quoted(member.name)} vary, so it needs `batched`"
                raise InvalidArgument(message, option="batched", feature=member.name) from None
        tensors = cast(list[Tensor], rows)
        shapes = np.array([tensor.shape for tensor in tensors], np.int64)
        return stack_flat(joined([tensor.reshape((-1,)) for tensor in tensors]), shapes, output)

    def _composites(self, found: Components, index: int, admit: Admit) -> list[Value]:
        member, items = self.members[index], iter(found.strings(index).flat_list())
        # A ragged member of ragged rank 0 holds a dense tensor.
        dense = member.kind == "ragged" and not member.ragged_rank
        expected = Member(member.keys, "dense", member.dtype, member.shape) if dense else member
        rows, faults = [], dict[int, Error]()
        for element, count in enumerate(found.counts[index].tolist()):
            own, shape = list(islice(items, count)), found.shape(index, element)
            try:
                rows.append(value_from_variants(own, shape, member.keys, member.splits, admit))
                if not expected.covers(member_of(member.keys, rows[-1])):
                    faults[element] = self._locator.misfit(member)
            except DataLoss as damage:
                message = f"the member {quoted(member.name)}: {damage.message}"
                faults[element] = DataLoss(message, feature=member.name)
        if faults:
            raise Unparsable(faults)
        return rows

    def _layout(self, dtype: DType, group: Sequence[int]) -> SlabLayout:
        outputs = (self._outputs[index] for index in group)
        return SlabLayout(dtype, {output.name: (output.shape or ())[1:] for output in outputs})

    def _empty(self) -> Features:
        return self._features(dict(enumerate(output.empty() for output in self._outputs)), [])

    def _features(self, values: Mapping[int, Value], slabs: Sequence[Slab]) -> Features:
        loose: dict[str, Feature] = {
            self.members[index].name: value
            for index, value in values.items()
            if index not in self._parts
        }
        for name, (padded, lengths) in self._padded.items():
            loose[name] = Padded(cast(Tensor, values[padded]), cast(Array, values[lengths]))
        return Features(loose, slabs, self._names)

    def _check_names(self) -> None:
        features, flat = self._empty(), Counter(["__metadata__"])
        for name in self._names:
            for part, tensor in parts_of(name, features.loose[name]).items():
                is_string = isinstance(tensor, Strings)
                flat.update([f"{part}:sizes", f"{part}:bytes"] if is_string else [part])
        for name, count in (flat | Counter(self._names)).items():
            if count > 1:
                raise InvalidArgument(f"two of the snapshot's members are named {quoted(name)}")


def _rows_of(value: Value) -> int:
    """Return the size of the value's first axis, or -1 for a scalar."""
    if isinstance(value, Ragged):
        return len(value.row_splits[0]) - 1
    shape = value.dense_shape.tolist() if isinstance(value, Sparse) else value.shape
    return int(shape[0]) if shape else -1
