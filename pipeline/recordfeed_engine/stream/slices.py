"""A rank's part of one step: its units, and the records that they are made of."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.references import new_references
from recordfeed_engine.order.steps import Block, Step
from recordfeed_engine.stream import packing_kernels


class Slice(NamedTuple):
    records: Table  # each once
    records_of_pieces: Ints | None  # unless they are the same
    pieces: Table  # as the units have them, so that a record which is cut may come again
    splits: Ints | None  # where each unit's pieces begin, unless a unit is one record
    own_units: int  # the others are copies that pad a short step
    own_records: int

    @property
    def units(self) -> int:
        return len(self.pieces) if self.splits is None else len(self.splits) - 1

    @property
    def unit_splits(self) -> Ints:
        return np.arange(len(self.pieces) + 1) if self.splits is None else self.splits

    def owners_among(self, survivors: Ints | None) -> Ints:
        """Where each piece's record stands among those that were parsed, or -1."""
        if survivors is None and self.records_of_pieces is not None:
            return self.records_of_pieces
        parsed_at = np.arange(len(self.records))
        if survivors is not None:
            parsed_at[:] = -1
            parsed_at[survivors] = np.arange(len(survivors))
        return parsed_at if self.records_of_pieces is None else parsed_at[self.records_of_pieces]


def slice_of(block: Block, step: Step, options: StreamOptions) -> Slice:
    size, pads = step.stop - step.start, options.pad_remainder or options.even_remainder
    if pads and size < options.batch_size * options.world_size:
        width = options.batch_size if options.pad_remainder else -(-size // options.world_size)
        units, own_units = step.padded_slice_of(options.rank, width)
        pieces, splits = block.units_at(units)
        own_pieces = own_units if splits is None else splits.item(own_units)
        return Slice(pieces, None, pieces, splits, own_units, own_pieces)
    start, stop = step.slice_of(options.rank, options.world_size)
    pieces, splits = block.units(start, stop)
    if not options.pack:
        return Slice(pieces, None, pieces, splits, stop - start, len(pieces))
    buckets = np.empty(2 << len(pieces).bit_length(), np.int64)
    records, owners = new_references(len(pieces)), np.empty(len(pieces), np.int64)
    count = packing_kernels.distinct_records(pieces, buckets, records, owners)
    return Slice(records[:count], owners, pieces, splits, stop - start, count)


def joined(slices: Sequence[Slice]) -> Slice:
    """Return one slice that has all the units of these, in order."""
    records_before = accumulate((len(each.records) for each in slices), initial=0)
    pieces_before = accumulate((len(each.pieces) for each in slices), initial=0)
    owners, splits = [], [np.zeros(1, np.int64)]
    for each, records, pieces in zip(slices, records_before, pieces_before, strict=False):
        owners.append(each.owners_among(None) + records)
        splits.append(each.unit_splits[1:] + pieces)
    return Slice(
        np.concatenate([each.records for each in slices]),
        np.concatenate(owners),
        np.concatenate([each.pieces for each in slices]),
        np.concatenate(splits),
        sum(each.own_units for each in slices),
        sum(each.own_records for each in slices),
    )
