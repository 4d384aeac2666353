"""The async client behind the blocking client's interface, so that both take the same tests."""

import asyncio
import inspect

import psutil

import recordfeed


class _Blocking:
    def __init__(self, loop, target):
        self._loop, self._target = loop, target

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if inspect.iscoroutinefunction(found):
            return lambda *args, **kwargs: self._loop.run_until_complete(found(*args, **kwargs))
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __iter__(self):
        batches = aiter(self._target)
        while (batch := self._loop.run_until_complete(_next_of(batches))) is not None:
            yield batch

    def close(self):
        self.aclose()


async def _next_of(batches):
    return await anext(batches, None)


class _Stream(_Blocking):
    def __len__(self):
        return self.length()


class Awaited(_Blocking):
    """Closing it checks that no task, async generator or connection is left."""

    def __init__(self, *args, **kwargs):
        client = recordfeed.AsyncClient(*args, **kwargs)
        super().__init__(asyncio.new_event_loop(), client)

    def stream(self, *args, **kwargs):
        return _Stream(self._loop, self._target.stream(*args, **kwargs))

    def queue(self, *args, **kwargs):
        queue = self._target.queue(*args, **kwargs)
        return _Blocking(self._loop, self._loop.run_until_complete(queue))

    def close(self):
        self.aclose()
        try:
            assert not asyncio.all_tasks(self._loop)
            assert not [each for each in self._loop._asyncgens if each.ag_frame]
            assert not [each for each in self._loop._transports.values() if not each.is_closing()]
        finally:
            self._loop.close()


def connections_to(server):
    port = int(server.url.rpartition(":")[2])
    return {each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)}
