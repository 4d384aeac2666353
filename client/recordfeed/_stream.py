"""A stream as the trainer sees it: passes over the data, and a position that can be saved."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from recordfeed._batch import Batch
from recordfeed._errors import Error
from recordfeed._json import plain_option
from recordfeed._prefetch import Prefetcher, continuing
from recordfeed._servers import Link, Servers
from recordfeed._transports import check_transport

STATE_VERSION = 1
_SPEC_OPTIONS = ("features", "sequence_features")
_SOURCE_OPTIONS = ("file_pattern", "compression_type", "bindings")
_SNAPSHOT_OPTIONS = ("snapshot", "snapshot_path", "batched")


class Stream:
    """Made by `Client.stream`. Nothing is requested until it is iterated.

    Iterating again goes on from the last batch yielded or, once a pass has finished, with the
    next `num_epochs` epochs.
    """

    def __init__(
        self, servers: Servers, options: Mapping[str, Any], transport: str, prefetch: int
    ) -> None:
        check_transport(transport)
        if prefetch < 1:
            raise Error("prefetch must be at least 1", "invalid_argument")
        self._servers = servers
        self._options = dict(options)
        self._transport = transport
        self._prefetch = prefetch
        self._specs: dict[str, Any] | None = None
        self._start_epoch = self._number("start_epoch", 0)
        self._cursor: str | None = None  # of the last batch yielded in this pass
        self._delivered = 0
        self._just_loaded = False
        self._prefetcher: Prefetcher | None = None
        self.end: dict[str, Any] | None = None
        """Of the last finished pass: `reason`, and its last response's `skipped` and `dropped`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        self.close()
        self._just_loaded = False
        options: dict[str, Any] | None = self._pass_options()
        if options and self._cursor:
            options = continuing(options, self._cursor, self._delivered)
        if options is None:
            self._finish({"reason": "max_batches"})
            return
        link = Link(self._servers, self._number("rank", 0))
        prefetcher = self._prefetcher = Prefetcher(link, self._transport, options, self._prefetch)
        try:
            while self._prefetcher is prefetcher:
                item = prefetcher.get()
                if not isinstance(item, Batch):
                    self._finish(item)
                    return
                self._cursor, self._delivered = item.cursor, self._delivered + 1
                yield item
            raise Error(
                "the stream was closed, moved or iterated anew meanwhile", "invalid_argument"
            )
        finally:
            prefetcher.close()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The batches in one whole pass. The server reads the files once to count them."""
        epochs, limit = self._number("num_epochs", 0), self._number("max_batches", 0)
        if not epochs and limit:
            return limit
        if not epochs or "skip" in str(self._options.get("on_error")).lower():
            raise TypeError("a stream that is endless, or that skips errors, has no length")
        snapshot = {name: self._options.get(name) for name in _SNAPSHOT_OPTIONS}
        listing = self._ask("/v1/files", {"count": True, **snapshot})
        batch_size = 1 if listing.get("batched") else self._number("batch_size", 32)
        shard = listing["files"][
            self._number("shard_index", 0) :: max(self._number("num_shards", 1), 1)
        ]
        step_size = max(batch_size * self._number("world_size", 1), 1)
        steps, remainder = divmod(epochs * sum(file["records"] for file in shard), step_size)
        steps += bool(remainder) and not self._number("drop_remainder", False)
        own = len(
            range(self._number("step_offset", 0), steps, max(self._number("step_stride", 1), 1))
        )
        return min(own, limit or own)

    def close(self) -> None:
        """Drop the connection. The position stays, so the stream can be iterated again."""
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        if not (self._just_loaded and epoch == self._start_epoch):
            self.close()
            self._begin_pass(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """JSON-safe, as of the last batch yielded. It fits any rank, batch size and world size."""
        return {
            "version": STATE_VERSION,
            "start_epoch": self._start_epoch,
            "cursor": self._cursor,
            "batches": self._delivered,
            "specs": copy.deepcopy(self._specs),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        kinds = {"start_epoch": int, "cursor": str | None, "batches": int, "specs": dict | None}
        if not isinstance(state, Mapping) or "version" not in state:
            raise Error("this is not the saved state of a stream", "invalid_argument")
        if state["version"] != STATE_VERSION:
            message = f"the state has version {state['version']}; this client reads {STATE_VERSION}"
            raise Error(message, "conflict")
        for name, kind in kinds.items():
            if name not in state or not isinstance(state[name], kind):
                raise Error(f"the saved state has no valid {name!r}", "invalid_argument")
        self.close()
        if state["cursor"] or state["start_epoch"] != self._start_epoch:
            self._begin_pass(state["start_epoch"])
        self._cursor, self._delivered = state["cursor"], state["batches"]
        self._specs = copy.deepcopy(state["specs"])
        self._just_loaded = True

    def _number(self, name: str, default: int) -> int:
        return plain_option(self._options, name, default)

    def _begin_pass(self, epoch: int) -> None:
        if epoch != self._start_epoch:
            self._options.pop("cursor", None)  # it was for the first pass only
        self._start_epoch, self._cursor, self._delivered = epoch, None, 0

    def _finish(self, end: Mapping[str, str]) -> None:
        counts = {name: int(end[name]) for name in ("skipped", "dropped") if name in end}
        self.end = {"reason": end["reason"], **counts}
        if epochs := self._number("num_epochs", 0):
            self._begin_pass(self._start_epoch + epochs)
        else:
            self._delivered = 0

    def _ask(self, path: str, more: Mapping[str, Any]) -> Any:
        source = {name: self._options.get(name) for name in _SOURCE_OPTIONS}
        return Link(self._servers, self._number("rank", 0)).call("POST", path, source | dict(more))

    def _pass_options(self) -> dict[str, Any]:
        """Inference is settled once and kept in the state, so that later passes cannot differ."""
        given = {name: self._options.get(name) for name in _SPEC_OPTIONS}
        inferred = {}
        asked = any(specs and not isinstance(specs, Mapping) for specs in given.values())
        if asked and self._options.get("file_pattern") is not None:
            if self._specs is None:
                schema = self._ask("/v1/schema", given)
                self._specs = {name: schema[name] for name in _SPEC_OPTIONS}
            inferred = {
                name: self._specs.get(name)
                for name, specs in given.items()
                if not (specs and isinstance(specs, Mapping))
            }
        return (
            self._options | inferred | {"start_epoch": self._start_epoch, "format": "safetensors"}
        )
