"""Stands before every route: decides who may ask, and gives every failure the one error shape."""

import hmac
import logging
import os
import re
from contextlib import closing

from anyio.lowlevel import checkpoint
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recordfeed_engine.core.errors import (
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    quoted,
    reportable,
)
from recordfeed_engine.engine import Engine
from recordfeed_server.accounts import Accounts, can_tell_accounts
from recordfeed_server.requests import MEMORY, request_allowance
from recordfeed_server.responses import error_response
from recordfeed_server.sending import DIRECT
from recordfeed_server.settings import Settings, is_loopback

log = logging.getLogger("recordfeed")

_PUBLIC = re.compile(r"/(|healthz|readyz|docs|openapi\.json|static/.*)")
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d+)?")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, engine: Engine) -> None:
        self._app = app
        self._engine = engine
        self._token = settings.token and os.fsencode(settings.token.get_secret_value().strip())
        self._local_only = not self._token and is_loopback(settings.host)
        self._no_auth = settings.no_auth
        owner_only = not (self._token or self._no_auth)
        self._accounts = Accounts() if owner_only and can_tell_accounts() else None
        if owner_only and not self._accounts:
            log.warning(
                "this system does not tell whose a connection is, so every account on it can "
                "read the data; set RECORDFEED_TOKEN to prevent that"
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started = False

        async def send_noting_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        await checkpoint()  # or a caller in this process that polls would let nothing else run
        scope[MEMORY] = request_allowance(self._engine)
        with closing(scope[MEMORY]):
            try:
                route = scope["path"].removeprefix(scope.get("root_path", ""))
                public = bool(_PUBLIC.fullmatch(route))
                self._check_host(scope, public)
                _check_site(Headers(scope=scope), public)
                if not public:
                    self._authenticate(scope)
                    _tell_of_compiling(scope)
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

    def _authenticate(self, scope: Scope) -> None:
        if self._token:
            # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
            header = Headers(scope=scope).get("authorization", "").encode("latin-1")
            scheme, _, given = header.partition(b" ")
            if not hmac.compare_digest(given.strip(), self._token) or scheme.lower() != b"bearer":
                raise Unauthenticated("send the server's token as `Authorization: Bearer TOKEN`")
        elif self._accounts and not _comes_from_owner(scope, self._accounts):
            raise Unauthenticated(
                "a server without a token answers only to the account that started it, and to "
                "root; to admit others, start it with RECORDFEED_TOKEN or --no-auth"
            )


def _comes_from_owner(scope: Scope, accounts: Accounts) -> bool:
    client, server = scope.get("client"), scope.get("server")
    if DIRECT not in scope.get("state", {}):  # under another ASGI server
        if not (server and server[1] and accounts.is_listening(server)):
            return True  # the caller is in this process, or on a Unix socket
        if "x-forwarded-for" in Headers(scope=scope):
            return False  # that server has put the header's address in place of the real one
    return bool(client and server and accounts.is_owner_or_root(client, server))


def _tell_of_compiling(scope: Scope) -> None:
    """A caller that asks is told why it will wait, and then sends its request without asking."""
    if scope["app"].state.is_compiling and "recordfeed-tell-compiling" in Headers(scope=scope):
        raise Unavailable("the kernels are being compiled; ask again to wait", compiling=True)


def _check_site(headers: Headers, public: bool) -> None:
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    foreign_origin = origin is not None and origin.partition("://")[2].lower() != host.lower()
    # An image or script tag sends no Origin.
    foreign_fetch = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not public
    if foreign_origin or foreign_fetch:
        raise PermissionDenied("requests from another site's pages are refused")
