"""The async entry point. Importing this module imports httpx and anyio."""

from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self

from recordfeed._async_link import Links
from recordfeed._async_streams import AsyncQueue, AsyncStream
from recordfeed._core import calls, tables
from recordfeed._core.calls import Pattern, with_pattern
from recordfeed._core.servers import DEFAULT_URL, Servers
from recordfeed._core.steps import Plan, T

P = ParamSpec("P")


def _method(
    call: Callable[Concatenate[Servers, P], Plan[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._links.complete(call(self._links.servers, *args, **kwargs))

    return method


class AsyncClient:
    """`Client` for an event loop, with the same arguments. Closing it closes its streams."""

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        token: str | None = None,
        *,
        retry_seconds: float = 300,
        timeout: float = 600,
        ca_file: str | None = None,
    ) -> None:
        self._links = Links(Servers(url, token, retry_seconds, timeout, ca_file))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._links.aclose()

    def stream(
        self,
        file_pattern: Pattern | None = None,
        *,
        transport: str = "http",
        prefetch: int = 8,
        **options: Any,
    ) -> AsyncStream:
        """As `Client.stream`, but `prefetch` has no effect: only the socket reads ahead."""
        return AsyncStream(self._links, with_pattern(file_pattern, options), transport, prefetch)

    def queue(
        self, name: str, *, transport: str = "http", prefetch: int = 2, **options: Any
    ) -> AsyncQueue:
        """Join the named stream. With stream options, it is made when first awaited or used."""
        return AsyncQueue(self._links, name, transport, prefetch, options)

    files = _method(calls.files)
    schema = _method(calls.schema)
    table = _method(tables.table)
    snapshot = _method(calls.snapshot)
    delete_snapshot = _method(calls.delete_snapshot)
    parse = _method(calls.parse)
    shuffle = _method(calls.shuffle)
