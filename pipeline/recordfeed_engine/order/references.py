"""What an order is given of a file: references, and the faults between them.

A reference's address is valid while its `Hold` lives. That passes from a `Found` to the shuffle
buffer, then to each `Run`, `Block` and job that refers to the record. A reference has no address
if its file is mapped, if it comes from an index, or once its block is old. Its job then fetches it.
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
    framing: int  # stored bytes around each record
    nbytes: int  # that were read to find them


@dataclass(frozen=True, slots=True)
class Fault:
    """A record that is damaged, or whose `where` value or length cannot be read."""

    error: Error
    number: int  # in its file
    stand_in: Found | None  # can keep its place in an order, unless it is not known where it ends
    loses_rest: bool = False
    nbytes: int = KIB


def claimed_bytes(size: int, memory: Allowance, more_bytes: int = 0) -> tuple[Hold, MutableBytes]:
    """They are allocated only once the claim has been granted."""
    room: list[object] = []
    hold = memory.hold(size + more_bytes, room)
    room.append(data := np.empty(size + 1, np.uint8))
    return hold, data


def relocated(references: Table, memory: Allowance, more_bytes: int = 0) -> Hold:
    """Copy the whole records that are held end to end, and point their references there."""
    hold, data = claimed_bytes(reference_kernels.held_bytes(references), memory, more_bytes)
    reference_kernels.move_together(references, data)
    return hold
