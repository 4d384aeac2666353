"""What the server is doing and has done, for metrics, logs and the browser page."""

import time
from collections import Counter
from dataclasses import dataclass, field


class Stopwatch:
    """Adds up the time spent inside `with`, the current stay included."""

    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._since = time.monotonic()

    def stop(self) -> None:
        self._total, self._since = self.seconds, None

    @property
    def seconds(self) -> float:
        return self._total + (0 if self._since is None else time.monotonic() - self._since)


@dataclass
class Totals:
    """Counts since the server started. Only the event loop's thread changes them."""

    records: int = 0
    batches: int = 0
    skipped: int = 0
    bytes_read: int = 0
    bytes_sent: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    # Of streams that have ended; an open stream reports its own.
    waited: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("storage", "parsing", "client"), 0.0)
    )
