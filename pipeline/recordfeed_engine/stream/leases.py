"""Who has which of a named stream's batches, and until when. It neither waits nor reads a clock."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from recordfeed_engine.core.memory import Allowance, Budget
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.stream.stream import Batch

_HOLDERS_REMEMBERED = 4096  # one that is forgotten is only warned again


@dataclass
class _Lease:
    batch: Batch
    cursor_before: str
    holder: Hashable | None = None
    deadline: float = -math.inf  # until it is first handed out
    news: dict[str, Any] = field(default_factory=dict)  # the fields that its holder alone gets

    def is_held(self, now: float) -> bool:
        return self.holder is not None and now < self.deadline


class Leases:
    """Holds each batch from when it is fetched until it is known to be delivered."""

    def __init__(self, budget: Budget) -> None:
        self.delivered = self.delivered_records = 0
        self.warnings: list[Notice] = []
        self._memory = Allowance(budget, "leased batches", remedy="acknowledge some")
        self._by_index: dict[int, _Lease] = {}  # in order
        self._warnings_told: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._by_index)

    def add(self, batch: Batch, cursor_before: str) -> None:
        self._memory.claim(batch.fields["index"], batch.body.nbytes)
        self._by_index[batch.fields["index"]] = _Lease(batch, cursor_before)

    def warn(self, warnings: list[Notice]) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

    def grant(self, holder: Hashable, now: float, seconds: float, again: bool) -> Batch | None:
        """Lease the first free batch or, with `again`, the one that the holder already has."""
        leases = self._by_index.values()
        lease = next((each for each in leases if each.holder == holder), None) if again else None
        if lease is None:
            free = (each for each in leases if each.holder != holder and not each.is_held(now))
            if (lease := next(free, None)) is None:
                return None
            lease.holder, lease.news = holder, self.news_for(holder)
        lease.deadline = now + seconds
        return Batch(lease.batch.fields | lease.news, lease.batch.body)

    def news_for(self, holder: Hashable) -> dict[str, Any]:
        """The warnings that this holder has not had yet, as a message's fields."""
        told = self._warnings_told
        if not (untold := self.warnings[told.get(holder, 0) :]):
            return {}
        told[holder] = len(self.warnings)
        if len(told) > _HOLDERS_REMEMBERED:
            del told[next(iter(told))]
        return {"warnings": untold}

    def settle(self, index: int) -> None:
        if lease := self._by_index.pop(index, None):
            self.delivered += 1
            self.delivered_records += lease.batch.fields["size"]
            self._memory.release(index)

    def release(self, holder: Hashable) -> None:
        self._warnings_told.pop(holder, None)
        for lease in self._by_index.values():
            if lease.holder == holder:
                lease.holder = None

    def next_expiry(self, waiter: Hashable) -> float:
        """When the first lease of another holder runs out."""
        others = (each for each in self._by_index.values() if each.holder != waiter)
        return min((lease.deadline for lease in others), default=math.inf)

    def is_new(self, index: int) -> bool:
        return index in self._by_index and self._by_index[index].deadline == -math.inf

    def outstanding(self, now: float) -> int:
        return sum(lease.is_held(now) for lease in self._by_index.values())

    def cursor(self) -> str | None:
        """The cursor just before the first batch that is not yet delivered, if there is one."""
        return next((lease.cursor_before for lease in self._by_index.values()), None)

    def close(self) -> None:
        self._by_index.clear()
        self._memory.close()
