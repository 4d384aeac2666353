"""How many batches a pass has."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from recordfeed._core.attempts import Attempts
from recordfeed._core.steps import Plan
from recordfeed._core.wire_json import given_options, plain_option

_CHOOSING = ("file_pattern", "tfds", "split", "where", "compression_type", "bindings")
_SNAPSHOT = ("snapshot", "snapshot_path", "batched")
_UNCOUNTABLE = ("sources", "pack", "batch_by_length")


def count_batches(attempts: Attempts, options: Mapping[str, Any]) -> Plan[int]:
    """Return this rank's batches in one pass, or raise TypeError, as `len` expects, if unknown."""
    number = partial(plain_option, options)
    epochs, limit = number("num_epochs", 0), number("max_batches", 0)
    if not epochs and limit:
        return limit
    if not epochs or "skip" in str(options.get("on_error")).lower():
        raise TypeError("a stream that is endless, or that skips errors, has no length")
    for name in given_options(options, _UNCOUNTABLE):
        raise TypeError(f"with {name}, only an endless stream with max_batches has a length")
    request = given_options(options, _CHOOSING + _SNAPSHOT) | {"count": True}
    has_clips = bool(given_options(options, ("clips",)))
    if has_clips or "rows(" in str(options.get("where")):  # specs say how wide features' rows are
        request |= given_options(options, ("clips", "features", "sequence_features"))
    listing = yield from attempts.call("POST", "/v1/files", request, warn=False)
    batch_size = 1 if listing.get("batched") else number("batch_size", 32)
    shard = listing["files"][number("shard_index", 0) :: max(number("num_shards", 1), 1)]
    step_size = max(batch_size * number("world_size", 1), 1)
    units = sum(file["clips" if has_clips else "records"] for file in shard)
    steps, remainder = divmod(epochs * units, step_size)
    steps += bool(remainder) and not number("drop_remainder", False)
    own = len(range(number("step_offset", 0), steps, max(number("step_stride", 1), 1)))
    return min(own, limit or own)
