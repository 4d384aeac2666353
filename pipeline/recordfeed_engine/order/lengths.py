"""Keeps several lengths of one record, such as a pair's input and target, in its one LENGTH.

Each length takes an equal share of the 63 bits. A single length is therefore stored as it is.
"""

import numpy as np

from recordfeed_engine.core.native.jit import Ints, Table


def greatest_length(count: int) -> int:
    """The most that each of `count` lengths can be. A greater one is stored as this."""
    return (1 << 63 // count) - 1


def combine_lengths(lengths: Table) -> Ints:
    """`lengths` has a row for each record."""
    count = lengths.shape[1]
    combined: Ints = (np.minimum(lengths, greatest_length(count)) << _shifts(count)).sum(axis=1)
    return combined


def separate_lengths(combined: Ints, count: int) -> Table:
    return combined[:, None] >> _shifts(count) & greatest_length(count)


def _shifts(count: int) -> Ints:
    return np.arange(count) * (63 // count)
