"""Gets options out of a request, from its body or its query string."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from mmap import mmap
from typing import Any, NoReturn, TypeVar

import anyio
from starlette.requests import ClientDisconnect, HTTPConnection, Request

from recordfeed_engine.core.errors import InvalidArgument, reportable
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.tasks import until_cancelled
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Options
from recordfeed_server.allocator import trim_heap
from recordfeed_server.json_text import cost_of, parse_json, without_repeats

Result = TypeVar("Result")
Model = TypeVar("Model", bound=Options)

MEMORY = "recordfeed.memory"  # the key of a request's allowance in its scope
# Requests may go this far past --memory-limit, so that they work when streams have taken it all.
_OVERDRAFT_BYTES = 64 * MIB
_SMALL_BODY = 16 * KIB  # read on the event loop, which is quicker than a hop to a thread
_LARGE_BODY = MIB
_COST = "recordfeed.cost"  # in the scope of a request whose body is not small
_IS_LARGE = "recordfeed.is_large"
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["\]])')


def engine_of(connection: HTTPConnection) -> Engine:
    engine: Engine = connection.app.state.engine
    return engine


def request_allowance(engine: Engine) -> Allowance:
    """For what one request holds: its body, what is read from that, and its response."""
    return Allowance(
        engine.resources.budget,
        "this request",
        remedy="send or ask for less at a time",
        overdraft=_OVERDRAFT_BYTES,
    )


def memory_of(connection: HTTPConnection) -> Allowance:
    memory: Allowance = connection.scope[MEMORY]
    return memory


def require_primary(connection: HTTPConnection) -> None:
    """Named streams and snapshots live on one server. If each replica behind a balancer made its
    own stream of one name, the consumers together would get every record several times."""
    if primary := connection.app.state.settings.primary_elsewhere():
        raise InvalidArgument(
            f"this is one of several replicas; named streams and snapshots are at {primary}",
            primary=primary,
        )


async def on_thread(connection: HTTPConnection, work: Callable[[], Result]) -> Result:
    """Run a request's own work, on other threads than the streams'.

    Large requests take turns on one thread. They hold the GIL, so several at once would make every
    other client wait.
    """
    state = connection.app.state
    turns = state.large_requests if _IS_LARGE in connection.scope else state.small_requests
    return await anyio.to_thread.run_sync(work, limiter=turns)


async def json_from(connection: HTTPConnection, text: bytes | mmap, size: int) -> Any:
    """Parse the first `size` bytes as JSON, charging the request for the memory it takes."""
    limits, memory = engine_of(connection).limits, memory_of(connection)
    if size <= _SMALL_BODY:
        return parse_json(text[:size], limits)
    if size > _LARGE_BODY:
        connection.scope[_IS_LARGE] = True

    def parse() -> Any:
        cost = connection.scope[_COST] = cost_of(text, size)
        memory.claim("body", cost.peak)
        if cost.value > _OVERDRAFT_BYTES:
            trim_heap()  # Python's objects cannot use what streams have freed there
        return parse_json(text[:size], limits)

    memory.claim("body", size)
    return await on_thread(connection, parse)


async def read_json(request: Request) -> Any:
    """Parse the body as JSON whatever its content type, so that a plain `curl -d` works."""
    limits = engine_of(request).limits
    declared = int(request.headers.get("content-length", 0))
    limits.check("max_body_bytes", declared, "bytes in the request's body")
    # It takes memory only as it fills, and unlike growing buffers leaves no holes in the heap.
    with mmap(-1, declared or limits.max_body_bytes) as body:
        async for piece in request.stream():
            size = body.tell() + len(piece)
            limits.check("max_body_bytes", size, "bytes in the request's body")
            if size > _SMALL_BODY:
                memory_of(request).claim("body", size)
            body.write(piece)
        return await json_from(request, body, body.tell())


def read_query(request: Request) -> dict[str, Any]:
    """Values stay text, for their options to read, except for maps and lists."""
    limits = engine_of(request).limits
    return without_repeats(
        [
            (name, parse_json(text, limits, name) if _LOOKS_LIKE_JSON.match(text) else text)
            for name, text in request.query_params.multi_items()
        ]
    )


@dataclass(kw_only=True)
class _ChargedContext(Context):
    memory: Allowance

    def admit(self, size: int) -> None:
        super().admit(size)
        self.memory.claim("declared tensors", self.declared)


def context_of(connection: HTTPConnection) -> Context:
    return _ChargedContext(engine_of(connection).limits, memory=memory_of(connection))


async def validated(model: type[Model], given: Any, connection: HTTPConnection) -> Model:
    """Check the options on a thread, since they may declare large tensors."""
    options = await on_thread(connection, lambda: model.read(given, context_of(connection)))
    if cost := connection.scope.get(_COST):
        memory_of(connection).claim("body", cost.value)  # a stream keeps this much for long
    return options


async def read_options(model: type[Model], request: Request) -> Model:
    """Read the options from the query string and, in a POST, from the body as well."""
    given: Any = read_query(request)
    if request.method == "POST":
        body = await read_json(request)
        given = without_repeats([*given.items(), *body.items()]) if isinstance(body, dict) else body
    return await validated(model, given, request)


async def watched(work: Awaitable[Result], watch: Callable[[], Awaitable[NoReturn]]) -> Result:
    """The work's result, unless `watch` raises first. The failure that comes out is a fresh one,
    which keeps no frame of either alive."""
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(until_cancelled, watch)
            result = await work
            group.cancel_scope.cancel()
        return result
    except ExceptionGroup as failures:
        has_left = failures.subgroup(ClientDisconnect) is not None
        error = None if has_left else reportable(failures.exceptions[0])
    raise error.copy() if error else ClientDisconnect


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Await the work, but cancel it if the client leaves. Starlette would let it run on."""

    async def disconnect() -> NoReturn:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await watched(work, disconnect)
