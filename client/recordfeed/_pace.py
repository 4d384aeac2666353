"""Tells the server how fast a loop takes its batches, for the browser page to show.

The server knows only what it has sent, and sockets and the prefetch queue hold megabytes of that.
"""

import json
import threading
from contextlib import suppress
from time import monotonic

from recordfeed._core.attempts import Attempts
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Plan, ReadRest
from recordfeed._errors import Error
from recordfeed._link import complete

_FIRST_PAUSE_SECONDS = 1.0


class PaceReporter:
    """Follows one pass. It reports nothing to a server that does not ask, or for a short pass."""

    def __init__(self, servers: Servers, attempts: Attempts) -> None:
        self._servers = servers
        self._attempts = attempts
        self._records = 0
        self._last: tuple[float, int] | None = None  # a time, and the records taken by then
        self._pause = _FIRST_PAUSE_SECONDS
        self._is_sending = False

    def took(self, records: int) -> None:
        """Note that the loop has just been given a batch. It never waits for the network."""
        now = monotonic()
        self._records += records
        since, before = self._last = self._last or (now, self._records)
        if now - since < self._pause or self._is_sending or not self._attempts.pace_key:
            return
        self._last, self._is_sending = (now, self._records), True
        report = {
            "key": self._attempts.pace_key,
            "records": self._records,
            "rate": (self._records - before) / (now - since),
        }
        threading.Thread(target=self._send, args=(report,), name="recordfeed", daemon=True).start()

    def _send(self, report: dict[str, object]) -> None:
        """A report that fails is not worth a retry or a word, so this pass sends no more."""
        with suppress(OSError, Error, ValueError, LookupError):
            answer = json.loads(complete(self._servers, self._exchange(report)))
            self._pause, self._is_sending = float(answer["pause_seconds"]), False

    def _exchange(self, report: dict[str, object]) -> Plan[bytes]:
        turn = self._servers.replicas.index(self._attempts.server)
        yield from Attempts(self._servers, turn).request("POST", "/v1/pace", report)
        answer: bytes = yield ReadRest()
        return answer
