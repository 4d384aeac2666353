"""What the server lends to every stream."""

from dataclasses import dataclass

from pipeline.runtime.activity import Totals
from pipeline.runtime.memory import Budget
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.workers import Pool


@dataclass(frozen=True)
class Resources:
    compute: Pool
    disk: Pool
    tasks: Tasks
    budget: Budget
    totals: Totals
