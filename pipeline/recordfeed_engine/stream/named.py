"""Named streams: one queue of batches that many consumers share."""

import math
import secrets
from collections.abc import Awaitable, Hashable
from time import monotonic
from typing import Any, Protocol

import anyio

from recordfeed_engine.core.errors import (
    Conflict,
    Error,
    NotFound,
    ResourceExhausted,
    Unavailable,
    quoted,
    reportable,
)
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import Signal
from recordfeed_engine.options.queue import QueueOptions
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.leases import Leases
from recordfeed_engine.stream.stream import Batch, Stream


class OpenStream(Protocol):
    def __call__(self, options: StreamOptions, *, name: str) -> Awaitable[Stream]: ...


class NamedStream:
    """Fetches batches as consumers ask for them, and goes on from its cursor after a setback."""

    def __init__(
        self,
        name: str,
        options: QueueOptions,
        stream: Stream,
        open_stream: OpenStream,
        resources: Resources,
    ) -> None:
        self.name = name
        self.options = options
        self._id = secrets.token_hex(8)  # tells it from streams of this name on other servers
        self.last_used = monotonic()
        self.connections = 0
        self._open_stream = open_stream
        self._tasks = resources.tasks
        self._leases = Leases(resources.budget)
        self._stream: Stream | None = stream  # none after a failure, or the end
        self._fetching: anyio.CancelScope | None = None
        self._changed = Signal()
        # Just before the next batch to be fetched.
        self._first_index = self._next_index = stream.plan.first_index
        self._cursor = stream.cursor()
        self._edition = stream.plan.edition  # stands for its files, and their versions
        self._skipped = self._skipped_by_earlier_streams = 0
        self._end: dict[str, Any] | None = None
        self._setback: Error | None = None  # may pass, so only one caller is told
        self._failure: Error | None = None  # every caller is told
        self._closed = False

    async def take(
        self, holder: Hashable, seconds: float, patience: float = math.inf, again: bool = False
    ) -> Batch | None:
        """Leases a batch to `holder` for so many seconds. None once all are delivered.

        With `again`, a holder gets the batch that it has not acknowledged, if there is one.
        Waiting for others' leases to run out raises Unavailable after `patience` seconds.
        """
        give_up = math.inf
        while True:
            self.last_used = now = monotonic()
            if batch := self._leases.grant(holder, now, seconds, again):
                return batch
            self._raise_any_failure()
            wake = self._leases.next_expiry(holder)
            if self._end is None:
                self._fetching = self._fetching or self._tasks.start(self._fetch)
            elif not self._leases:
                return None
            elif wake < math.inf:  # an endless lease is settled as soon as its batch is rendered
                give_up = min(give_up, now + patience)
                wake = min(wake, give_up)
                if now >= give_up:
                    message = "every batch is handed out, but some are leased; ask again"
                    raise Unavailable(message, leased=True)
            with anyio.move_on_after(wake - now):
                await self._changed.wait()

    def acknowledge(self, index: int) -> None:
        """Count the batch as delivered. This may come late, or more than once."""
        self.last_used = monotonic()
        self._leases.settle(index)
        self._changed.notify()

    def was_handed_out(self, index: int) -> bool:
        return index < self._next_index and not self._leases.is_new(index)

    def release(self, holder: Hashable) -> None:
        """Free the batches that this holder has not acknowledged, so that others can take them."""
        self._leases.release(holder)
        self._changed.notify()

    def check_options(self, options: QueueOptions) -> None:
        if options.fingerprint() != self.options.fingerprint():
            message = f"the stream {quoted(self.name)} exists with other options"
            raise Conflict(message, option="name")

    def check_files(self, fresh: Stream) -> None:
        """Whoever asks for the files that are there now must not be given the earlier ones."""
        if fresh.plan.edition != self._edition:
            raise Conflict(
                f"the stream {quoted(self.name)} was made before files were added, removed or "
                "changed. To read today's files, delete it or choose another name; to join it "
                "as it is, give its name alone",
                option="name",
            )

    def revive(self) -> None:
        """Forget any failure, so that the next request tries again from the cursor."""
        self.last_used = monotonic()
        if not self._closed:
            self._setback = self._failure = None

    def end_fields(self, holder: Hashable) -> dict[str, Any]:
        """The fields of the `end` message, for a holder to which `take` has returned None."""
        assert self._end is not None
        return self._end | self._leases.news_for(holder)

    def status(self) -> dict[str, Any]:
        leases = self._leases
        finished = self._end is not None and not leases
        return {
            "name": self.name,
            "id": self._id,
            "state": "failed" if self._failure else "finished" if finished else "running",
            "batches": leases.delivered,
            "records": leases.delivered_records,
            "skipped": self._skipped,
            "outstanding": leases.outstanding(monotonic()),
            "cursor": leases.cursor() or self._cursor,
            **({"warnings": leases.warnings} if leases.warnings else {}),
            **({"error": self._failure.as_json()} if self._failure else {}),
        }

    def close(self, reason: Error) -> None:
        self._failure, self._closed = reason, True
        if self._fetching:
            self._fetching.cancel()
        self._close_stream()
        self._cursor = self._leases.cursor() or self._cursor
        self._leases.close()
        self._changed.notify()

    def _raise_any_failure(self) -> None:
        error, self._setback = self._failure or self._setback, None
        if error:
            raise error.copy()

    async def _fetch(self) -> None:
        """Runs as a task of its own, so that no caller's disconnect can lose what was fetched."""
        try:
            stream = self._stream = self._stream or await self._reopen()
            batches = await stream.next()
            for batch in batches:
                self._keep(batch)
            if not batches:
                self._end = self._as_of_the_whole(stream.end_fields())
                self._cursor, self._skipped = self._end["cursor"], self._end["skipped"]
                self._close_stream()
        except Exception as failure:
            self._close_stream()
            error = reportable(failure)
            if isinstance(error, Unavailable | ResourceExhausted):
                self._setback = error
            else:
                self._failure = error
        self._fetching = None
        self._changed.notify()

    async def _reopen(self) -> Stream:
        most = self.options.max_batches
        left = most and most - (self._next_index - self._first_index)
        self._skipped_by_earlier_streams = self._skipped
        resumed = {"cursor": self._cursor, "max_batches": left, "edition": self._edition}
        return await self._open_stream(self.options.model_copy(update=resumed), name=self.name)

    def _keep(self, batch: Batch) -> None:
        fields = self._as_of_the_whole(batch.fields)
        if self.options.edition is None:
            del fields["edition"]
        self._leases.add(Batch(fields, batch.body), self._cursor)
        self._next_index = fields["index"] + 1
        self._cursor, self._skipped = fields["cursor"], fields["skipped"]

    def _as_of_the_whole(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Skips count from the named stream's start, and warnings are kept for every consumer."""
        fields = fields | {"skipped": self._skipped_by_earlier_streams + fields["skipped"]}
        self._leases.warn(fields.pop("warnings", []))
        return fields

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None


class NamedStreams:
    def __init__(self, open_stream: OpenStream, resources: Resources, limits: Limits) -> None:
        self._open_stream = open_stream
        self._resources = resources
        self._limits = limits
        self._expiring: anyio.CancelScope | None = None
        self.by_name: dict[str, NamedStream] = {}

    async def create(self, options: QueueOptions) -> tuple[NamedStream, bool]:
        """Return the stream of that name, and whether this call made it."""
        name = options.name or secrets.token_hex(8)
        if existing := self.by_name.get(name):
            existing.check_options(options)
        elif len(self.by_name) >= self._limits.max_streams:
            raise ResourceExhausted(
                f"{len(self.by_name)} named streams exist already (--max-streams)"
            )
        # Opened for an existing name too, to learn which files the options match now.
        stream = await self._open_stream(
            options.model_copy(update={"edition": options.edition or ""}), name=name
        )
        if existing := self.by_name.get(name):  # another caller may have made it meanwhile
            stream.close()
            existing.check_options(options)
            existing.check_files(stream)
            existing.revive()
            return existing, False
        named = NamedStream(name, options, stream, self._open_stream, self._resources)
        self.by_name[name] = named
        self._expiring = self._expiring or self._resources.tasks.start(self._keep_expiring)
        return named, True

    def __getitem__(self, name: str) -> NamedStream:
        if name not in self.by_name:
            raise _gone(name)
        return self.by_name[name]

    def delete(self, name: str) -> None:
        self[name].close(_gone(name))
        del self.by_name[name]

    def expire_idle(self) -> None:
        since = monotonic() - self._limits.stream_idle_seconds
        for name, named in list(self.by_name.items()):
            if not named.connections and named.last_used < since:
                self.delete(name)

    async def _keep_expiring(self) -> None:
        while self.by_name:
            await anyio.sleep(min(self._limits.stream_idle_seconds / 4, 10))
            self.expire_idle()
        self._expiring = None


def _gone(name: str) -> NotFound:
    return NotFound(
        f"no stream is named {quoted(name)}: it was never made, was deleted, expired when idle, "
        "or belonged to a server that has since restarted"
    )
