"""Infers, from a fixed sample, the kinds and shapes that a snapshot does not declare."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.dtypes import INT64
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.files.reading.items import Chunk
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.formats.snapshots.components import Components, Locator
from recordfeed_engine.formats.snapshots.layout import Snapshot
from recordfeed_engine.formats.snapshots.members import VARIANT, Member, dtype_numbered, member_of
from recordfeed_engine.formats.snapshots.parser import ElementParser
from recordfeed_engine.formats.snapshots.source import SnapshotSource
from recordfeed_engine.formats.snapshots.variants import value_from_variants

_SAMPLE_BYTES, _SAMPLE_FILES = 32 * MIB, 16


async def parser_for(snapshot: Snapshot, batched: bool, resources: Resources) -> ElementParser:
    members = snapshot.members or [_unknown(*each) for each in enumerate(snapshot.dtypes)]
    sampled = not snapshot.members or not (batched or all(m.shape is not None for m in members))
    if sampled:
        members = await _Survey(snapshot.source, members, batched).run(resources)
    kinds = snapshot.summary.features if snapshot.summary else {}
    arguments = snapshot.source, members, sampled, batched, kinds
    return await resources.compute.run(ElementParser, *arguments)


def _unknown(position: int, dtype: int) -> Member:
    """Return a placeholder for a member of which only the stored dtype is known."""
    keys = (str(position),)
    if dtype == VARIANT:  # all but its name will come from the first element
        return Member(keys, "variant", INT64, None)
    return Member(keys, "dense", dtype_numbered(keys, dtype), None)


class _Survey:
    """Reads the first elements of a few files. It ignores damage, which the stream reports."""

    def __init__(self, source: SnapshotSource, members: Sequence[Member], batched: bool) -> None:
        self._source = source
        self._members = members
        self._batched = batched
        self._locator = Locator(source, members, sampled=False)
        self._seen: dict[int, Member] = {}
        self._admitted_bytes = 0

    async def run(self, resources: Resources) -> list[Member]:
        files = [index for index, file in enumerate(self._source.files) if file.size]
        files = files[:: -(-len(files) // _SAMPLE_FILES) or 1]
        quota = 0 if self._batched else _SAMPLE_BYTES // max(len(files), 1)
        for file in files:
            with Scan(self._source, resources, [file], lanes=1) as scan:
                taken = 0
                async for _, item in scan:
                    if isinstance(item, Error):
                        raise item
                    if isinstance(item, Chunk):
                        # The elements that start within the quota, wherever the chunks end.
                        count = np.count_nonzero(item.bounds[:-1] - item.bounds[0] <= quota - taken)
                        await resources.compute.run(self._add, item.records(int(count)))
                        if (taken := taken + item.nbytes) > quota:
                            break
        return [self._inferred(index) for index in range(len(self._members))]

    def _inferred(self, index: int) -> Member:
        """Return the member with its declared shape, or else with the shape that was sampled."""
        declared = self._members[index]
        if declared.shape is not None:
            return declared
        if (seen := self._seen.get(index)) is None:  # there is no sound element to tell
            kind = "ragged" if declared.kind == "variant" else declared.kind
            return replace(declared, kind=kind, shape=(-1,) * (declared.ragged_rank + 1))
        if self._batched or (seen.kind == "ragged" and not seen.ragged_rank):
            return replace(seen, shape=seen.shape and (-1,) * len(seen.shape))
        return seen

    def _add(self, records: Records) -> None:
        while len(records):
            self._admitted_bytes = 0
            try:
                return self._note(self._locator.locate(records, self._admit))
            except Unparsable as unparsable:
                records = records.without(unparsable.faults)

    def _note(self, found: Components) -> None:
        for index, member in enumerate(self._members):
            if member.kind == "dense":
                # Both extremes of every size, and of the rank, stand for all the elements.
                first = found.columns[index]
                dims = found.dims[:, first : first + 1 + found.dims[:, first].max()]
                for element in {*dims.argmin(axis=0).tolist(), *dims.argmax(axis=0).tolist()}:
                    seen = replace(member, shape=found.shape(index, element))
                    self._seen[index] = self._seen.get(index, seen).widened(seen)
            elif index not in self._seen:
                self._note_variant(found, index)

    def _note_variant(self, found: Components, index: int) -> None:
        member, items = self._members[index], found.strings(index).flat_list()
        splits = None if member.kind == "variant" else member.splits
        for element, count in enumerate(found.counts[index].tolist()):
            own, items, shape = items[:count], items[count:], found.shape(index, element)
            with suppress(DataLoss):
                value = value_from_variants(own, shape, member.keys, splits, self._admit)
                seen = member_of(member.keys, value)
                self._seen[index] = replace(seen, kind="ragged") if seen.kind == "dense" else seen
                return

    def _admit(self, size: int) -> None:
        self._admitted_bytes += size
        self._source.limits.check(
            "max_batch_bytes", self._admitted_bytes, "bytes to read the first elements"
        )
