"""Loads the kernels when the application is first needed, since not every host runs a lifespan."""

import logging

import anyio

from recordfeed_engine.core.errors import Error, Internal, Unavailable
from recordfeed_engine.core.warmup import prepare_kernels
from recordfeed_engine.engine import Engine

log = logging.getLogger("recordfeed")


class Startup:
    def __init__(self, engine: Engine) -> None:
        self._tasks = engine.resources.tasks
        self._work: anyio.CancelScope | None = None
        self._over = anyio.Event()
        self.obstacle: Error | None = Unavailable("the kernels are still being compiled")

    def begin(self) -> None:
        self._work = self._work or self._tasks.start(self._run)

    async def wait(self) -> None:
        """Raises if the kernels will never be ready."""
        if not self._over.is_set():
            await self._over.wait()
        if self.obstacle:
            raise self.obstacle.copy()

    def give_up(self) -> None:
        if self._work and not self._over.is_set():
            self._work.cancel()
            self.obstacle = Unavailable("the server is shutting down")
            self._over.set()

    async def _run(self) -> None:
        try:
            await prepare_kernels()
            self.obstacle = None
        except Exception:
            log.exception("the kernels could not be compiled")
            self.obstacle = Internal("the kernels could not be compiled")
        self._over.set()
