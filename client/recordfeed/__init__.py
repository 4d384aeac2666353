"""The trainer's side of recordfeed: batches from a server, as numpy arrays."""

from importlib import import_module
from types import ModuleType

from recordfeed._batch import Batch, Padded, Ragged, Sparse
from recordfeed._client import Client
from recordfeed._errors import Error, Warning
from recordfeed._queue import Queue
from recordfeed._stream import Stream

__all__ = ["Batch", "Client", "Error", "Padded", "Queue", "Ragged", "Sparse", "Stream", "Warning"]


def __getattr__(name: str) -> ModuleType:
    """`recordfeed.torch` and `recordfeed.tensorflow` import their framework on first use."""
    if name in ("torch", "tensorflow"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
