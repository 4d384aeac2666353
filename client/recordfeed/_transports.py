"""Messages over HTTP or WebSocket, each received straight into the array that will hold it.

That single copy is why the few WebSocket frames needed are read here and not by a library.
"""

import base64
import io
import json
import os
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from recordfeed._batch import Array
from recordfeed._errors import Error
from recordfeed._json import encode
from recordfeed._servers import Link

_PATH = "/v1/batches"
_TEXT, _CLOSE, _PING, _PONG = 1, 8, 9, 10
_FINAL = _MASKED = 0x80
_MESSAGE_TOO_BIG = (1009).to_bytes(2)
_LONGEST_MESSAGE = 1 << 36
_REUSED_FROM, _SPARE_BUFFERS = 1 << 17, 8


class Buffers:
    """Reuses a message's memory once no array refers to it, since fresh pages must be zeroed."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARE_BUFFERS)

    def read(self, source: io.BufferedIOBase, size: int) -> Array:
        if size > _LONGEST_MESSAGE:
            raise Error("the answer is not a recordfeed stream")
        message = np.empty(size, np.uint8) if size < _REUSED_FROM else self._reused(size)
        if source.readinto(message.data) < size:
            raise ConnectionError("the stream was cut")
        return message

    def _reused(self, size: int) -> Array:
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size + size // 4, np.uint8)
        # Through a memoryview, so that every later view keeps `message` alive, not `memory`.
        message = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(message, self._spare.append, memory).atexit = False
        return message


def _read_bytes(source: io.BufferedIOBase, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise ConnectionError("the stream was cut")
    return data


class Http:
    def __init__(self, link: Link, options: Mapping[str, Any]) -> None:
        self._response = link.request("POST", _PATH, options)
        self._buffers = Buffers()

    def receive(self) -> Array:
        return self._buffers.read(
            self._response, int.from_bytes(_read_bytes(self._response, 8), "little")
        )


class WebSocket:
    def __init__(self, link: Link, options: Mapping[str, Any]) -> None:
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
        }
        response = link.request("GET", _PATH, headers=headers)
        if response.status != 101 or link.socket is None:
            raise Error(f"{link.url} did not upgrade the connection to WebSocket")
        self._socket, self._source = link.socket, response.fp
        self._buffers = Buffers()
        self.send(options)

    def send(self, value: Any) -> None:
        self._send_frame(_TEXT, encode(value))

    def receive(self) -> Array:
        fragments: list[Array] = []
        while True:
            flags, size = _read_bytes(self._source, 2)
            if size >= 126:
                size = int.from_bytes(_read_bytes(self._source, 2 if size == 126 else 8))
            payload, opcode = self._buffers.read(self._source, size), flags & 0x0F
            if opcode == _CLOSE:
                if payload[:2].tobytes() == _MESSAGE_TOO_BIG:
                    raise Error("the options are past the server's --max-body-bytes", "too_large")
                raise ConnectionError("the server closed the WebSocket")
            if opcode == _PING:
                self._send_frame(_PONG, payload.tobytes())
            elif opcode == _TEXT:  # the server could not even read which format was asked for
                raise Error.from_json(json.loads(payload.tobytes())["error"])
            elif opcode != _PONG:
                fragments.append(payload)
                if flags & _FINAL:
                    return payload if len(fragments) == 1 else np.concatenate(fragments)

    def _send_frame(self, opcode: int, payload: bytes) -> None:
        size, mask = len(payload), np.frombuffer(os.urandom(4), np.uint8)
        code, extended = (
            (size, b"")
            if size < 126
            else (126, size.to_bytes(2))
            if size < 1 << 16
            else (127, size.to_bytes(8))
        )
        masked = np.frombuffer(payload, np.uint8) ^ np.tile(mask, size // 4 + 1)[:size]
        # If the server has gone, what it sent before that is still worth reading.
        with suppress(OSError):
            self._socket.sendall(
                bytes([_FINAL | opcode, _MASKED | code])
                + extended
                + mask.tobytes()
                + masked.tobytes()
            )


TRANSPORTS: dict[str, type[Http | WebSocket]] = {"http": Http, "ws": WebSocket}


def check_transport(name: str) -> None:
    if name not in TRANSPORTS:
        raise Error(f"transport is one of {list(TRANSPORTS)}, not {name!r}", "invalid_argument")
