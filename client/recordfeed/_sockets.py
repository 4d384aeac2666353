"""What both links know of connections."""

import socket
from collections.abc import Mapping

CONNECT_SECONDS = 3
# A server whose machine has vanished is noticed in about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _KEEPALIVE.items()
    if hasattr(socket, name)
]


def as_utf8(headers: Mapping[str, str]) -> dict[str, bytes]:
    """As curl sends a token such as "clé". The HTTP libraries would use Latin-1 or ASCII."""
    return {name: value.encode() for name, value in headers.items()}
