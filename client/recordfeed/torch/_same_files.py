"""Checks that the ranks of a process group read the same files, even from different servers.

A cursor holds a digest of the files, and all ranks get the same cursor for a step. So the first
rank to begin a pass leaves its cursor in the group's key-value store, and the others compare. That
is no collective call: a rank that iterates alone waits for nobody.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed

from recordfeed._core.wire_json import encode
from recordfeed._errors import Error
from recordfeed.torch._ranks import has_process_group

dist: Any = torch.distributed  # its annotations do not export the stores

_CONNECT_TIMEOUT = timedelta(seconds=5)


class Group(NamedTuple):
    """How to reach the process group's store. A loader's worker cannot share its connection."""

    rank: int
    path: str | None = None
    address: tuple[str, int] | None = None


def find_group() -> Group | None:
    if not has_process_group() or dist.get_world_size() == 1:
        return None
    store = _own_store()
    if isinstance(store, dist.TCPStore):
        return Group(dist.get_rank(), address=(store.host, store.port))
    return Group(dist.get_rank(), path=getattr(store, "path", None))


def check_same_files(group: Group, options: Mapping[str, Any], cursor: str) -> None:
    """`cursor` is that of the first batch of the stream which these options opened."""
    shared = sorted((name, value) for name, value in options.items() if name != "rank")
    key = f"recordfeed/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{_digest(encode(shared))}"
    own = first = _digest(cursor.encode())
    # The store goes with rank 0's process, which may have finished. Then nobody is left to differ.
    with suppress(dist.DistError):
        if (store := _connect(group)) is not None:
            # The same pass may be read again later, when the files have rightly changed.
            repetition = store.add(f"{key}/rank {group.rank}", 1)
            first = store.compare_set(f"{key}/{repetition}", "", own).decode()
    if first != own:
        raise Error(
            f"rank {group.rank} began this pass on other files than another rank did, so records "
            "would be lost or repeated; their servers' copies differ, or a file came or went "
            "between their starts. Start again, or name the files in full",
            "conflict",
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _own_store() -> Any:
    if hasattr(dist.group.WORLD, "get_group_store"):
        store = dist.group.WORLD.get_group_store()
    else:  # torch 2.6 has no public way
        store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _connect(group: Group) -> Any:
    if group.address:
        return dist.TCPStore(*group.address, is_master=False, timeout=_CONNECT_TIMEOUT)
    return dist.FileStore(group.path) if group.path else None
