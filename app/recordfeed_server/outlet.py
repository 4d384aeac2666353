"""Writes a message's pieces from where they lie into a socket, beside the event loop."""

import asyncio
import os
import socket
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from time import monotonic
from typing import Any

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect

from recordfeed_engine.batch.messages.base import Piece
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.workers import Pool

_MOST_VECTORS = os.sysconf("SC_IOV_MAX")
_SMALL = 128 * KIB  # the kernel copies this much in less time than a hop to a thread takes
_SLICE = 256 * KIB
# A thread waits this long for a reader that is behind, and serves one reader for this long.
_PATIENCE_SECONDS, _TURN_SECONDS = 0.02, 0.1
MOST_SENDING_THREADS = 64


def slices_of(pieces: list[Piece]) -> Iterator[bytes]:
    """Cut the pieces into equal slices, so that a transport which copies never holds much."""
    gathered = bytearray()
    for whole in pieces:
        piece = memoryview(whole)
        while len(piece) >= (room := _SLICE - len(gathered)):
            yield b"".join([gathered, piece[:room]])
            gathered, piece = bytearray(), piece[room:]
        gathered += piece
    if gathered:
        yield bytes(gathered)


class Outlet:
    """Stands in for a transport. What is written to it during `send`, such as a WebSocket's
    pong, is held back until afterwards, or it would land in the middle of a message."""

    def __init__(
        self, transport: asyncio.Transport, drain: Callable[[], Awaitable[object]], threads: Pool
    ) -> None:
        self._transport = transport
        self._drain = drain
        self._threads = threads
        self._held_back: list[bytes] | None = None  # a list during `send`
        self._closing = False
        self._socket: socket.socket | None = None
        self._is_plain = not transport.get_extra_info("sslcontext")
        if self._is_plain:
            transport.set_write_buffer_limits(0)  # so that drained means empty

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._held_back is None:
            self._transport.write(data)
        else:
            self._held_back.append(data)
            if len(self._held_back) == _MOST_VECTORS:
                self._transport.pause_reading()  # or a peer's pings could pile up without end

    def close(self) -> None:
        self._closing = True
        if self._held_back is None:
            self._transport.close()

    def is_closing(self) -> bool:
        return self._closing or self._transport.is_closing()

    def let_go(self) -> None:
        """Release our socket, once the connection is lost or has passed to another protocol."""
        if self._socket and self._held_back is not None:
            with suppress(OSError):  # this wakes the `send`, which alone may close it
                self._socket.shutdown(socket.SHUT_RDWR)
        elif self._socket:
            self._socket.close()
            self._socket = None

    async def send(self, pieces: list[Piece], size: int) -> None:
        """Returns once the bytes have left this process. Only a disconnect stops it halfway."""
        while self._is_plain and not self.is_closing() and self._transport.get_write_buffer_size():
            await checkpoint()
            await self._drain()
        if self.is_closing():
            raise ClientDisconnect
        pieces = pieces.copy()
        if self._is_plain and size <= _SMALL:
            descriptor = self._transport.get_extra_info("socket").fileno()
            with suppress(OSError):  # full, or a failure that is met again below
                _discard(pieces, os.writev(descriptor, pieces[:_MOST_VECTORS]))
        if pieces:
            await self._send_undisturbed(pieces)

    async def _send_undisturbed(self, pieces: list[Piece]) -> None:
        self._held_back = []
        try:
            with anyio.CancelScope(shield=True):
                self._socket = self._socket or self._own_socket()
                if self._socket:
                    await self._send_directly(self._socket, pieces)
                else:
                    await self._send_through_transport(pieces)
        except BaseException:
            self._transport.abort()
            raise
        finally:
            held_back, self._held_back = self._held_back, None
            if self._transport.is_closing():
                self.let_go()
            elif held_back:
                self._transport.writelines(held_back)
                if len(held_back) >= _MOST_VECTORS:
                    self._transport.resume_reading()
            if self._closing:
                self._transport.close()

    def _own_socket(self) -> socket.socket | None:
        """The transport may close its descriptor at any time, and another client then get it."""
        if self._is_plain:
            with suppress(OSError):  # descriptors have run out
                own = socket.socket(fileno=os.dup(self.get_extra_info("socket").fileno()))
                own.settimeout(_PATIENCE_SECONDS)
                return own
        return None

    async def _send_directly(self, own: socket.socket, pieces: list[Piece]) -> None:
        while await self._threads.run(_take_turn, own, pieces):
            if not pieces:
                return
            await anyio.wait_writable(own)
        raise ClientDisconnect

    async def _send_through_transport(self, pieces: list[Piece]) -> None:
        for data in slices_of(pieces):
            if self._transport.is_closing():
                raise ClientDisconnect
            self._transport.write(data)
            await checkpoint()
            await self._drain()


def _take_turn(own: socket.socket, pieces: list[Piece]) -> bool:
    """Sends, and removes from `pieces`, what the reader takes promptly. False if it has left."""
    end = monotonic() + _TURN_SECONDS
    try:
        while pieces and monotonic() < end:
            _discard(pieces, own.sendmsg(pieces[:_MOST_VECTORS]))
    except OSError as error:
        return isinstance(error, TimeoutError) and error.errno is None
    return True


def _discard(pieces: list[Piece], written: int) -> None:
    ends = list(accumulate(map(len, pieces[:_MOST_VECTORS])))
    whole = bisect_right(ends, written)
    if whole < len(ends):
        pieces[whole] = memoryview(pieces[whole])[len(pieces[whole]) - (ends[whole] - written) :]
    del pieces[:whole]
