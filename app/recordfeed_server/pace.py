"""Keeps what clients say of their pace, since the server itself sees only what it has sent."""

import secrets
import time
from collections import OrderedDict
from typing import Any, NamedTuple

from starlette.requests import HTTPConnection

PACE_HEADER = b"recordfeed-pace-key"
_MOST_KEPT = 8192  # keys of the latest streams, open or ended


class _Report(NamedTuple):
    records: int
    rate: float
    received: float
    interval: float  # since the report before it, or since the stream began


class Paces:
    """A response carries a random key, under which its client may report."""

    def __init__(self) -> None:
        self._streams: OrderedDict[str, tuple[int, float]] = OrderedDict()  # id and start, by key
        self._reports: dict[int, _Report] = {}  # by the stream's id

    @staticmethod
    def new_key() -> str:
        return secrets.token_hex(8)

    def expect(self, key: str, stream_id: int) -> None:
        self._streams[key] = stream_id, time.monotonic()
        if len(self._streams) > _MOST_KEPT:
            _, (oldest, _) = self._streams.popitem(last=False)
            self._reports.pop(oldest, None)

    def note(self, key: str, records: int, rate: float) -> None:
        """An unknown key is ignored: a balancer may have brought the report to another replica."""
        if key in self._streams:
            self._streams.move_to_end(key)
            (stream_id, since), now = self._streams[key], time.monotonic()
            since = self._reports[stream_id].received if stream_id in self._reports else since
            self._reports[stream_id] = _Report(records, rate, now, now - since)

    def added_to(self, stream: dict[str, Any]) -> dict[str, Any]:
        """Return a stream's description with `taken`, its client's last report or None."""
        taken = None
        if report := self._reports.get(stream["id"]):
            taken = {
                "records": report.records,
                "rate": report.rate,
                "seconds_ago": round(time.monotonic() - report.received, 3),
                "interval": round(report.interval, 3),
            }
        return stream | {"taken": taken}


def paces_of(connection: HTTPConnection) -> Paces:
    paces: Paces = connection.app.state.paces
    return paces
