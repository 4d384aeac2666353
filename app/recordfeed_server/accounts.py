"""Tells which account is at the other end of a loopback connection.

Linux answers that through sock_diag(7), the interface behind `ss`. It looks one socket up by its
addresses, where /proc/net/tcp would list every socket of the host.
"""

import os
import socket
import struct
import sys
import weakref
from ipaddress import ip_address
from typing import NamedTuple, TypeAlias

Address: TypeAlias = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE, _ANY_INTERFACE, _NO_COOKIE = 0xFFFFFFFF, bytes(4), b"\xff" * 8
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, sender
_REQUEST = struct.Struct("=BBxxI")  # inet_diag_req_v2, up to its addresses
_ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int


class Accounts:
    """Keeps one socket to the kernel, so that it still answers when descriptors have run out."""

    def __init__(self) -> None:
        self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        weakref.finalize(self, self._kernel.close)
        self._kernel.connect((0, 0))  # so that no other process can send an answer

    def is_listening(self, address: Address) -> bool:
        try:
            return self._find_socket(address, (address[0], 0)) is not None
        except ValueError:  # the address is a name, which no real connection has
            return False

    def is_owner_or_root(self, client: Address, server: Address) -> bool:
        """Whether the client's socket belongs to this process's account, or to root."""
        found = self._find_socket(client, server)
        # Linux reports a closed socket, which has no inode, as root's. And where the connection
        # is gone, it reports any socket that now listens on the client's port.
        if found is None or not found.inode or found.state == _TCP_LISTEN:
            return False
        return found.uid in (0, os.geteuid())

    def _find_socket(self, local: Address, remote: Address) -> _Socket | None:
        hosts = ip_address(local[0]), ip_address(remote[0])
        family = socket.AF_INET if hosts[0].version == 4 else socket.AF_INET6
        ends = struct.pack("!HH16s16s", local[1], remote[1], hosts[0].packed, hosts[1].packed)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE)
        request += ends + _ANY_INTERFACE + _NO_COOKIE
        size = _HEADER.size + len(request)
        self._kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
        answer = self._kernel.recv(8192)
        if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
            return None
        return _Socket(*_ANSWER.unpack_from(answer, _HEADER.size))


def can_tell_accounts() -> bool:
    """False on other systems than Linux, and in sandboxes that imitate only part of it."""
    if sys.platform != "linux":
        return False
    with socket.create_server(("127.0.0.1", 0)) as listener:
        try:
            return Accounts().is_listening(listener.getsockname())
        except OSError:
            return False
