"""The thread pools, task group, memory budget and counters that all streams share."""

from dataclasses import dataclass

from recordfeed_engine.core.activity import Totals
from recordfeed_engine.core.memory import Budget
from recordfeed_engine.core.tasks import Tasks
from recordfeed_engine.core.workers import Pool


@dataclass(frozen=True)
class Resources:
    compute: Pool
    disk: Pool
    tasks: Tasks
    budget: Budget
    totals: Totals
