"""Thread pools, and the sharing of one heavy call among a pool's threads."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_IDLE_SECONDS = 5
_LIGHT_SECONDS = 0.02
_this_thread = threading.local()


class Usage:
    """The CPU time that one request or stream has had in the pools, with all of its tasks.

    It is counted only while it is light. Reading a thread's clock is a system call, at which Linux
    often switches to another thread, while this one holds the GIL.
    """

    seconds = 0.0

    @property
    def is_light(self) -> bool:
        return self.seconds < _LIGHT_SECONDS


usage: ContextVar[Usage | None] = ContextVar("usage", default=None)


class Pool:
    """A thread pool. Threads start as they are needed, and end after a few idle seconds.

    Handing a call to one of these threads costs less than with anyio's or an executor's, and a
    thread that is stuck on a dead disk does not keep the process from exiting. With `express`,
    callers that have used little CPU time so far run on a second set of threads, so that a light
    request never queues behind heavy streams.
    """

    def __init__(self, name: str, size: int, express: bool = False) -> None:
        self.size = size
        self._express = Pool(name, size) if express else None
        self._name = name
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = self._busiest = 0
        self._retiring = False

    def run(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Call the function on a thread, and return a future for its result.

        Cancelling the future does not stop a call that has begun. So keep each call short, and
        expect that it may finish after its caller has cleaned up.
        """
        if (used := usage.get()) is None:
            usage.set(used := Usage())  # the calling task keeps it, and the tasks that it starts
        if self._express and used.is_light:
            return self._express.run(function, *arguments)
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._submit(partial(_run_call, future, function, arguments, used))
        if not self._retiring:
            self._retiring = True
            loop.call_later(_IDLE_SECONDS, self._retire_idle_threads)
        return future

    def close(self) -> None:
        self._shrink_to(0)
        if self._express:
            self._express.close()

    def _submit(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        with self._lock:
            self._unfinished += 1
            self._busiest = max(self._busiest, self._unfinished)
            if self._threads < min(self._unfinished, self.size):
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _retire_idle_threads(self) -> None:
        self._shrink_to(self._busiest)
        self._busiest = self._unfinished
        self._retiring = bool(self._threads)
        if self._retiring:
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire_idle_threads)

    def _shrink_to(self, threads: int) -> None:
        """Tell threads to exit until at most this many remain."""
        with self._lock:
            while self._threads > threads:
                self._threads -= 1
                self._calls.put(None)

    def _work(self) -> None:
        _this_thread.pool = self
        while call := self._calls.get():
            call()
            del call  # so that an idle thread holds on to nothing
            with self._lock:
                self._unfinished -= 1


def _run_call(
    future: asyncio.Future[Any], function: Callable[..., Any], arguments: Any, used: Usage
) -> None:
    """Run one call on this worker thread, and pass its outcome to the event loop."""
    result = failure = None
    began = time.thread_time() if used.is_light else None
    try:
        if not future.cancelled():
            result = function(*arguments)
    except BaseException as error:
        failure = _as_ordinary_exception(error)
    if began is not None:
        used.seconds += time.thread_time() - began
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_finish, future, result, failure)
    del future, failure  # a failure refers to this frame, which must not refer back


def _as_ordinary_exception(error: BaseException) -> Exception:
    """Wrap StopIteration, which a future refuses, and SystemExit, which would stop the loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"a worker thread raised {error!r}").with_traceback(error.__traceback__)


def _finish(future: asyncio.Future[Any], result: Any, failure: Exception | None) -> None:
    if not future.cancelled():
        future.set_exception(failure) if failure else future.set_result(result)


def share(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each number below `count`, on this thread and on others of its pool.

    The caller waits only for calls that another thread has begun, so a busy pool cannot deadlock.
    The first failure is raised once those calls are done.
    """
    shared = _SharedWork(work, count)
    if pool := getattr(_this_thread, "pool", None):
        for _ in range(min(count, pool.size) - 1):
            pool._submit(shared.take_part)
    shared.take_part()
    shared.finish()


class _SharedWork:
    """Hands out each number once. The lock is needed on Python builds that have no GIL."""

    def __init__(self, work: Callable[[int], None], count: int) -> None:
        self._work = work
        self._numbers = iter(range(count))
        self._failures: list[Exception] = []
        self._working_threads = 0
        self._lock = threading.Condition()

    def take_part(self) -> None:
        with self._lock:
            self._working_threads += 1
        try:
            while (number := self._next_number()) is not None:
                self._work(number)
        except BaseException as error:
            self._failures.append(_as_ordinary_exception(error))
        with self._lock:
            self._working_threads -= 1
            self._lock.notify()

    def finish(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._working_threads)
            del self._work  # a call that is still queued must not keep the batch alive
            self._numbers = iter(range(0))
        if self._failures:
            del self._failures[1:]
            raise self._failures.pop()

    def _next_number(self) -> int | None:
        with self._lock:
            return None if self._failures else next(self._numbers, None)
