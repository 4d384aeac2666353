"""One response's batches: parsed in parallel, and handed over in order."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.messages.base import Render
from pipeline.ordering.block import Block
from pipeline.ordering.steps import log_skipped, too_many_errors
from pipeline.runtime.activity import Stopwatch
from pipeline.runtime.errors import Error, reportable
from pipeline.runtime.limits import MIB
from pipeline.runtime.memory import Allowance, Meter
from pipeline.runtime.resources import Resources
from pipeline.streaming.feed import Follower
from pipeline.streaming.job import Outcome, run_job
from pipeline.streaming.plan import StreamPlan

_JOB_BYTES = 4 * MIB
_BYTES_AHEAD = 48 * MIB
_MOST_STEPS_A_JOB = 256
_MEMORY_FLOOR = 4 * MIB


@dataclass(slots=True)
class Batch:
    fields: dict[str, Any]  # of its message, all but the features
    body: Any  # the features, rendered


class _Job(NamedTuple):
    done: asyncio.Future[None]
    outcomes: list[Outcome]
    meter: Meter


class Stream:
    """A consumer that stops calling `next` stops the jobs, then the feed, then the readers."""

    def __init__(
        self,
        plan: StreamPlan,
        follower: Follower,
        render: Render,
        resources: Resources,
        on_close: Callable[["Stream"], None],
    ) -> None:
        self.plan = plan
        self._on_close = on_close
        self._follower = follower
        self._render = render
        self._resources = resources
        self._memory = Allowance(resources.budget, "parsed batches", _MEMORY_FLOOR, keep_peak=True)
        self._jobs: deque[_Job] = deque()
        self._ready, self._room = asyncio.Event(), asyncio.Event()
        # Until a batch has been measured, one at a time.
        self._steps_a_job = self._most_jobs = 1
        self._errors_by_epoch: Counter[int] = Counter()
        self._position, self._next_index = plan.start, plan.first_index
        self.reason = "exhausted" if plan.feed.schedule.is_over(plan.start) else None
        self.failure: Error | None = None
        self.batches = self.records = self.skipped = self.dropped = 0
        self.started = time.monotonic()
        self._waiting, self._waited_on_storage = Stopwatch(), 0.0
        self._wait_began: tuple[float, float] | None = None
        self._pump = asyncio.create_task(self._run_until_closed())
        self._pump.add_done_callback(lambda _: self._ready.set())

    async def next(self) -> list[Batch]:
        """The next few batches, or none at the end. A failure is raised in its place in order."""
        batches: list[Batch] = []
        while not batches and not self.reason:
            job = await self._next_job()
            try:
                for outcome in job.outcomes:
                    batches += self._account(outcome)
            except Error as failure:
                self.failure = reportable(failure)
            self._adapt(job)
        self._resources.totals.batches += len(batches)
        return batches

    def cursor(self) -> str:
        """Continues after all that `next` has returned."""
        return self.plan.cursors.write(self._position, self._next_index)

    def end_fields(self) -> dict[str, Any]:
        counts = {
            name: getattr(self, name) for name in ("batches", "records", "skipped", "dropped")
        }
        return {"type": "end", "reason": self.reason, "cursor": self.cursor(), **counts}

    def waited(self) -> dict[str, float]:
        """The stream's life, in seconds, by what it was waiting for."""
        upstream = self._waiting.seconds
        client = max(time.monotonic() - self.started - upstream, 0)
        storage = self._storage_seconds()
        return {"storage": storage, "parsing": max(upstream - storage, 0), "client": client}

    def fail(self, error: Error) -> None:
        """End the stream now, with whatever is still queued left undelivered."""
        self.failure = self.failure or error
        self._ready.set()

    def close(self) -> None:
        self._pump.cancel()
        for job in self._jobs:
            job.done.cancel()
        self._jobs.clear()
        self._follower.leave()
        self._memory.close()
        self._on_close(self)

    def _storage_seconds(self) -> float:
        """With the current wait, or a store that hangs would look like slow parsing."""
        if self._wait_began is None:
            return self._waited_on_storage
        storage, waited = self._wait_began
        return self._waited_on_storage + min(
            self._follower.waited_on_storage - storage, self._waiting.seconds - waited
        )

    async def _next_job(self) -> _Job:
        self._waited_on_storage = self._storage_seconds()  # of a wait that was cancelled
        self._wait_began = self._follower.waited_on_storage, self._waiting.seconds
        with self._waiting:
            while not self.failure and not (self._jobs and self._jobs[0].done.done()):
                if not self._jobs and self._pump.done():
                    self.failure = self._pump.result() or reportable(AssertionError())
                    break
                self._ready.clear()
                await self._ready.wait()
        self._waited_on_storage, self._wait_began = self._storage_seconds(), None
        if self.failure:
            raise self.failure.copy()
        self._room.set()
        return self._jobs.popleft()

    def _account(self, outcome: Outcome) -> list[Batch]:
        step, options, totals = outcome.step, self.plan.options, self._resources.totals
        if step.skipped or outcome.unparsable:
            for error in outcome.unparsable:
                log_skipped(error)
            epochs = step.skipped + [step.epoch] * len(outcome.unparsable)
            self.skipped += len(epochs)
            totals.skipped += len(epochs)
            self._errors_by_epoch.update(epochs)
            [(epoch, errors)] = self._errors_by_epoch.most_common(1)
            if errors > options.max_errors:
                raise too_many_errors(options.max_errors, epoch)
            for past in [past for past in self._errors_by_epoch if past < step.epoch]:
                del self._errors_by_epoch[past]
        if failure := step.failure or outcome.failure:
            raise failure
        self.dropped += step.dropped
        self._position, self._next_index = step.after, outcome.index + (step.stop > step.start)
        if self.plan.feed.schedule.is_over(step.after):
            self.reason = "exhausted"
        if not outcome.wanted:
            return []
        self.batches += 1
        self.records += outcome.size
        totals.records += outcome.size
        if self.batches == options.max_batches:
            self.reason = self.reason or "max_batches"
        fields = {
            "type": "batch",
            "index": outcome.index,
            "epoch": step.epoch,
            "size": outcome.size,
            "cursor": self.cursor(),
            "skipped": self.skipped,
        }
        return [Batch(fields, outcome.body)]

    def _adapt(self, job: _Job) -> None:
        """Size the coming jobs by what this one took, and give its memory back."""
        if parsed := sum(outcome.wanted for outcome in job.outcomes):
            size = job.meter.total + 1
            self._steps_a_job = max(1, min(_JOB_BYTES * parsed // size, _MOST_STEPS_A_JOB))
            self._most_jobs = max(1, min(_BYTES_AHEAD // size, self._resources.compute.size + 1))
        job.meter.release()

    async def _run_until_closed(self) -> Error | None:
        """Never raises, since the task would then keep its frames, and the records in them."""
        try:
            await self._run_jobs()
        except asyncio.CancelledError:
            pass
        except Exception as failure:
            return reportable(failure)
        return None

    async def _run_jobs(self) -> None:
        plan, options = self.plan, self.plan.options
        passed, wanted, ended = 0, 0, bool(self.reason)
        while not ended:
            block, first = await self._follower.next_block()
            outcomes: list[Outcome] = []
            parsing = 0
            for step in block.steps[first:]:
                mine = (
                    step.stop > step.start and passed % options.step_stride == options.step_offset
                )
                outcomes.append(Outcome(step, plan.first_index + passed, mine))
                passed, wanted, parsing = passed + 1, wanted + mine, parsing + mine
                ended = bool(step.failure) or plan.feed.schedule.is_over(step.after)
                ended |= mine and wanted == options.max_batches
                if ended or parsing >= self._steps_a_job or step is block.steps[-1]:
                    await self._submit(block, outcomes, parsing)
                    outcomes, parsing = [], 0
                if ended:
                    break
        self._follower.leave()

    async def _submit(self, block: Block, outcomes: list[Outcome], parsing: int) -> None:
        while len(self._jobs) >= self._most_jobs:
            self._room.clear()
            await self._room.wait()
        meter = Meter(self.plan.feed.source.limits, self._memory)
        if parsing:
            done = self._resources.compute.run(
                run_job, self.plan, block, outcomes, self._render, meter
            )
        else:
            done = asyncio.get_running_loop().create_future()
            done.set_result(None)
        done.add_done_callback(lambda _: self._ready.set())
        self._jobs.append(_Job(done, outcomes, meter))
