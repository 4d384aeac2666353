"""Copies a batch to a device while the one before it is in use."""

from collections.abc import Callable
from typing import Any

import torch

from recordfeed.torch._tensors import mapped, moved

cuda: Any = torch.cuda  # its streams are not annotated


class Copier:
    def __init__(self, device: torch.device | str | int | None) -> None:
        self._device = None if device is None else torch.device(device)
        is_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = cuda.Stream(self._device) if is_cuda else None

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begins the copy, and returns the function that gives its result."""
        if self._stream is None:
            ready = batch if self._device is None else moved(batch, self._device)
            return lambda: ready
        with cuda.stream(self._stream):
            copy = moved(batch, self._device, non_blocking=True)
        copied = self._stream.record_event()

        def result() -> Any:
            user = cuda.current_stream(self._device)
            user.wait_event(copied)
            # Otherwise the copying stream could reuse the memory while the step still reads it.
            mapped(copy, lambda each: getattr(each, "is_cuda", False) and each.record_stream(user))
            return copy

        return result
