"""Where a stream is: its passes over the data, and a state that can be saved."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from recordfeed._batch import Batch
from recordfeed._core import specs
from recordfeed._core.attempts import Attempts
from recordfeed._core.length import count_batches
from recordfeed._core.receiving import continuing, receive_pass
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Plan
from recordfeed._core.transports import check_transport
from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error
from recordfeed._notices import allowed_codes
from recordfeed._ranks import Place, with_ranks

STATE_VERSION = 1
_STATE_FIELDS = {"start_epoch": int, "cursor": str | None, "batches": int, "specs": dict | None}
_END_COUNTS = ("skipped", "dropped", "too_long", "truncated")


class Position:
    """The part of a stream that needs no connection, shared by the blocking and async streams.

    A pass is one loop over the stream: `num_epochs` epochs, or `max_batches` batches.
    """

    _find_place: ClassVar[Callable[[], Place] | None] = None
    """Gives the default `rank` and `world_size`. Importing `recordfeed.jax` sets it."""

    def __init__(
        self,
        servers: Servers,
        options: Mapping[str, Any],
        transport: str = "http",
        prefetch: int = 8,
    ) -> None:
        check_transport(transport)
        if prefetch < 1:
            raise Error("prefetch must be at least 1", "invalid_argument")
        self._options = dict(options)
        if (retry_seconds := self._options.pop("retry_seconds", None)) is not None:
            servers = copy.copy(servers)
            servers.retry_seconds = retry_seconds
        self._servers = servers
        self._transport = transport
        self._prefetch = prefetch
        self._specs: dict[str, Any] | None = None
        self._inferred_for: dict[str, Any] | None = None
        self._start_epoch = self._number("start_epoch", 0)
        self._cursor: str | None = None  # of the last batch yielded in this pass
        self._edition = ""
        self._delivered = 0
        self._just_loaded = False
        self._warned = allowed_codes(options)
        self.end: dict[str, Any] | None = None
        """How the last pass ended: its `reason`, and the counts of its last response."""

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        if not (self._just_loaded and epoch == self._start_epoch):
            self._interrupt()
            self._begin_pass(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """JSON-safe, as of the last batch yielded. It fits any rank, batch size and world size."""
        return {
            "version": STATE_VERSION,
            "start_epoch": self._start_epoch,
            "cursor": self._cursor,
            "batches": self._delivered,
            "specs": copy.deepcopy(self._specs),
            "inferred_for": copy.deepcopy(self._inferred_for),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "version" not in state:
            raise Error("this is not the saved state of a stream", "invalid_argument")
        if state["version"] != STATE_VERSION:
            message = f"the state has version {state['version']}; this client reads {STATE_VERSION}"
            raise Error(message, "conflict")
        for name, kind in _STATE_FIELDS.items():
            if name not in state or not isinstance(state[name], kind):
                raise Error(f"the saved state has no valid {name!r}", "invalid_argument")
        self._interrupt()
        if state["cursor"] or state["start_epoch"] != self._start_epoch:
            self._begin_pass(state["start_epoch"])
        self._cursor, self._edition, self._delivered = state["cursor"], "", state["batches"]
        self._specs = copy.deepcopy(state["specs"])
        self._inferred_for = copy.deepcopy(state.get("inferred_for"))
        self._just_loaded = True

    def _interrupt(self) -> None:
        """End the iteration that is under way, if there is one."""

    def _number(self, name: str, default: int) -> int:
        return plain_option(self._options, name, default)

    def _ranked_options(self) -> dict[str, Any]:
        find_place = Position._find_place
        return with_ranks(self._options, find_place) if find_place else self._options

    def _attempts(self) -> Attempts:
        return Attempts(self._servers, plain_option(self._ranked_options(), "rank", 0))

    def _count(self) -> Plan[int]:
        return count_batches(self._attempts(), self._ranked_options())

    def _settled_options(self) -> Plan[dict[str, Any]]:
        """Return the options to send, inferring the feature specs first if that is still needed."""
        options = self._ranked_options()
        if request := specs.request_of(options):
            if not specs.answers(self._specs, self._inferred_for, request):
                self._specs = yield from specs.infer(self._attempts(), options, self._specs)
            self._inferred_for = request
            options = specs.with_specs(options, self._specs or {})
        return options | {"start_epoch": self._start_epoch, "format": "safetensors", "_edition": ""}

    def _rest_of_pass(
        self, options: Mapping[str, Any], attempts: Attempts | None = None
    ) -> Plan[Mapping[str, str]]:
        """The plan never touches the position, so it may run ahead on another thread."""
        self._just_loaded = False
        rest: Mapping[str, Any] | None = options
        if self._cursor:
            rest = continuing(options, self._cursor, self._edition, self._delivered)
        return receive_pass(attempts or self._attempts(), self._transport, rest)

    def _pass_by(self, batch: Batch) -> None:
        """Move the position to just after this batch, which the loop is about to receive."""
        self._cursor, self._edition = batch.cursor, batch._edition
        self._delivered += 1

    def _begin_pass(self, epoch: int) -> None:
        if epoch != self._start_epoch:
            self._options.pop("cursor", None)  # it was for the first pass only
        self._start_epoch, self._cursor, self._edition, self._delivered = epoch, None, "", 0

    def _finish(self, end: Mapping[str, str]) -> None:
        names = {name: end[name] for name in ("reason", "source") if name in end}
        self.end = names | {name: int(end[name]) for name in _END_COUNTS if name in end}
        if epochs := self._number("num_epochs", 0):
            self._begin_pass(self._start_epoch + epochs)
        else:
            self._edition, self._delivered = "", 0


def interrupted() -> Error:
    return Error("the stream was closed, moved or iterated anew meanwhile", "invalid_argument")
