"""One response's batches: made in parallel, and handed over in order."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from recordfeed_engine.core.activity import CAUSES
from recordfeed_engine.core.errors import Error, ResourceExhausted, Unavailable, quoted, reportable
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.memory import Allowance, Meter
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Signal, until_cancelled
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.files.reading.local_files import BadCopy, LocalFiles
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.events import End
from recordfeed_engine.order.skips import SkipLimit, Skipped
from recordfeed_engine.order.steps import Block
from recordfeed_engine.stream.feed import Follower
from recordfeed_engine.stream.fetch import Changed
from recordfeed_engine.stream.job import Job, Outcome, Output
from recordfeed_engine.stream.plan import StreamPlan

_JOB_BYTES = 32 * MIB
_MOST_STEPS_PER_JOB = 256
_SHARE_OF_FREE_MEMORY = 8
_MEMORY_FLOOR = 256 * KIB
_MOST_BAD_COPIES = 100  # in one job
# A job waits for memory until none has been given back for so long. Ranks are more patient, since
# all of them stand still while their trainer saves a checkpoint.
_SECONDS_ALONE, _SECONDS_AMONG_RANKS, _SECONDS_PER_TRY = 1, 120, 0.02


@dataclass(slots=True)
class Batch:
    fields: dict[str, Any]  # of its message, all but the features
    body: Any  # the features, rendered


@dataclass(slots=True)
class _Pending:
    outcomes: list[Outcome]
    meter: Meter
    is_done: bool = False
    on_storage: bool = False
    last_granted: int = 0  # after a wait; if that did not help, the shortage is not of our budget
    failure: Error | None = None


class Stream:
    """A consumer that stops calling `next` stops the jobs, then the feed, then the readers."""

    def __init__(
        self,
        plan: StreamPlan,
        follower: Follower,
        output: Output,
        resources: Resources,
        on_close: Callable[["Stream"], None],
    ) -> None:
        self.plan = plan
        self.name: str | None = None  # of the named stream that it serves, if any
        self._on_close = on_close
        self._follower = follower
        self._output = output
        self._resources = resources
        # A lone stream keeps the most that it has needed, so that a neighbour cannot take it. The
        # many ranks and workers of one job give theirs back, and take turns when memory is short.
        self._takes_turns = plan.feed.members > 1
        floor = 0 if self._takes_turns else _MEMORY_FLOOR
        self._memory = Allowance(
            resources.budget, "batches", floor, not self._takes_turns, "lower batch_size"
        )
        self._pending: deque[_Pending] = deque()
        self._handed_over: Meter | None = None  # stays charged until the consumer asks again
        self._ready, self._room = Signal(), Signal()
        # Until a batch has been measured, one at a time.
        self._steps_per_job = self._most_jobs = 1
        self._is_awaited = self._has_parsed = self._has_warned_of_image = False
        self._skip_limit = SkipLimit(plan.options.max_errors)
        # Under `clips`, the files and numbers of the skipped records, by source and epoch.
        self._skipped_records: dict[tuple[int, int], set[tuple[Any, Any]]] = {}
        self._warnings = list(plan.warnings)
        self._state, self._next_index = plan.start, plan.first_index
        self._end: End | None = None
        self._too_long = self._truncated = 0
        self.reason: str | None = None
        self.failure: Error | None = None
        self.batches = self.records = self.skipped = self.dropped = 0
        self.started = time.monotonic()
        self.waited = dict.fromkeys(CAUSES, 0.0)
        self._scope = resources.tasks.start(self._pump)

    @property
    def waiting_for(self) -> str:
        if not self._is_awaited:
            return "client"
        on_storage = self._pending[0].on_storage if self._pending else self._follower.on_storage
        return "storage" if on_storage else "parsing"

    async def next(self) -> list[Batch]:
        """The next few batches, or none at the end. A failure is raised in its place in order."""
        batches: list[Batch] = []
        self._release()
        while not batches and not self.reason:
            self._release()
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
        return self.plan.cursors.write(self._state, self._next_index)

    def end_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"type": "end", "reason": self.reason, "cursor": self.cursor()}
        for name in ("batches", "records", "skipped", "dropped"):
            fields[name] = getattr(self, name)
        if self._end and self._end.source is not None:
            fields["source"] = self._end.source
        if self.plan.options.pack or self.plan.options.batch_by_length:
            fields |= {"too_long": self._too_long, "truncated": self._truncated}
        return fields | ({"warnings": self._warnings} if self._warnings else {})

    def fail(self, error: Error) -> None:
        """End the stream now, with whatever is still queued left undelivered."""
        self.failure = self.failure or error
        self._ready.notify()

    def close(self) -> None:
        self._scope.cancel()
        self._pending.clear()
        self._follower.leave()
        self._memory.close()
        self._on_close(self)

    def _release(self) -> None:
        if self._handed_over:
            self._handed_over.release()
            self._handed_over = None
            self._room.notify()

    async def _next_job(self) -> _Pending:
        self._is_awaited = True
        try:
            while not self.failure and not (self._pending and self._pending[0].is_done):
                await self._ready.wait()
        finally:
            self._is_awaited = False
        self.failure = self.failure or self._pending[0].failure
        if self.failure:
            raise self.failure.copy()
        self._handed_over = self._pending[0].meter
        return self._pending.popleft()

    def _account(self, outcome: Outcome) -> list[Batch]:
        step = outcome.step
        if step.skipped or outcome.skipped:
            self._count_skips(outcome)
        if failure := step.failure or outcome.failure:
            raise failure.copy()
        self.dropped += step.dropped
        self._too_long += step.too_long.records
        self._truncated += step.too_long.tokens
        self._state, self._next_index = step.after, outcome.index + (step.stop > step.start)
        if end := step.end:
            self._end, self.reason = end, end.reason
            if end.was_empty:
                self._warnings.append(self.plan.no_records())
            self._warnings += _unused_records(self.plan.options, end)
        if not outcome.wanted:
            return []
        self.batches += 1
        self.records += outcome.size
        self._resources.totals.records += outcome.size
        if self.batches == self.plan.options.max_batches:
            self.reason = self.reason or "max_batches"
        fields = {
            "type": "batch",
            "index": outcome.index,
            "epoch": step.epoch,
            "size": outcome.size,
            "cursor": self.cursor(),
            "skipped": self.skipped,
        }
        if self.plan.options.pad_remainder or self.plan.options.even_remainder:
            fields["step_size"] = step.stop - step.start
        if outcome.damaged_image and not self._has_warned_of_image:
            self._has_warned_of_image = True
            self._warnings.append({"code": "damaged_image", "message": outcome.damaged_image})
        if self.plan.edition:
            fields["edition"] = self.plan.edition
        if self._warnings:
            fields["warnings"], self._warnings = self._warnings, []
        return [Batch(fields, outcome.body)]

    def _is_new(self, skipped: Skipped) -> bool:
        """A record counts once in an epoch, however many of its clips are skipped."""
        error, source, epoch = skipped
        self._skipped_records.pop((source, epoch - 2), None)
        known = self._skipped_records.setdefault((source, epoch), set())
        is_new = (record := (error.details["file"], error.details["record"])) not in known
        known.add(record)
        return is_new

    def _count_skips(self, outcome: Outcome) -> None:
        if self.plan.clips:
            outcome.skipped = list(filter(self._is_new, outcome.skipped))
        for skipped in outcome.skipped:
            skipped.log()  # the step's own were logged once, for all ranks
        self.skipped += len(all_skipped := outcome.step.skipped + outcome.skipped)
        self._resources.totals.skipped += len(all_skipped)
        for skipped in all_skipped:
            self._skip_limit.count(skipped)

    def _adapt(self, job: _Pending) -> None:
        """Size the coming jobs by what this one took: one for each thread, as memory allows."""
        if parsed := sum(outcome.wanted for outcome in job.outcomes):
            bytes_per_step = job.meter.total // parsed + 1
            shares = max(_SHARE_OF_FREE_MEMORY, 2 * self.plan.feed.members)
            room = (self._resources.budget.free + self._memory.reserved) // shares
            # A job's ranks keep the threads busy together. One more is being sent, unless idle
            # threads help to decode the images of the others.
            threads = -(-self._resources.compute.size // self.plan.feed.members)
            useful = max(threads, 2) if self.plan.decodes_images else threads + 1
            steps = min(_JOB_BYTES, room // useful) // bytes_per_step
            self._steps_per_job = max(1, min(steps, _MOST_STEPS_PER_JOB))
            self._most_jobs = max(1, min(room // (bytes_per_step * self._steps_per_job), useful))
            self._room.notify()

    async def _pump(self) -> None:
        async with anyio.create_task_group() as jobs:
            try:
                await self._start_jobs(jobs)
            except Exception as failure:
                self._pending.append(_Pending([], self._meter(), True, failure=reportable(failure)))
                self._ready.notify()
        self._follower.leave()

    async def _start_jobs(self, jobs: TaskGroup) -> None:
        plan, options = self.plan, self.plan.options
        passed, taken, ended = 0, 0, False  # of the steps: all so far, and this member's
        while not ended:
            if self._most_jobs == 1:  # memory may be too short for a block that has to wait
                await self._room_for_a_job()
            block, first, local = await self._follower.next_block()
            outcomes: list[Outcome] = []
            parsing = 0
            for number, step in enumerate(block.steps[first:], first + 1):
                is_turn = passed % options.step_stride == options.step_offset
                mine = is_turn and step.stop > step.start
                outcomes.append(Outcome(step, plan.first_index + passed, mine))
                passed, taken, parsing = passed + 1, taken + mine, parsing + mine
                ended = step.is_last or (mine and taken == options.max_batches)
                # A short rest of the block is not worth a job of its own.
                rest, short = len(block.steps) - number, self._steps_per_job // 2
                is_full = parsing >= self._steps_per_job and rest > short * options.step_stride
                if ended or is_full or not rest:
                    await self._room_for_a_job()
                    self._start_job(jobs, block, local, outcomes, parsing)
                    outcomes, parsing = [], 0
                if ended:
                    break
            del block  # its records must not stay in memory while the next block is made

    async def _room_for_a_job(self) -> None:
        while len(self._pending) + bool(self._handed_over) >= self._most_jobs:
            await self._room.wait()

    def _start_job(
        self,
        jobs: TaskGroup,
        block: Block,
        local: LocalFiles,
        outcomes: list[Outcome],
        parsing: int,
    ) -> None:
        self._pending.append(pending := _Pending(outcomes, self._meter(), is_done=not parsing))
        if not parsing:
            self._ready.notify()
            return
        job = Job(self.plan, block, local, outcomes, self._output, pending.meter)
        job.looks_for_absent_keys, self._has_parsed = not self._has_parsed, True
        jobs.start_soon(until_cancelled, partial(self._run_job, job, local, pending))

    async def _run_job(self, job: Job, local: LocalFiles, pending: _Pending) -> None:
        try:
            while shortage := await self._try_job(job, local, pending):
                needed = pending.meter.total
                job.discard()
                pending.meter.release()
                if not await self._wait_for_memory(pending, needed):
                    raise shortage.copy()
            self._resources.totals.bytes_read += job.fetch.bytes_read
            if self._takes_turns:
                pending.meter.claim(min(job.kept_bytes, pending.meter.total))
            if job.absent:
                self._warnings += await self.plan.warn_of_absent(job.absent)
        except Changed as changed:
            pending.failure = changed.error()
            await self.plan.catalog.indexer.forget(changed.file)
        except Exception as failure:
            pending.failure = reportable(failure)
        pending.is_done = True
        self._ready.notify()

    async def _try_job(self, job: Job, local: LocalFiles, pending: _Pending) -> Error | None:
        """Returns the refusal, if memory was short."""
        resources = self._resources
        for _ in range(_MOST_BAD_COPIES):
            try:
                if not await resources.compute.run(job.run):
                    pending.on_storage = True
                    await job.fetch.read_missing(resources)
                    pending.on_storage = False
                    await resources.compute.run(job.finish)
                return None
            except ResourceExhausted as shortage:
                return reportable(shortage)
            except BadCopy as bad:  # the next try reads the original, or a fresh copy of it
                await resources.disk.run(local.forget_bad_copy, bad)
                job.discard()
        raise Unavailable("the data cache keeps giving damaged copies; check its disk")

    async def _wait_for_memory(self, pending: _Pending, size: int) -> bool:
        """Claim so many bytes once the job is due. False if there is no hope of them."""
        budget, releases, deadline = self._resources.budget, -1, math.inf
        patience = _SECONDS_AMONG_RANKS if self._takes_turns else _SECONDS_ALONE
        if size + _MEMORY_FLOOR > budget.limit or size <= pending.last_granted:
            return False
        while time.monotonic() < deadline:
            await anyio.sleep(_SECONDS_PER_TRY)
            is_due = self._is_awaited and self._pending[0] is pending
            if budget.releases != releases or not is_due:
                releases, deadline = budget.releases, time.monotonic() + patience
            if is_due:
                with suppress(ResourceExhausted):
                    pending.meter.claim(size)
                    pending.last_granted = size
                    return True
        return False

    def _meter(self) -> Meter:
        return Meter(self.plan.catalog.limits, self._memory)


def _unused_records(options: StreamOptions, end: End) -> list[Notice]:
    """A warning if a mix stopped by default while some of its sources still had records."""
    is_early = end.source is not None and end.state.epoch < options.start_epoch + options.num_epochs
    if not is_early or "on_exhausted" in options.model_fields_set:
        return []
    message = (
        f"the mix ended because source {quoted(end.source)} ran out, so the others' remaining "
        'records were not read; set on_exhausted to "continue" to read them, or to "stop"'
    )
    return [Notice(code="unused_records", message=message)]
