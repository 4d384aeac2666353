"""Gets options out of a request, from its body or its query string."""

import asyncio
import json
import re
import sys
from collections import Counter
from collections.abc import Awaitable
from itertools import chain
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, HTTPConnection, Request

from pipeline.engine import Engine
from pipeline.options.base import Options
from pipeline.runtime.errors import InvalidArgument, quoted
from pipeline.runtime.limits import KIB, Limits

Result = TypeVar("Result")
Model = TypeVar("Model", bound=Options)

_SMALL_BODY = 16 * KIB  # read on the event loop, which is quicker than a hop to a thread
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["\]])')


def engine_of(connection: HTTPConnection) -> Engine:
    engine: Engine = connection.app.state.engine
    return engine


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidArgument(f"{quoted(name)} is given twice")
    return members


def parse_json(text: bytes | str, limits: Limits, name: str | None = None) -> Any:
    """A request's JSON or, given a name, the value of that one option."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        limits.check("max_json_depth", sys.getrecursionlimit(), "levels of nesting, about")
    except ValueError as error:
        raise InvalidArgument(f"{name or 'the request'} is not JSON: {error}") from None
    is_object = name is None and isinstance(value, dict)
    for option, content in (value if is_object else {name or "the request": value}).items():
        _check_value(option, content, int(is_object), limits)
    return value


def _check_value(option: str, value: Any, depth: int, limits: Limits) -> None:
    level = [option, value]
    while level:
        # Half a surrogate pair is no text, except that it spells a file name's stray byte.
        errors = "surrogateescape" if option == "file_pattern" else "strict"
        try:
            "".join([each for each in level if type(each) is str]).encode(errors=errors)
        except UnicodeError:
            raise InvalidArgument(
                f"{quoted(option)} holds text that is not valid Unicode"
            ) from None
        if level := [each for each in level if type(each) is list or type(each) is dict]:
            limits.check("max_json_depth", depth := depth + 1, "levels of nesting, at least")
        values = [each.values() for each in level if type(each) is dict]
        level = list(chain.from_iterable(level + values))


async def read_json(request: Request) -> Any:
    """Whatever the content type says, so that a plain `curl -d` works."""
    engine, body = engine_of(request), bytearray()
    declared = int(request.headers.get("content-length", 0))
    engine.limits.check("max_body_bytes", declared, "bytes in the request's body")
    async for piece in request.stream():
        body += piece
        engine.limits.check("max_body_bytes", len(body), "bytes in the request's body")
    if len(body) <= _SMALL_BODY:
        return parse_json(bytes(body), engine.limits)
    return await engine.resources.compute.run(parse_json, bytes(body), engine.limits)


def read_query(request: Request) -> dict[str, Any]:
    """Values stay text, for their options to read, except for maps and lists."""
    limits = engine_of(request).limits
    return _without_repeats(
        [
            (name, parse_json(text, limits, name) if _LOOKS_LIKE_JSON.match(text) else text)
            for name, text in request.query_params.multi_items()
        ]
    )


async def validated(model: type[Model], given: Any, engine: Engine) -> Model:
    """On a thread, since options may declare large tensors."""
    return await engine.resources.compute.run(model.read, given, engine.limits)


async def read_options(model: type[Model], request: Request) -> Model:
    """From the query string and, in a POST, from the body as well."""
    given: Any = read_query(request)
    if request.method == "POST":
        body = await read_json(request)
        given = (
            _without_repeats([*given.items(), *body.items()]) if isinstance(body, dict) else body
        )
    return await validated(model, given, engine_of(request))


async def first_of(work: Awaitable[Result], watcher: Awaitable[object]) -> Result:
    """The work's result. If the watcher ends first, it means that the client has left."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(watcher)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            watching.result()
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
        del work, watcher, working, watching  # their errors refer to this frame


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Starlette lets a handler run on after its client has gone; this does not."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return await first_of(work, disconnect())
