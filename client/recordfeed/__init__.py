"""The trainer's side of recordfeed: batches from a server, as numpy arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recordfeed._batch import Batch
from recordfeed._client import Client
from recordfeed._errors import Error
from recordfeed._errors import Warning as Warning
from recordfeed._parts import Padded, Ragged, Sparse
from recordfeed._queue import Queue
from recordfeed._stream import Stream

if TYPE_CHECKING:
    from recordfeed._async_client import AsyncClient as AsyncClient

# `import *` would hide the built-in Warning, and fail without the extra that AsyncClient needs.
__all__ = ["Batch", "Client", "Error", "Padded", "Queue", "Ragged", "Sparse", "Stream"]


def __getattr__(name: str) -> Any:
    """What needs more than numpy is imported on first use."""
    if name == "AsyncClient":
        return import_module("recordfeed._async_client").AsyncClient
    if name in ("jax", "tensorflow", "torch"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
