"""Deals units among sources by their weights. Saved cursors depend on every detail here."""

from __future__ import annotations

from recordfeed_engine.core.native.intrinsics import bytes_at, load64
from recordfeed_engine.core.native.jit import Ints, Table, inline, kernel
from recordfeed_engine.order.reference_kernels import load_row

# A node of the tree. A child is another node's row, or `~source`. Each unit adds STEP to
# REMAINDER, and goes left if that reaches PERIOD.
LEFT, RIGHT, STEP, PERIOD, REMAINDER, NODE_COLUMNS = range(6)
# A source's run at hand: its references' address, its splits' or 0, its next unit, and its units.
REFERENCES, SPLITS, NEXT, COUNT, SUPPLY_COLUMNS = range(5)
FULL = -1


@inline
def _due(nodes: Table, root: int, advance: bool) -> int:
    at = root
    while at >= 0:
        remainder = nodes[at, REMAINDER] + nodes[at, STEP]
        goes_left = remainder >= nodes[at, PERIOD]
        if advance:
            nodes[at, REMAINDER] = remainder - nodes[at, PERIOD] if goes_left else remainder
        at = nodes[at, LEFT] if goes_left else nodes[at, RIGHT]
    return ~at


@kernel
def deal(
    nodes: Table, root: int, supplies: Table, out: Table, splits: Ints, dealt: Ints
) -> tuple[int, int]:
    """Copy the units that are due to `out`, noting each one's source in `dealt`.

    Returns how many, and the source that is due but has none at hand, or FULL.
    """
    splits[0] = 0
    for count in range(len(dealt)):
        source = _due(nodes, root, False)
        start = unit = supplies[source, NEXT]
        if unit == supplies[source, COUNT]:
            return count, source
        stop = start + 1
        if supplies[source, SPLITS]:
            bounds = bytes_at(supplies[source, SPLITS] + 8 * unit, 16)
            start, stop = load64(bounds, 0), load64(bounds, 8)
        if splits[count] + stop - start > len(out):
            return count, FULL
        for row in range(start, stop):
            load_row(out, splits[count] + row - start, supplies[source, REFERENCES], row)
        splits[count + 1], dealt[count] = splits[count] + stop - start, source
        supplies[source, NEXT] += 1
        _due(nodes, root, True)
    return len(dealt), FULL
