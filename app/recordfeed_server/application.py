"""Puts the routes, the guard and the engine together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import anyio
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Match

from recordfeed_engine.core.errors import InvalidArgument, NotFound, quoted
from recordfeed_engine.core.kernel_cache import kernels_are_cached
from recordfeed_engine.core.warmup import prepare_kernels
from recordfeed_engine.engine import Engine
from recordfeed_server import routes
from recordfeed_server.discovery import modules_of
from recordfeed_server.guard import Guard
from recordfeed_server.pace import Paces
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import describe
from recordfeed_server.settings import Settings

_SECONDS_FOR_AN_INDEX = 3  # after which a request is told how far it is, and to ask again


class Application(FastAPI):
    """For any ASGI server, as in `uvicorn --factory recordfeed_server.application:Application`.

    Without `settings` it reads the `RECORDFEED_` variables.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        settings.protect_state()
        engine = Engine(
            settings.root,
            settings,
            settings.threads,
            settings.follow_symlinks,
            settings.state_folder(),
            settings.index_folder(),
            _SECONDS_FOR_AN_INDEX,
        )

        async def compile_ahead() -> None:
            self.state.is_compiling = not kernels_are_cached()
            try:
                await prepare_kernels(engine.resources.compute.size)
            finally:
                self.state.is_compiling = False

        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with engine:
                engine.resources.tasks.start(compile_ahead)
                yield

        super().__init__(
            title="recordfeed",
            version=version("recordfeed"),
            description="TFRecord files as parsed, shuffled batches.",
            lifespan=lifespan,
            docs_url=None,  # that one needs a CDN
            redoc_url=None,
            exception_handlers={HTTPException: _no_such_route},
        )
        self.state.engine = engine
        self.state.settings = settings
        self.state.is_compiling = False
        self.state.paces = Paces()
        self.state.large_requests = anyio.CapacityLimiter(1)
        self.state.small_requests = anyio.CapacityLimiter(engine.resources.compute.size + 2)
        self.add_middleware(Guard, settings, engine)
        for module in modules_of(routes).values():
            self.include_router(module.router)

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or describe(self)
        return self.openapi_schema


async def _no_such_route(request: Request, failure: HTTPException) -> Response:
    kind = NotFound if failure.status_code == 404 else InvalidArgument
    error = kind(f"{failure.detail}: {request.method} {quoted(request.scope['path'])}; see /docs")
    headers = None if kind is NotFound else {"Allow": ", ".join(_methods_for(request))}
    return json_response({"error": error.as_json()}, failure.status_code, headers)


def _methods_for(request: Request) -> list[str]:
    """Starlette would name only those of the first route that has the request's path."""
    return [
        method
        for method in ("GET", "HEAD", "POST", "DELETE")
        for route in request.app.routes
        if route.matches({**request.scope, "method": method})[0] is Match.FULL
    ]
