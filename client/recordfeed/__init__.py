"""The trainer's side of recordfeed: batches from a server, as numpy arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recordfeed._batch import Batch
from recordfeed._client import Client
from recordfeed._errors import Error
from recordfeed._errors import Warning as Warning
from recordfeed._local import LocalClient, local
from recordfeed._parts import Padded, Ragged, Sparse
from recordfeed._queue import Queue
from recordfeed._stream import Stream

if TYPE_CHECKING:
    from recordfeed._async_client import AsyncClient as AsyncClient
    from recordfeed._writer import Writer as Writer

# `import *` would hide the built-in Warning, and fail on a name that needs another package.
__all__ = [
    "Batch",
    "Client",
    "Error",
    "LocalClient",
    "Padded",
    "Queue",
    "Ragged",
    "Sparse",
    "Stream",
    "local",
]


def __getattr__(name: str) -> Any:
    """What needs more than numpy is imported on first use."""
    if name == "AsyncClient":
        return import_module("recordfeed._async_client").AsyncClient
    if name == "Writer":
        return import_module("recordfeed._writer").Writer
    if name in ("huggingface", "jax", "tensorflow", "torch"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
