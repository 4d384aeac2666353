"""Streams and queues as an async loop sees them."""

import itertools
import weakref
from collections.abc import AsyncIterator, Generator, Mapping
from typing import Any, Self

from recordfeed._async_link import AsyncLink, Finished, Links
from recordfeed._batch import Batch
from recordfeed._core.consuming import Membership
from recordfeed._core.position import Position, interrupted
from recordfeed._core.steps import Plan


class _Source:
    """What can be iterated. Each of the loops that run at once has a seat, and each seat a link."""

    _warned: set[str]

    def __init__(self, links: Links) -> None:
        self._links = links
        self._seated: weakref.WeakValueDictionary[int, _Loop] = weakref.WeakValueDictionary()
        self._connected: dict[int, AsyncLink] = {}

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Drop the connections. It can be iterated again."""
        self._seated.clear()
        for link in list(self._connected.values()):
            await link.aclose()

    def _plan(self, seat: int) -> Plan[Any]:
        raise NotImplementedError

    def _delivering(self, outcome: Batch | Finished) -> None:
        """Called just before a loop gets a batch, or ends."""


class _Loop:
    """Not an async generator, which after one cancelled wait would seem to have ended."""

    def __init__(self, source: _Source, seat: int) -> None:
        self._source, self._seat = source, seat
        self._running: tuple[AsyncLink, Plan[Any]] | None = None
        self._has_ended = False
        source._seated[seat] = self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        if self._has_ended:
            raise StopAsyncIteration
        self._check_seat()
        link, plan = self._running or await self._connect()
        try:
            if link.is_closed:
                raise interrupted()
            outcome = await link.advance(plan)
            self._check_seat()
        except BaseException:
            self._running = None  # a later call goes on from the last batch that was delivered
            await link.aclose()
            raise
        self._source._delivering(outcome)
        if isinstance(outcome, Batch):
            return outcome
        self._has_ended = True
        await link.aclose()
        raise StopAsyncIteration

    def _check_seat(self) -> None:
        if self._source._seated.get(self._seat) is not self:
            raise interrupted()

    async def _connect(self) -> tuple[AsyncLink, Plan[Any]]:
        source = self._source
        if left := source._connected.get(self._seat):
            await left.aclose()
        link = source._connected[self._seat] = AsyncLink(source._links, source._warned)
        self._running = link, source._plan(self._seat)
        return self._running


class AsyncStream(Position, _Source):
    """Made by `AsyncClient.stream`. It is as `Stream`, and its state's methods are not awaited."""

    def __init__(
        self, links: Links, options: Mapping[str, Any], transport: str, prefetch: int
    ) -> None:
        Position.__init__(self, links.servers, options, transport, prefetch)
        _Source.__init__(self, links)

    async def __aenter__(self) -> Self:
        return self

    def __aiter__(self) -> AsyncIterator[Batch]:
        return _Loop(self, 0)

    async def length(self) -> int:
        """What `len` gives for a blocking stream."""
        return await self._links.complete(self._count(), self._warned)

    def _interrupt(self) -> None:
        self._seated.clear()

    def _plan(self, seat: int) -> Plan[Mapping[str, str]]:
        return (yield from self._rest_of_pass((yield from self._settled_options())))

    def _delivering(self, outcome: Batch | Finished) -> None:
        if isinstance(outcome, Batch):
            self._pass_by(outcome)
        else:
            self._finish(outcome.result)


class AsyncQueue(Membership, _Source):
    """Made by `AsyncClient.queue`. It is as `Queue`, and each loop over it is a consumer."""

    def __init__(
        self, links: Links, name: str, transport: str, prefetch: int, options: Mapping[str, Any]
    ) -> None:
        Membership.__init__(self, links.servers, name, transport, prefetch)
        _Source.__init__(self, links)
        self._options_to_send = options

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._links.complete(self._create_once(), self._warned)
        return self

    def __aiter__(self) -> AsyncIterator[Batch]:
        return _Loop(self, next(seat for seat in itertools.count() if seat not in self._seated))

    async def status(self) -> dict[str, Any]:
        await self
        return await self._links.complete(self._call("GET"), self._warned)

    async def delete(self) -> None:
        """End the stream for all its consumers."""
        await self
        await self._links.complete(self._call("DELETE"))

    def _create_once(self) -> Plan[None]:
        yield from self._create(self._options_to_send)
        self._options_to_send = {}

    def _plan(self, seat: int) -> Plan[None]:
        yield from self._create_once()
        yield from self._consume(seat)
