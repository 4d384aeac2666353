"""The blocking entry point."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from recordfeed._core import calls, tables
from recordfeed._core.calls import Pattern, with_pattern
from recordfeed._core.servers import DEFAULT_URL, Servers
from recordfeed._core.steps import Plan, T
from recordfeed._link import complete
from recordfeed._queue import Queue
from recordfeed._stream import Stream

P = ParamSpec("P")


def _method(
    call: Callable[Concatenate[Servers, P], Plan[T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(self._servers, call(self._servers, *args, **kwargs))

    return method


class Client:
    """Talks to one server, or to several that hold the same files.

    With several, ranks are spread over them and a stream moves on when its server fails.
    `token` defaults to RECORDFEED_TOKEN. A lost server is tried for `retry_seconds`, and one
    that is silent for `timeout` seconds counts as lost. `ca_file` is a certificate to trust.
    """

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        token: str | None = None,
        *,
        retry_seconds: float = 300,
        timeout: float = 600,
        ca_file: str | None = None,
    ) -> None:
        self._servers = Servers(url, token, retry_seconds, timeout, ca_file)

    def stream(
        self,
        file_pattern: Pattern | None = None,
        *,
        transport: str = "http",
        prefetch: int = 8,
        **options: Any,
    ) -> Stream:
        """Batches, by the server's stream options. `transport` is `http` or `ws`."""
        return Stream(self._servers, with_pattern(file_pattern, options), transport, prefetch)

    def queue(
        self, name: str, *, transport: str = "http", prefetch: int = 2, **options: Any
    ) -> Queue:
        """Join the named stream. With stream options, it is made now unless it exists."""
        queue = Queue(self._servers, name, transport, prefetch)
        complete(self._servers, queue._create(options), queue._warned)
        return queue

    files = _method(calls.files)
    schema = _method(calls.schema)
    table = _method(tables.table)
    snapshot = _method(calls.snapshot)
    delete_snapshot = _method(calls.delete_snapshot)
    parse = _method(calls.parse)
    shuffle = _method(calls.shuffle)
