"""What a reader gives an order: references to a file's records, and the faults between them.

A reference is a row whose columns `reference_kernels.py` defines. Its address is valid while its
`Hold` lives. The hold passes from a `Found` to the shuffle buffer, and then to each `Run`, `Block`
and job that refers to the record. A reference has no address if its file is mapped, if it comes
from an index, or once its block has dropped its bytes. The job then fetches the record by its file
and offset.
"""

from dataclasses import dataclass

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.memory import Allowance, Hold
from recordfeed_engine.core.native.jit import MutableBytes, Table
from recordfeed_engine.order import reference_kernels
from recordfeed_engine.order.reference_kernels import COLUMNS


def new_references(count: int) -> Table:
    return np.empty((count, COLUMNS), np.int64)


@dataclass(frozen=True, slots=True)
class Found:
    """Chosen records of one file, in stored order."""

    references: Table
    hold: Hold | None  # keeps their bytes at their addresses, if they have any
    framing: int  # the size of each record's header and footer together
    nbytes: int  # what this entry counts for in its reader's queue


@dataclass(frozen=True, slots=True)
class Fault:
    """A record that is damaged, or whose `where` value or length cannot be read."""

    error: Error
    number: int  # in its file
    # A placeholder that keeps the record's place in a replay. None if its end is not known.
    stand_in: Found | None
    loses_rest: bool = False  # whether the rest of the file cannot be read either
    nbytes: int = KIB


def claimed_bytes(size: int, memory: Allowance, more_bytes: int = 0) -> tuple[Hold, MutableBytes]:
    """Claim `size + more_bytes`, then allocate `size` bytes. Return the hold and the bytes."""
    room: list[object] = []
    hold = memory.hold(size + more_bytes, room)
    room.append(data := np.empty(size + 1, np.uint8))
    return hold, data


def relocated(references: Table, memory: Allowance, more_bytes: int = 0) -> Hold:
    """Copy the held records into one new buffer, point their references at it, and hold it."""
    hold, data = claimed_bytes(reference_kernels.held_bytes(references), memory, more_bytes)
    reference_kernels.move_together(references, data)
    return hold
