"""Which server to ask, and whether and when to ask again."""

import json
import random
import ssl
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any

from recordfeed._core.refusals import error_of
from recordfeed._core.servers import Server, Servers
from recordfeed._core.steps import Head, Pause, Plan, Progress, ReadRest, Request
from recordfeed._core.wire_json import encode
from recordfeed._errors import Error, Warning

FAILURES = (OSError, Error)

_FIRST_CONTACT_SECONDS = 2
_FULL_SECONDS = 10  # a request that has never had room may be one that cannot fit
_STALLED_INDEX_SECONDS = 30  # the least that an index may take over one large file
_FIRST_PAUSE, _LONGEST_PAUSE, _INDEX_PAUSE = 0.05, 2, 0.25
_LONGEST_RETRY_AFTER = 60
_HEADERS = {
    "Content-Type": "application/json",
    "Accept-Encoding": "identity",
    "Recordfeed-Compact": "1",
}


class Attempts:
    """The attempts at one call or one pass. Each failure moves on to the next server."""

    def __init__(self, servers: Servers, first: int = 0, fail_over: bool = True) -> None:
        self._servers = servers
        self._replicas = servers.replicas if fail_over else servers.replicas[:1]
        self._turn = first
        self._has_succeeded = False
        self._failing_since: float | None = None
        self._failures = 0
        self._progress: float | None = None
        self._knows_of_compiling = self._is_showing_progress = False
        self._retry_after = 0
        self.pace_key: str | None = None
        """Under which the server would like reports of how fast its latest response is taken."""
        self.in_doubt = True
        """Whether `succeeded` has anything to do, so that a batch need not pay for the call."""

    @property
    def server(self) -> Server:
        return self._replicas[self._turn % len(self._replicas)]

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Plan[Head]:
        """Raises one of FAILURES."""
        url, own_headers = self.server
        sent = {**_HEADERS, **own_headers, **(headers or {})}
        if not self._knows_of_compiling:
            sent["Recordfeed-Tell-Compiling"] = "1"
        head: Head = yield Request(method, url, path, sent, None if body is None else encode(body))
        self._servers.reached = True
        self.pace_key = head.headers.get("recordfeed-pace-key")
        if head.status >= 300:
            asked = head.headers.get("retry-after", "")
            self._retry_after = int(asked[:9]) if asked.isdecimal() else 0
            raise error_of(url, head, (yield ReadRest()))
        return head

    def call(
        self, method: str, path: str, body: Any = None, warn: bool = True
    ) -> Plan[dict[str, Any]]:
        """One JSON exchange, tried again while the server is unavailable.

        A call that is made for a stream does not `warn`. The stream itself will, unless its option
        `allow` says that the data is meant to be so.
        """
        while True:
            try:
                yield from self.request(method, path, body)
                text = yield ReadRest()
                break
            except FAILURES as failure:
                if not (yield from self.recover(failure)):
                    raise
        yield from self.succeeded()
        try:
            answer = dict(json.loads(text or b"{}"))
        except (ValueError, TypeError):
            raise Error(f"{self.server.url} did not answer as recordfeed does") from None
        if warn:
            yield from warnings_of(answer.get("warnings") or ())
        return answer

    def succeeded(self) -> Plan[None]:
        if self._is_showing_progress:
            self._is_showing_progress = False
            yield Progress(None)
        self._has_succeeded, self.in_doubt = True, False
        self._failing_since, self._failures, self._progress = None, 0, None

    def recover(self, failure: OSError | Error) -> Plan[bool]:
        """Pause before the next attempt, or give False if the caller should raise the failure.

        The caller raises it because, raised from this frame, the failure would be in a reference
        cycle with the request's body.
        """
        self.in_doubt = True
        asked_pause, self._retry_after = min(self._retry_after, _LONGEST_RETRY_AFTER), 0
        if isinstance(failure, Error):
            if failure.code not in ("unavailable", "resource_exhausted"):
                return False
            if failure.details.get("compiling") and not self._knows_of_compiling:
                self._knows_of_compiling = self._is_showing_progress = True
                yield Progress("compiling its kernels, since this is its first start")
                yield Pause(0)
                return True
            if isinstance(progress := failure.details.get("progress"), int | float):
                return (yield from self._await_index(progress))
        self._failures += 1
        rounds = self._failures // len(self._replicas)
        time_left = self._patience(failure) - self._seconds_failing()
        if isinstance(failure, ssl.SSLCertVerificationError) or (rounds and time_left <= 0):
            if isinstance(failure, Error):
                return False
            how = "lost" if self._servers.reached else "cannot reach"
            where = ", ".join(server.url for server in self._replicas)
            raise Error(f"{how} {where}: {failure}", "unavailable") from failure
        self._turn += 1
        self._progress = None  # another server, or one that has restarted, begins from 0
        pause = min(_FIRST_PAUSE * 2 ** min(rounds, 10), _LONGEST_PAUSE) * bool(rounds)
        # A generator of its own: a reconnection must not disturb the trainer's random state.
        pause *= random.SystemRandom().uniform(0.5, 1)
        if rounds and isinstance(failure, Error) and "status" in failure.details:
            pause = max(pause, min(asked_pause, time_left))  # a proxy's rate limit
        yield Pause(pause)
        return True

    def _await_index(self, progress: float) -> Plan[bool]:
        """Wait on the same server, since another would begin its own, while the index advances."""
        if self._progress is None or progress > self._progress:
            self._progress, self._failing_since, self._failures = progress, None, 0
            self._is_showing_progress = True
            yield Progress("building an index", progress)
        if self._seconds_failing() > max(self._servers.retry_seconds, _STALLED_INDEX_SECONDS):
            return False
        yield Pause(_INDEX_PAUSE)
        return True

    def _seconds_failing(self) -> float:
        now = monotonic()
        if self._failing_since is None:
            self._failing_since = now
        return now - self._failing_since

    def _patience(self, failure: OSError | Error) -> float:
        seconds = self._servers.retry_seconds
        if not self._servers.reached:
            return min(seconds, _FIRST_CONTACT_SECONDS)
        is_full = isinstance(failure, Error) and failure.code == "resource_exhausted"
        return min(seconds, _FULL_SECONDS) if is_full and not self._has_succeeded else seconds


def warnings_of(entries: Iterable[Mapping[str, str]]) -> Plan[None]:
    for entry in entries:
        yield Warning(entry["message"], entry["code"])
