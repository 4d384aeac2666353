"""Runs slow work on the server's behalf, so that a request can give up and join it again."""

import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import anyio

from recordfeed_engine.core.errors import Error, Unavailable, reportable
from recordfeed_engine.core.tasks import Tasks

Result = TypeVar("Result")

_SECONDS_TO_COLLECT = 20  # for which a result waits for someone who was told to ask again


class Progress:
    """How far one piece of work has come. Until it can tell, those who want it simply wait."""

    def __init__(self) -> None:
        self.is_known = anyio.Event()
        self._measure: Callable[[], float] = float
        self._furthest = 0.0

    def follow(self, measure: Callable[[], float]) -> None:
        """From now on, `measure` gives the share that is done, from 0 to 1."""
        self._measure = measure
        self.is_known.set()

    def share_done(self) -> float:
        """It never goes back, since a client gives up when it does not advance."""
        self._furthest = max(self._furthest, self._measure())
        return self._furthest


@dataclass
class _Job(Generic[Result]):
    progress: Progress = field(default_factory=Progress)
    finished: anyio.Event = field(default_factory=anyio.Event)
    collected: anyio.Event = field(default_factory=anyio.Event)
    outcome: list[Result | Error] = field(default_factory=list)
    is_expected: bool = False  # someone was told to ask again


class Background(Generic[Result]):
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._jobs: dict[Hashable, _Job[Result]] = {}

    async def result(
        self,
        key: Hashable,
        work: Callable[[Progress], Awaitable[Result]],
        deadline: float = math.inf,
    ) -> Result:
        """Start the work, or join that which has the same key, and return its result.

        At the deadline this raises Unavailable with `progress`, and the work goes on.
        """
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = _Job()
            self._tasks.start(partial(self._run, key, job, work))
        await job.progress.is_known.wait()
        with anyio.CancelScope(deadline=deadline):
            await job.finished.wait()
        if not job.outcome:
            job.is_expected = True
            message = "the index is being built; ask again"
            raise Unavailable(message, progress=job.progress.share_done())
        self._forget(key, job)
        if isinstance(outcome := job.outcome[0], Error):
            raise outcome.copy()
        return outcome

    async def _run(
        self, key: Hashable, job: _Job[Result], work: Callable[[Progress], Awaitable[Result]]
    ) -> None:
        try:
            job.outcome.append(await work(job.progress))
        except Exception as failure:
            job.outcome.append(reportable(failure))
        job.progress.is_known.set()
        job.finished.set()
        if job.is_expected:
            with anyio.move_on_after(_SECONDS_TO_COLLECT):
                await job.collected.wait()
        self._forget(key, job)

    def _forget(self, key: Hashable, job: _Job[Result]) -> None:
        """Whoever asks next starts afresh, and so sees the files as they are then."""
        job.collected.set()
        if self._jobs.get(key) is job:
            del self._jobs[key]
