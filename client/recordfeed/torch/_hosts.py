"""What the frameworks that drive a dataset know and do not pass on.

Each of them reads ahead, or shards again, or keeps a state back, in a way that would lose or repeat
records. None has a hook for it, so the objects concerned are found on the call stack. All use of
their private names is here, and tests/client/test_launchers.py runs each against the real library.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")


def _frames(modules: str | tuple[str, ...]) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(modules):
            yield frame
        frame = frame.f_back


def _caller(modules: str | tuple[str, ...], having: str) -> Any:
    """The nearest object of these modules that is running a method and has this attribute."""
    owners = (frame.f_locals.get("self") for frame in _frames(modules))
    return next((owner for owner in owners if hasattr(owner, having)), None)


def is_torchdata_asking() -> bool:
    return any(_frames("torchdata.stateful_dataloader"))


def watch_handovers(dataset: object, count: Callable[[bool], None]) -> bool:
    """If a DataLoader is starting workers for the dataset, have it report to `count` each batch
    that it gives its loop, and whether that is an iteration's first."""
    iterator = _caller(_LOADERS, "_process_data")
    if iterator is None or iterator._dataset is not dataset:
        return False
    owner = weakref.ref(iterator)  # its workers end when the loop lets go of it

    def hand_over(*args: Any) -> Any:
        loader: Any = owner()
        batch = type(loader)._process_data(loader, *args)
        count(loader._num_yielded == 0)
        return batch

    iterator._process_data = hand_over
    return True


class AccelerateWrapper(NamedTuple):
    shards_again: bool  # among several processes
    dispatches: bool  # takes each batch apart and joins it again
    skips: bool
    is_starting: bool  # so `set_epoch` is given its own count of iterations, which begins at 0


def accelerate_wrapper() -> AccelerateWrapper:
    """How `accelerator.prepare` has wrapped the DataLoader that is calling, if it has."""
    frames = list(_frames("accelerate.data_loader"))
    owners = {
        type(owner).__name__: owner for f in frames if (owner := f.f_locals.get("self")) is not None
    }
    dispatcher = owners.get("DataLoaderDispatcher")
    is_one_of_several = dispatcher is not None and dispatcher.state.num_processes > 1
    return AccelerateWrapper(
        shards_again=is_one_of_several or "IterableDatasetShard" in owners,
        dispatches=dispatcher is not None,
        skips="SkipDataLoader" in owners,
        is_starting=any(frame.f_code.co_name == "__iter__" for frame in frames),
    )


def lightning_read_ahead() -> list[Any]:
    """The list in which Lightning holds a batch back, when the loader has no length."""
    fetcher = _caller(_LIGHTNING, "prefetch_batches")
    return [] if fetcher is None else fetcher.batches


def _fit_loop_over(loader: object) -> Any:
    loop = _caller(_LIGHTNING, "_combined_loader_states_to_load")
    if loop is None or loop._combined_loader is None:
        return None
    return loop if any(each is loader for each in loop._combined_loader.flattened) else None


def restore_lightning_state(loader: object) -> None:
    """Lightning saves a loader's state at the end of an epoch too, but then does not load it."""
    if loop := _fit_loop_over(loader):
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        loop._combined_loader._load_state_dicts(states)


def lightning_epoch_length(loader: object) -> float:
    """The batches that `fit` takes in an epoch; 0 if it is not training on this loader."""
    loop = _fit_loop_over(loader)
    return loop.max_batches if loop else 0
