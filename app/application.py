"""Puts the routes, the guard and the engine together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from app import routes
from app.discovery import modules_of
from app.guard import Guard
from app.responses import json_response
from app.schemas import describe
from app.settings import Settings
from pipeline.engine import Engine
from pipeline.runtime.errors import InvalidArgument, NotFound, quoted


class Application(FastAPI):
    """Routes under /v1 wait until whoever runs it has loaded the kernels and set `state.ready`."""

    def __init__(self, settings: Settings) -> None:
        engine = Engine(
            settings.root,
            settings,
            settings.threads,
            settings.follow_symlinks,
            settings.state_folder(),
        )

        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with engine:
                yield

        super().__init__(
            title="recordfeed",
            version=version("recordfeed"),
            description="TFRecord files as parsed, shuffled batches.",
            lifespan=lifespan,
            redoc_url=None,
            exception_handlers={HTTPException: _no_such_route},
        )
        self.state.engine, self.state.ready = engine, asyncio.Event()
        self.add_middleware(Guard, settings, engine, self.state.ready)
        for module in modules_of(routes).values():
            self.include_router(module.router)

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or describe(self)
        return self.openapi_schema


async def _no_such_route(request: Request, failure: HTTPException) -> Response:
    kind = NotFound if failure.status_code == 404 else InvalidArgument
    error = kind(f"{failure.detail}: {request.method} {quoted(request.scope['path'])}; see /docs")
    return json_response({"error": error.as_json()}, failure.status_code, failure.headers)
