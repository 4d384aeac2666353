"""Stands before every route: decides who may ask, and gives every failure the one error shape."""

import hmac
import re
from collections.abc import Callable
from contextlib import closing

from anyio.lowlevel import checkpoint
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recordfeed_engine.core.errors import PermissionDenied, Unauthenticated, quoted, reportable
from recordfeed_engine.engine import Engine
from recordfeed_server.request_memory import MEMORY, RequestMemory
from recordfeed_server.responses import error_response
from recordfeed_server.settings import Settings, is_loopback
from recordfeed_server.startup import Startup

_PUBLIC = re.compile(r"/(|healthz|readyz|docs|openapi\.json|static/.*)")
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d+)?")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        engine: Engine,
        startup: Startup,
        memory: Callable[[], RequestMemory],
    ) -> None:
        self._app = app
        self._engine = engine
        self._startup = startup
        self._memory = memory
        self._token = settings.token and settings.token.get_secret_value().strip().encode()
        self._local_only = not self._token and is_loopback(settings.host)
        self._no_auth = settings.no_auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started = False

        async def send_noting_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        self._startup.begin()
        await checkpoint()  # or a caller in this process that polls would let nothing else run
        scope[MEMORY] = self._memory()
        with closing(scope[MEMORY]):
            try:
                route = scope["path"].removeprefix(scope.get("root_path", ""))
                public = bool(_PUBLIC.fullmatch(route))
                self._check_host(scope, public)
                self._check(Headers(scope=scope), public)
                if not public:
                    await self._startup.wait()
                await self._app(scope, receive, send_noting_start)
            except ClientDisconnect:
                pass
            except Exception as failure:
                error = reportable(failure)
                self._engine.resources.totals.errors[error.code] += 1
                if not started:
                    await error_response(error)(scope, receive, send)

    def _check_host(self, scope: Scope, public: bool) -> None:
        """Under another ASGI server, only the connection tells where it listens."""
        if not self._local_only:
            return
        address, port = scope.get("server") or ("", None)  # a Unix socket has no port
        if port and not is_loopback(address):
            if public or self._no_auth:
                return
            raise PermissionDenied(
                f"anyone who can reach {quoted(address)} could read the data: "
                "set RECORDFEED_TOKEN, or RECORDFEED_NO_AUTH=1"
            )
        host = Headers(scope=scope).get("host", "localhost")
        name = _HOST.fullmatch(host)
        # A page whose own name resolves to loopback would otherwise count as this site.
        if not (name and is_loopback(name[1] or name[2] or "")):
            raise PermissionDenied(
                f"a server without a token answers only to localhost, not to {quoted(host)}; "
                "set RECORDFEED_TOKEN to use other names"
            )

    def _check(self, headers: Headers, public: bool) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        foreign_origin = origin is not None and origin.partition("://")[2].lower() != host.lower()
        # An image or script tag sends no Origin.
        foreign_fetch = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not public
        if foreign_origin or foreign_fetch:
            raise PermissionDenied("requests from another site's pages are refused")
        if self._token and not public:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
            if not matches or scheme.lower() != "bearer":
                raise Unauthenticated("send the server's token as `Authorization: Bearer TOKEN`")
