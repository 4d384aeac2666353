"""Runs the application on uvicorn, from the first kernel to the last message."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import threading
import time
from contextlib import suppress
from types import FrameType

import uvicorn

from app.allocator import keep_freed_memory, return_freed_memory
from app.application import Application
from app.protocol import WebSocketProtocol, bounded_protocol
from app.settings import Settings
from pipeline.engine import Engine
from pipeline.native.warmup import prepare_kernels
from pipeline.runtime.errors import Internal

log = logging.getLogger("recordfeed")

# On shutdown: how long /readyz fails at least, how long streams get to send their last message,
# and how long other requests get after that.
_LAME_SECONDS, _LAST_MESSAGE_SECONDS, _GRACE_SECONDS = 0.5, 3, 2
# A peer that has vanished is noticed in about two minutes; one that only pauses is kept.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Server(uvicorn.Server):
    """Listens from construction on, so `url` is known before `run` is called."""

    def __init__(self, settings: Settings) -> None:
        keep_freed_memory()
        self._listener = _listen(settings.host, settings.port)
        self._app = Application(settings)
        self.engine: Engine = self._app.state.engine
        self.ready = threading.Event()
        self._broken = False
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://{host}:{self._listener.getsockname()[1]}"
        super().__init__(
            uvicorn.Config(
                self._app,
                loop="uvloop",
                http=bounded_protocol(settings),
                ws=WebSocketProtocol,
                ws_max_size=settings.max_body_bytes,
                ws_per_message_deflate=False,  # it would cut the speed to a fortieth
                ws_ping_timeout=None,  # a trainer that pauses stops answering pings
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
                timeout_graceful_shutdown=_GRACE_SECONDS + 1,
                log_config=None,
                access_log=False,
                server_header=False,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run([self._listener])
        if self._broken:
            raise Internal("the kernels could not be compiled")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would end by raising SIGTERM again, which skips the removal of temporary files
        and makes an orderly stop look like a failure."""
        if sig == signal.SIGTERM:
            self.should_exit = True
        else:
            super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._upkeep = asyncio.create_task(self._warm_up_and_tidy())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for endless streams for ever, so they are ended first."""
        log.info("shutting down with %d streams open", len(self.engine.streams))
        self._upkeep.cancel()
        self.engine.stop()
        self._app.state.ready.set()
        await asyncio.sleep(_LAME_SECONDS)
        deadline = time.monotonic() + _LAST_MESSAGE_SECONDS
        while self.engine.streams and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        """A handler then ends as if its client had left; cancelled, it would log a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _warm_up_and_tidy(self) -> None:
        try:
            await prepare_kernels()
        except Exception:
            log.exception("the kernels could not be compiled")
            self._broken = self.should_exit = True
            return
        gc.freeze()  # or every full collection would walk the compiler's objects
        self._app.state.ready.set()
        self.ready.set()
        log.info("ready on %s with %d threads", self.url, self.engine.resources.compute.size)
        await return_freed_memory(self.engine)


def _listen(host: str, port: int) -> socket.socket:
    with suppress(ValueError, OSError):  # each client takes a descriptor
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
