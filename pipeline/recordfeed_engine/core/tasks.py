"""Background tasks, such as feeds and readers, and small helpers for waiting on them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import chain, islice
from typing import TypeAlias

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.core.workers import Usage, usage

Work: TypeAlias = Callable[[], Awaitable[object]]


class Tasks:
    """One task group for all work that outlives the call which starts it.

    The group lives in a task of its own, since not every ASGI host runs a lifespan. It belongs to
    the event loop that first uses it.
    """

    def __init__(self) -> None:
        self._send, self._receive = anyio.create_memory_object_stream[
            tuple[Work, anyio.CancelScope, Context]
        ](math.inf)
        self._host: asyncio.Task[None] | None = None

    def start(self, work: Work) -> anyio.CancelScope:
        """Start `work` in the background, and return the scope that cancels it.

        Work that is cancelled early is never called, so do not rely on it to release anything.
        """
        self._host = self._host or asyncio.create_task(self._run_all(), context=Context())
        scope = anyio.CancelScope()
        self._send.send_nowait((work, scope, copy_context()))
        return scope

    async def aclose(self) -> None:
        """Cancels whatever still runs, and waits for it."""
        self._send.close()
        if self._host:
            with anyio.CancelScope(shield=True):
                await self._host
        self._receive.close()

    async def _run_all(self) -> None:
        async with anyio.create_task_group() as group:
            async for work, scope, context in self._receive:
                context.run(group.start_soon, _run, work, scope)
                del work, scope, context  # or the last one's buffers would outlive it
            group.cancel_scope.cancel()


async def _run(work: Work, scope: anyio.CancelScope) -> None:
    """Run one task. Its failure is caught here, or it would cancel every other stream."""
    usage.set(usage.get() or Usage())  # a stream's readers and jobs count together
    with scope:
        try:
            if not scope.cancel_called:
                await work()
        except Exception as failure:
            reportable(failure)


async def until_cancelled(work: Work) -> None:
    """Run `work` as a group's task, and free its buffers promptly if it is cancelled.

    anyio would otherwise leave the cancelled task's frames in a reference cycle.
    """
    with suppress(asyncio.CancelledError):
        await work()


async def all_of(works: Iterable[Work], at_once: int) -> None:
    """Run all the works, `at_once` at a time. The first failure cancels the rest, and is raised."""
    waiting, failures = iter(works), list[Error]()

    async def take_turns(first: Work) -> None:
        try:
            for work in chain([first], waiting):
                await work()
        except Exception as failure:
            failures.append(reportable(failure))
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for first in islice(waiting, at_once):
            group.start_soon(until_cancelled, partial(take_turns, first))
    await checkpoint_if_cancelled()
    if failures:
        raise failures[0].copy()


class Signal:
    """An event that can be set again and again. A waiter must recheck its condition on waking."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or asyncio.Event()  # anyio's costs several times as much
        await self._event.wait()
