"""Keeps a tokenizer in a child process, which the server's threads call.

The library allocates for every token. The server gives all its threads one heap, so that they
reuse each other's buffers, and there two threads would tokenize more slowly than one.
"""

import hashlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from recordfeed_engine.batch.decoding.tokenizer import Tokenizer
from recordfeed_engine.core.errors import InvalidArgument, Unavailable, quoted

_ENDED = (OSError, EOFError, pickle.UnpicklingError)


class TokenizerProcess:
    """Like a `Tokenizer`. Its process ends with it, or with the server, however that ends."""

    def __init__(self, path: str, contents: bytes) -> None:
        self.path = path
        self.digest = hashlib.sha256(contents).hexdigest()
        self._contents = contents
        self._lock = threading.Lock()
        self._child = _Child(path, contents)

    def encode_each(self, texts: Sequence[str], special_tokens: bool) -> list[bytes]:
        """Blocks. If the process has ended, this raises Unavailable, and starts another."""
        child = self._child
        try:
            answer = child.ask((texts, special_tokens))
        except _ENDED:
            with self._lock:
                if self._child is child:
                    self._child = _Child(self.path, self._contents)
            raise _has_ended(self.path) from None
        if isinstance(answer, str):
            raise ValueError(answer)
        return cast(list[bytes], answer)


class _Child:
    """Each call that runs at one time has a channel, which a thread of the child's serves."""

    def __init__(self, path: str, contents: bytes) -> None:
        self._idle_channels: list[BinaryIO] = []
        self._opened = ExitStack()
        self._close = weakref.finalize(self, self._opened.close)
        self._control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs.fileno(),
                cwd=Path(__file__).parents[3],
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        for step in (process.wait, process.kill, self._control.close):
            self._opened.callback(step)
        try:
            refusal = self.ask((path, contents))
        except _ENDED:
            raise _has_ended(path) from None
        if refusal:
            self._close()
            raise InvalidArgument(refusal, file=path)

    def ask(self, request: object) -> Any:
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
                channel = _channel_of(ours)
            self._opened.callback(_close, channel)
        _send(channel, request)
        answer = pickle.load(channel)
        self._idle_channels.append(channel)
        return answer


def _has_ended(path: str) -> Unavailable:
    return Unavailable(f"the process that ran the tokenizer {quoted(path)} has ended", file=path)


def _channel_of(connected: socket.socket) -> BinaryIO:
    """It stays open when the socket is closed."""
    return cast(BinaryIO, connected.makefile("rwb"))


def _send(channel: BinaryIO, message: object) -> None:
    pickle.dump(message, channel)
    channel.flush()


def _close(channel: BinaryIO) -> None:
    with suppress(OSError):  # it may hold part of a request that nobody will read
        channel.close()


# The rest runs in the child.


def _next_channel(control: socket.socket) -> BinaryIO:
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:  # the server has ended
        os._exit(0)
    with socket.socket(fileno=descriptors[0]) as connected:
        return _channel_of(connected)


def _answer_requests(tokenizer: Tokenizer, channel: BinaryIO) -> None:
    try:
        while True:
            texts, special_tokens = pickle.load(channel)
            try:
                _send(channel, tokenizer.encode_each(texts, special_tokens))
            except ValueError as error:
                _send(channel, str(error))
    finally:
        os._exit(0)  # whatever went wrong, the server must not wait for an answer


def _serve() -> None:
    control = socket.socket(fileno=sys.stdin.fileno())
    channel = _next_channel(control)
    path, contents = pickle.load(channel)
    try:
        tokenizer = Tokenizer(path, contents, has_own_threads=False)
    except InvalidArgument as refusal:
        return _send(channel, refusal.message)
    _send(channel, None)
    while True:
        threading.Thread(target=_answer_requests, args=(tokenizer, channel)).start()
        channel = _next_channel(control)


if __name__ == "__main__":
    _serve()
