"""The two thread pools: one that computes, and one that waits for the disk."""

import asyncio
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


_IDLE_SECONDS = 5
_Call = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Pool:
    """Threads start as they are needed, and end when they have long had nothing to do.

    A hop costs less than an executor's, and a thread that is stuck on a dead disk does not keep
    the process from exiting.
    """

    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self._name = name
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._threads = self._unfinished = self._busiest = 0

    def run(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Cancelling the future abandons the call, so keep each call short."""
        future = asyncio.get_running_loop().create_future()
        self._calls.put((future, function, arguments))
        self._unfinished += 1
        self._busiest = max(self._busiest, self._unfinished)
        if self._threads < min(self._unfinished, self.size):
            self._threads += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            if self._threads == 1:
                future.get_loop().call_later(_IDLE_SECONDS, self._retire_idle_threads)
        return future

    def close(self) -> None:
        self._keep(0)

    def _retire_idle_threads(self) -> None:
        self._keep(self._busiest)
        self._busiest = self._unfinished
        if self._threads:
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire_idle_threads)

    def _keep(self, threads: int) -> None:
        while self._threads > threads:
            self._threads -= 1
            self._calls.put(None)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that an idle thread holds on to nothing."""
        if (call := self._calls.get()) is None:
            return False
        future, function, arguments = call
        result = failure = None
        try:
            if not future.cancelled():
                result = function(*arguments)
        except Exception as error:
            # A future refuses StopIteration, and its waiter would then hang.
            failure = RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(self._finish, future, result, failure)
        del call, future, failure  # a failure refers to this frame, which must not refer back
        return True

    def _finish(self, future: asyncio.Future[Any], result: Any, failure: Exception | None) -> None:
        self._unfinished -= 1
        if not future.cancelled():
            future.set_exception(failure) if failure else future.set_result(result)


def usable_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs that this process may use: its affinity, less what a container's quota denies."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = [cpus or 1]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / level for level in (own, *own.parents)):
            # Version 2 keeps quota and period in one file, version 1 in two.
            files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
            words = [word for file in files if file.exists() for word in file.read_text().split()]
            if words and words[0] not in ("max", "-1"):
                allowed.append(math.ceil(int(words[0]) / int(words[1])))
    return min(allowed)
