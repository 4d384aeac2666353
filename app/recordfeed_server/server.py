"""Runs the application on uvicorn, from listening to the last message."""

import gc
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import anyio
import uvicorn

from recordfeed_engine.core.workers import Pool
from recordfeed_engine.engine import Engine
from recordfeed_server.allocator import keep_freed_memory, return_freed_memory
from recordfeed_server.application import Application
from recordfeed_server.outlet import MOST_SENDING_THREADS
from recordfeed_server.protocol import BoundedProtocol, WebSocketProtocol
from recordfeed_server.settings import Settings

log = logging.getLogger("recordfeed")

# On shutdown: how long /readyz fails at least, how long streams get to send their last message,
# and how long other requests get after that.
_LAME_SECONDS, _LAST_MESSAGE_SECONDS, _GRACE_SECONDS = 0.5, 3, 2
# A peer that has vanished is noticed in about two minutes; one that only pauses is kept.
# macOS calls the first of these TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_OPEN_MAX = 10240  # macOS has no hard limit on descriptors, but refuses a soft one above this


class Server(uvicorn.Server):
    """Listens from construction on, so `url` is known before `run` is called.

    Given a `listener`, it serves on that socket and opens none of its own.
    """

    def __init__(self, settings: Settings, listener: socket.socket | None = None) -> None:
        keep_freed_memory()
        _allow_many_descriptors()
        self._listener = listener or _listen(settings.host, settings.port)
        self._app = Application(settings)
        self.engine: Engine = self._app.state.engine
        self.ready = threading.Event()
        self._interrupts = 0  # times that Ctrl-C was pressed
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://{host}:{self._listener.getsockname()[1]}"
        self._senders = Pool("send", MOST_SENDING_THREADS)
        http: Any = partial(BoundedProtocol, settings, self._senders)
        websocket: Any = partial(WebSocketProtocol, self.engine, self._senders)
        super().__init__(
            uvicorn.Config(
                self._app,
                loop="uvloop",
                http=http,
                ws=websocket,
                ws_max_size=settings.max_body_bytes,
                ws_per_message_deflate=False,  # it would cut the speed to a fortieth
                ws_ping_timeout=None,  # a trainer that pauses stops answering pings
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
                timeout_graceful_shutdown=_GRACE_SECONDS + 1,
                log_config=None,
                access_log=False,
                proxy_headers=False,  # the guard needs the address that really connected
                server_header=False,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn restores the handler that it found, so this one also covers the exit.
            signal.signal(signal.SIGINT, self.handle_exit)
        super().run([self._listener])
        if self._interrupts:
            raise KeyboardInterrupt

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal begins an orderly stop. A second Ctrl-C hurries it, and a third cuts it off.

        uvicorn's own handler would raise SIGTERM again at the end, which leaves temporary files
        behind, and on a second Ctrl-C would abandon the application in mid-task.
        """
        self.should_exit = True
        self._interrupts += sig == signal.SIGINT
        if self._interrupts > 2:
            os._exit(128 + signal.SIGINT)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._upkeep = self.engine.resources.tasks.start(self._announce_and_tidy)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for endless streams for ever, so they are ended first."""
        log.info("shutting down with %d streams open", len(self.engine.streams))
        self._upkeep.cancel()
        self.engine.stop()
        await self._wait_unless_hurried(_LAME_SECONDS)
        await self._wait_unless_hurried(_LAST_MESSAGE_SECONDS, lambda: not self.engine.streams)
        self.engine.resources.tasks.start(self._drop_connections)
        await super().shutdown(sockets)
        self._senders.close()

    async def _wait_unless_hurried(
        self, seconds: float, until: Callable[[], bool] = lambda: False
    ) -> None:
        with anyio.move_on_after(seconds):
            while self._interrupts < 2 and not until():
                await anyio.sleep(0.05)

    async def _drop_connections(self) -> None:
        """A handler then ends as if its client had left; cancelled, it would log a traceback."""
        await self._wait_unless_hurried(_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _announce_and_tidy(self) -> None:
        gc.freeze()  # or every full collection would walk all that was imported
        self.ready.set()
        log.info("ready on %s with %d threads", self.url, self.engine.resources.compute.size)
        await return_freed_memory(self.engine)


def _allow_many_descriptors() -> None:
    """Each client takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # which matters only to `::`
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
