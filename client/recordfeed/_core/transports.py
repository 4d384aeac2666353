"""Messages over HTTP or WebSocket, each received straight into the array that will hold it.

That single copy is why the few WebSocket frames needed are read here and not by a library.
"""

import base64
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from recordfeed._arrays import Array
from recordfeed._core.attempts import Attempts
from recordfeed._core.steps import Plan, Write
from recordfeed._core.wire_json import encode
from recordfeed._errors import Error

Receive: TypeAlias = Callable[[], Plan[Array]]

_PATH = "/v1/batches"
_TEXT, _CLOSE, _PING, _PONG = 1, 8, 9, 10
_FINAL = _MASKED = 0x80
_MESSAGE_TOO_BIG = (1009).to_bytes(2)


def open_http(attempts: Attempts, options: Mapping[str, Any]) -> Plan[Receive]:
    yield from attempts.request("POST", _PATH, options)
    return _prefixed_message


def _prefixed_message() -> Plan[Array]:
    message: Array = yield int.from_bytes((yield 8), "little")
    return message


def open_websocket(attempts: Attempts, options: Mapping[str, Any]) -> Plan[Receive]:
    headers = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
    }
    head = yield from attempts.request("GET", _PATH, headers=headers)
    if head.status != 101:
        raise Error(f"{attempts.server.url} did not upgrade the connection to WebSocket")
    yield text_frame(options)
    return _framed_message


def _framed_message() -> Plan[Array]:
    fragments: list[Array] = []
    while True:
        flags, size = (yield 2).tolist()
        if size >= 126:
            size = int.from_bytes((yield 2 if size == 126 else 8))
        payload: Array = yield size
        opcode = flags & 0x0F
        if opcode == _CLOSE:
            if payload[:2].tobytes() == _MESSAGE_TOO_BIG:
                raise Error("the options are past the server's --max-body-bytes", "too_large")
            raise ConnectionError("the server closed the WebSocket")
        if opcode == _PING:
            yield _frame(_PONG, payload.tobytes())
        elif opcode == _TEXT:  # the server could not even read which format was asked for
            raise Error.from_json(json.loads(payload.tobytes())["error"])
        elif opcode != _PONG:
            fragments.append(payload)
            if flags & _FINAL:
                return payload if len(fragments) == 1 else np.concatenate(fragments)


def text_frame(value: Any) -> Write:
    return _frame(_TEXT, encode(value))


def _frame(opcode: int, payload: bytes) -> Write:
    size, mask = len(payload), np.frombuffer(os.urandom(4), np.uint8)
    if size < 126:
        length = bytes([_MASKED | size])
    elif size < 1 << 16:
        length = bytes([_MASKED | 126]) + size.to_bytes(2)
    else:
        length = bytes([_MASKED | 127]) + size.to_bytes(8)
    masked = np.frombuffer(payload, np.uint8) ^ np.tile(mask, size // 4 + 1)[:size]
    return Write(bytes([_FINAL | opcode]) + length + mask.tobytes() + masked.tobytes())


TRANSPORTS = {"http": open_http, "ws": open_websocket}


def check_transport(name: str) -> None:
    if name not in TRANSPORTS:
        raise Error(f"transport is one of {list(TRANSPORTS)}, not {name!r}", "invalid_argument")
