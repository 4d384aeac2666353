"""Named streams: one queue of batches that many consumers share."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.options.queue import QueueOptions
from pipeline.options.stream import StreamOptions
from pipeline.runtime.errors import (
    Conflict,
    Error,
    NotFound,
    ResourceExhausted,
    Unavailable,
    quoted,
    reportable,
)
from pipeline.runtime.limits import Limits
from pipeline.runtime.memory import Allowance, Budget
from pipeline.streaming.stream import Batch, Stream


@dataclass
class _Pending:
    batch: Batch
    cursor_before: str
    holder: Hashable | None = None
    deadline: float = 0


class NamedStream:
    """Holds each batch from when the stream yields it until it is known to be delivered."""

    def __init__(self, name: str, options: QueueOptions, stream: Stream, budget: Budget) -> None:
        self.name = name
        self.options = options
        self.stream = stream
        self.last_used = time.monotonic()
        self.connections = 0
        self._memory = Allowance(budget, "leased batches")
        self._pending: dict[int, _Pending] = {}  # by index, in order
        self._cursor = stream.cursor()  # before the next batch to be fetched
        self._delivered = self._delivered_records = 0
        self._exhausted = False
        self._failure: Error | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    async def take(
        self, holder: Hashable | None, lease: float, patience: float | None, again: bool = False
    ) -> Batch | None:
        """A batch, or None once all are delivered. Without a holder it counts as delivered now.

        With `again`, a holder gets the batch that it has not acknowledged, if there is one.
        Waiting for other holders' leases raises Unavailable after `patience` seconds.
        """
        give_up = None
        while True:
            self.last_used = now = time.monotonic()
            own = {i: p for i, p in self._pending.items() if holder and p.holder == holder}
            others = {i: p for i, p in self._pending.items() if i not in own}
            for index, pending in (own if own and again else others).items():
                if index in own or pending.holder is None or pending.deadline <= now:
                    pending.holder, pending.deadline = holder, now + lease
                    if holder is None:
                        self.acknowledge(index)
                    return pending.batch
            if self._failure:
                raise self._failure.copy()
            if not self._exhausted:
                self._fetching = self._fetching or asyncio.create_task(self._fetch())
            elif not self._pending:
                return None
            elif patience is not None and now >= (give_up := give_up or now + patience):
                raise Unavailable(
                    "every batch is handed out, but some are leased; ask again", leased=True
                )
            wake = min(
                [give_up or now + (patience or 60), *(each.deadline for each in others.values())]
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), wake - now)

    def acknowledge(self, index: int) -> None:
        """Late or repeated is fine: whoever says so has had the batch."""
        self.last_used = time.monotonic()
        if pending := self._pending.pop(index, None):
            self._delivered += 1
            self._delivered_records += pending.batch.fields["size"]
            self._memory.release(index)
            self._notify()

    def was_handed_out(self, index: int) -> bool:
        if pending := self._pending.get(index):
            return pending.deadline > 0
        return index < self.stream.plan.first_index + self.stream.batches

    def release(self, holder: Hashable) -> None:
        for pending in self._pending.values():
            if pending.holder == holder:
                pending.holder = None
        self._notify()

    def status(self) -> dict[str, Any]:
        now, first = time.monotonic(), next(iter(self._pending.values()), None)
        finished = self._exhausted and not self._pending
        held = sum(
            each.holder is not None and each.deadline > now for each in self._pending.values()
        )
        return {
            "name": self.name,
            "state": "failed" if self._failure else "finished" if finished else "running",
            "batches": self._delivered,
            "records": self._delivered_records,
            "skipped": self.stream.skipped,
            "outstanding": held,
            "cursor": first.cursor_before if first else self._cursor,
            **({"error": self._failure.as_json()} if self._failure else {}),
        }

    def close(self, reason: Error) -> None:
        self._failure = reason
        if self._fetching:
            self._fetching.cancel()
        self.stream.close()
        self._pending.clear()
        self._memory.close()
        self._notify()

    async def _fetch(self) -> None:
        """A task of its own, so that no caller's disconnect can lose what was fetched."""
        try:
            batches = await self.stream.next()
            for batch in batches:
                self._memory.claim(batch.fields["index"], batch.body.nbytes)
                self._pending[batch.fields["index"]] = _Pending(batch, self._cursor)
                self._cursor = batch.fields["cursor"]
            if not batches:
                self._exhausted, self._cursor = True, self.stream.cursor()
        except Error as failure:
            self._failure = reportable(failure)
        if self._exhausted or self._failure:
            self.stream.close()
        self._fetching = None
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class NamedStreams:
    def __init__(
        self,
        open_stream: Callable[[StreamOptions], Awaitable[Stream]],
        budget: Budget,
        limits: Limits,
    ) -> None:
        self._open_stream = open_stream
        self._budget = budget
        self._limits = limits
        self.by_name: dict[str, NamedStream] = {}

    async def create(self, options: QueueOptions) -> tuple[NamedStream, bool]:
        """The stream, and whether it is new."""
        name = options.name or secrets.token_hex(8)
        if name not in self.by_name:
            if len(self.by_name) >= self._limits.max_streams:
                raise ResourceExhausted(
                    f"{len(self.by_name)} named streams exist already (--max-streams)"
                )
            stream = await self._open_stream(options)
            if name not in self.by_name:  # nobody else has made it meanwhile
                self.by_name[name] = NamedStream(name, options, stream, self._budget)
                return self.by_name[name], True
            stream.close()
        existing = self.by_name[name]
        if existing.options.fingerprint() != options.fingerprint():
            raise Conflict(f"the stream {quoted(name)} exists with other options", option="name")
        existing.last_used = time.monotonic()
        return existing, False

    def __getitem__(self, name: str) -> NamedStream:
        if name not in self.by_name:
            raise _gone(name)
        return self.by_name[name]

    def delete(self, name: str) -> None:
        self[name].close(_gone(name))
        del self.by_name[name]

    async def expire_idle(self) -> None:
        idle = self._limits.stream_idle_seconds
        while True:
            await asyncio.sleep(min(idle / 4, 10))
            for name, named in list(self.by_name.items()):
                if not named.connections and time.monotonic() - named.last_used > idle:
                    self.delete(name)


def _gone(name: str) -> NotFound:
    return NotFound(
        f"no stream is named {quoted(name)}: it was never made, was deleted, expired when idle, "
        "or belonged to a server that has since restarted"
    )
