"""What the server is doing and has done, for metrics, logs and the browser page."""

from collections import Counter
from dataclasses import dataclass, field

CAUSES = ("storage", "parsing", "client")  # what a stream can be waiting for


@dataclass
class Totals:
    """Counts since the server started. Only the event loop's thread changes them."""

    records: int = 0
    batches: int = 0
    skipped: int = 0
    bytes_read: int = 0
    bytes_sent: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    waited: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
