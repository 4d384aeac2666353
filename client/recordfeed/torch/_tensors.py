"""Batches of tensors, which keep their attributes wherever a framework takes them."""

import copy
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Self

import numpy as np
import torch

from recordfeed._batch import Batch
from recordfeed._parts import Parts

# Below this, a worker's pipe is far quicker than a piece of shared memory for each tensor.
_PIPED_BYTES = 1 << 18
_PIPED_TYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIlLefd"}


def mapped(value: Any, convert: Callable[[Any], Any], into_parts: bool = True) -> Any:
    """Whatever a transform returned, with each thing inside its containers converted."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return convert(value)
    if isinstance(value, Parts) and into_parts:
        return value._mapped(convert)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({name: mapped(value[name], convert, into_parts) for name in value})
        return twin
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([mapped(each, convert, into_parts) for each in value])
    return convert(value)


def as_tensor(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return torch.from_numpy(value) if is_numeric else value


def _as_array_if_small(value: Any) -> Any:
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if (
        is_plain
        and not value.is_nested
        and value.dtype in _PIPED_TYPES
        and value.nbytes < _PIPED_BYTES
    ):
        return value.detach().numpy()
    return value


def moved(value: Any, *args: Any, **kwargs: Any) -> Any:
    def move(each: Any) -> Any:
        return each.to(*args, **kwargs) if hasattr(each, "to") else each

    return mapped(value, move, into_parts=False)


def pinned(value: Any) -> Any:
    return mapped(value, lambda each: each.pin_memory() if hasattr(each, "pin_memory") else each)


class _LastWalked(threading.local):
    outline: list[tuple[str, Any]] = []
    fields: dict[str, Any] = {}


_last_walked = _LastWalked()


class TensorBatch(Batch):
    """Frameworks convert a mapping as `type(batch)({name: f(x) for name, x in batch.items()})`.

    So one that is made with the names and shapes of the one just walked takes its attributes.
    """

    position: dict[str, Any]

    def __init__(self, *args: Any, **features: Any) -> None:
        super().__init__(*args, **features)
        if self and self._outline() == _last_walked.outline:
            vars(self).update(_last_walked.fields)

    def items(self) -> Any:
        _last_walked.outline, _last_walked.fields = self._outline(), vars(self)
        return super().items()

    def keys(self) -> Any:
        self.items()
        return super().keys()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As a tensor's `to`, for each tensor in the batch."""
        twin: Self = moved(self, *args, **kwargs)
        return twin

    def pin_memory(self) -> Self:
        twin: Self = pinned(self)
        return twin

    def __copy__(self) -> Self:
        return self._with(dict(super().items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor_batch, (mapped(dict(super().items()), _as_array_if_small), vars(self))

    def _outline(self) -> list[tuple[str, Any]]:
        return [(name, getattr(value, "shape", None)) for name, value in super().items()]


def _tensor_batch(features: Mapping[str, Any], fields: Mapping[str, Any]) -> TensorBatch:
    batch = TensorBatch()
    for name in features:
        batch[name] = mapped(features[name], as_tensor)
    vars(batch).update(fields)
    return batch
