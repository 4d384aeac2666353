"""Copies a batch to a device while the one before it is in use."""

from collections.abc import Callable
from typing import Any

import torch

from recordfeed.torch._tensors import moved, tensors_in

cuda: Any = torch.cuda  # its streams are not annotated


def can_pin() -> bool:
    """Whether DataLoader would pin memory here. It does not on MPS, where pinning fails."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return isinstance(accelerator, torch.device) and accelerator.type != "mps"


class Copier:
    def __init__(self, device: torch.device | str | int | None) -> None:
        self._device = None if device is None else torch.device(device)
        is_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = cuda.Stream(self._device) if is_cuda else None

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin the copy, and return the function that gives its result."""
        if self._stream is None:
            ready = batch if self._device is None else moved(batch, self._device)
            return lambda: ready
        with cuda.stream(self._stream):
            copy = moved(batch, self._device, non_blocking=True)
        copied = self._stream.record_event()

        def result() -> Any:
            training_stream = cuda.current_stream(self._device)
            training_stream.wait_event(copied)
            # Otherwise the copying stream could reuse the memory while the step still reads it.
            for tensor in tensors_in(copy):
                if tensor.is_cuda:
                    tensor.record_stream(training_stream)
            return copy

        return result
