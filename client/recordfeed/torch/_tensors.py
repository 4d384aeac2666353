"""Batches of tensors, which keep their attributes wherever a framework takes them."""

import copy
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch

from recordfeed._batch import Batch
from recordfeed._parts import Parts

# Below this, a worker's pipe is far quicker than a piece of shared memory for each tensor.
_PIPED_BYTES = 1 << 18
_PIPED_TYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIlLefd"}


def mapped(value: Any, convert: Callable[[Any], Any], method: str = "") -> Any:
    """Return whatever a transform returned, with each thing inside its containers converted.

    A dataclass that has the named method is not taken apart, but given to `convert` whole.
    """
    if isinstance(value, np.ndarray | torch.Tensor):
        return convert(value)
    if dataclasses.is_dataclass(value) and hasattr(value, method):
        return convert(value)
    if isinstance(value, Parts):
        return value._mapped(convert)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({name: mapped(value[name], convert, method) for name in value})
        return twin
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([mapped(each, convert, method) for each in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            converted = mapped(getattr(value, field.name, None), convert, method)
            object.__setattr__(instance, field.name, converted)  # the class may be frozen
        return instance
    return convert(value)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that an object of any class holds, however deeply."""
    pending, seen = [batch], set()
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield value
        elif id(value) not in seen and not callable(value) and not isinstance(value, ModuleType):
            seen.add(id(value))
            pending += gc.get_referents(value)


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

    return mapped(value, move, "to")


def pinned(value: Any) -> Any:
    def pin(each: Any) -> Any:
        return each.pin_memory() if hasattr(each, "pin_memory") else each

    return mapped(value, pin, "pin_memory")


class _LastWalked(threading.local):
    outline: list[tuple[str, Any]] = []
    fields: dict[str, Any] = {}


_last_walked = _LastWalked()


class TensorBatch(Batch):
    """Frameworks convert a mapping as `type(batch)({name: f(x) for name, x in batch.items()})`.

    That would lose `size` and `cursor`. So a batch that is made with the same names and shapes as
    the one whose items this thread has just listed takes over that one's attributes.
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
