"""What a loader needs to know of the Lightning `Trainer` that is running it.

Lightning hands a loader nothing but epoch numbers, so the trainer is found among the callers.
Its ranks, stage and epoch length are public. What an exact resume needs of its fit loop is not, so
every such read is under `_private_members`, which raises if a member has gone.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from recordfeed._errors import Error
from recordfeed._ranks import Place

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def running_trainer() -> Any:
    """Return the Trainer whose `fit`, `validate`, `test` or `predict` led here, or None."""
    for package in _PACKAGES:
        if (trainer_class := getattr(sys.modules.get(package), "Trainer", None)) is None:
            continue
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            is_in_module = frame.f_globals.get("__name__") == trainer_class.__module__
            if is_in_module and isinstance(caller := frame.f_locals.get("self"), trainer_class):
                return caller
    return None


def data_parallel_place() -> Place | None:
    """Return the place that Lightning would give to a `DistributedSampler`."""
    if (trainer := running_trainer()) is None:
        return None
    sampler = trainer.distributed_sampler_kwargs
    return Place(sampler["rank"], sampler["num_replicas"]) if sampler else Place(0, 1)


class _ExactMeans:
    """A strategy's `reduce`, whose mean of one integer from each rank keeps its fraction."""

    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_count = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64
        if is_count and not tensor.ndim and reduce_op == "mean":
            tensor = tensor.float()
        return self._reduce(tensor, group, reduce_op)


def keep_means_exact(trainer: Any) -> None:
    """Make logged means right although the ranks get different numbers of records.

    Lightning divides the ranks' mean sum by their mean count of records, which it rounds down:
    35 records on two ranks would count as 34. No hook reaches that, so this wraps the public
    method that it calls.
    """
    strategy = trainer.strategy
    if trainer.world_size > 1 and not isinstance(strategy.reduce, _ExactMeans):
        strategy.reduce = _ExactMeans(strategy.reduce)


def is_training_on(trainer: Any, loader: object) -> bool:
    """Whether `fit` takes its training batches from this loader itself."""
    if trainer is None or not trainer.training:
        return False
    with _private_members():
        loaders = trainer.fit_loop._combined_loader
        return loaders is not None and any(each is loader for each in loaders.flattened)


def restore_loader_states(trainer: Any) -> None:
    """Load the training loaders' states that Lightning has read and not loaded.

    It saves them in every checkpoint, but loads them only from one that was made within an epoch.
    """
    with _private_members():
        loop = trainer.fit_loop
        if states := loop._combined_loader_states_to_load:
            loop._combined_loader._load_state_dicts(states)
            loop._combined_loader_states_to_load = []


def batches_read_ahead(trainer: Any) -> list[Any]:
    """Return the list in which Lightning holds a batch back when a loader has no length."""
    with _private_members():
        fetcher = trainer.fit_loop._data_fetcher
        if type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
            return []  # `training_step` takes the iterator itself, so nothing reads ahead
        batches: list[Any] = fetcher.batches
        return batches


@contextmanager
def _private_members() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        message = (
            f"this version of Lightning has no `{error.name}`, without which a checkpoint would "
            "not resume at the right batch; recordfeed is tested with Lightning 2.6"
        )
        raise Error(message, "invalid_argument") from error
