"""The dataset."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from recordfeed._batch import Batch
from recordfeed._client import Client
from recordfeed._core.attempts import Attempts
from recordfeed._core.calls import Pattern, with_pattern
from recordfeed._core.wire_json import given_options, plain_option
from recordfeed._errors import Error, Warning
from recordfeed._link import complete
from recordfeed._notices import warn_once
from recordfeed.torch import _hosts
from recordfeed.torch._ranks import Place, place_in_group, rank_options
from recordfeed.torch._share import Share, this_worker
from recordfeed.torch._starts import Start, Starts, beginning, position_in
from recordfeed.torch._tensors import TensorBatch, _tensor_batch, as_tensor

_USE_LOADER = "use recordfeed.torch.Loader(dataset) in place of the DataLoader"
_DATASETS: "weakref.WeakSet[Dataset]" = weakref.WeakSet()


class Dataset(IterableDataset[Any]):
    """Whole batches of tensors, for a `Loader` or for `DataLoader(dataset, batch_size=None)`.

    It takes the options of `Client.stream`, and finds `rank` and `world_size` by itself. The
    batches and their order are the same with any number of workers, in which `transform` runs.
    If that returns a mapping, the result keeps the batch's `cursor` and other attributes.
    Iterating again gives the next pass or, if the last one was left unfinished, that one anew.
    """

    def __init__(
        self,
        client: Client | str | Sequence[str],
        file_pattern: Pattern | None = None,
        *,
        transform: Callable[[Batch], Any] | None = None,
        **options: Any,
    ) -> None:
        options = with_pattern(file_pattern, given_options(options, options))
        if "step_offset" in options or "step_stride" in options:
            raise Error("the dataset sets step_offset and step_stride itself", "invalid_argument")
        cursor = options.pop("cursor", None)
        self._client = client if isinstance(client, Client) else Client(client)
        self._options = options
        self._transform = transform
        self._starts = Starts()
        self._iterations = 0
        self._warned: set[str] = set()
        self._trainers_place: Place | None = None
        self._is_watched = False  # whether its DataLoader reports the batches that the loop takes
        self._is_dispatched = False  # by accelerate
        _DATASETS.add(self)
        # Each pass may have new workers. They wait for a server only if it has once been reached.
        servers, rank = self._client._servers, self._ranked_options(needs_rank=False)
        complete(servers, Attempts(servers, plain_option(rank, "rank", 0)).call("GET", "/healthz"))
        self.load_state_dict(self._client.stream(**options).state_dict() | {"cursor": cursor})

    def __getstate__(self) -> dict[str, Any]:
        self._prepare_for_workers()
        return vars(self) | {"_trainers_place": place_in_group()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        _DATASETS.add(self)

    def __len__(self) -> int:
        stream = self._client.stream(**self._ranked_options(needs_rank=False))
        stream._warned = self._warned
        return len(stream)

    def __iter__(self) -> Iterator[Any]:
        self._iterations += 1
        if (info := get_worker_info()) is None:
            self._warn_of_blind_skipping()
            return Share(self, 0, 1, self._iterations)
        # The loader draws a seed for each set of workers that it starts.
        return Share(self, *this_worker(), (info.seed - info.id) % (1 << 62) + self._iterations)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        wrapper = _hosts.accelerate_wrapper()
        if wrapper.shards_again and plain_option(self._options, "world_size", 0) != 1:
            message = "accelerate would split the batches that are already this rank's own"
            raise Error(f"{message}; {_USE_LOADER}", "invalid_argument")
        self._is_dispatched |= wrapper.dispatches
        start = self._starts.current()
        if not wrapper.is_starting and (epoch != start["start_epoch"] or not start["loaded"]):
            self._starts.choose(beginning(int(epoch)))

    def state_dict(self, batch: Batch | None = None) -> Any:
        """The state just after `batch`, which must be named because workers read ahead."""
        if batch is None and _hosts.is_torchdata_asking():
            return None  # it saves the iterator's state too, and that is enough
        if not isinstance(batch, TensorBatch) or not hasattr(batch, "position"):
            message = "give the last batch that the loop has finished, as a mapping"
            raise Error(f"{message}, or {_USE_LOADER} and save its state", "invalid_argument")
        return copy.deepcopy(self._state) | batch.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._starts.choose(self._adopt(state))

    def _adopt(self, state: Mapping[str, Any]) -> Start:
        """Takes the state's specs, and settles inference once for all workers."""
        stream = self._client.stream(**self._ranked_options(needs_rank=False))
        stream._warned = self._warned
        stream.load_state_dict(state)
        stream._pass_options()
        self._state = stream.state_dict()
        return position_in(self._state) | {"loaded": True}

    def _ranked_options(self, needs_rank: bool = True) -> dict[str, Any]:
        inherited = None if get_worker_info() is None else self._trainers_place
        return rank_options(self._options, inherited, needs_rank)

    def _transformed(self, batch: Batch, position: dict[str, Any]) -> Any:
        fields = vars(batch) | {"position": position}
        result = _tensor_batch(batch, fields)
        if self._transform is not None:
            result = self._transform(result)
            if isinstance(result, Mapping):
                result = _tensor_batch(result, fields)
        if self._is_dispatched:
            _check_dispatchable(result)
        return result

    def _prepare_for_workers(self) -> None:
        """Called whenever it is about to be copied into another process."""
        if get_worker_info() is None:
            self._starts.claim()
            self._is_watched = _hosts.watch_handovers(self, self._starts.hand_over)
            if self._is_watched:
                self._starts.expect_handovers()
                self._warn_of_blind_skipping()

    def _warn_of_blind_skipping(self) -> None:
        """Hugging Face's Trainer resumes so, and its `set_epoch` then reaches nothing."""
        if self._starts.is_first() and _hosts.accelerate_wrapper().skips:
            message = (
                "skip_first_batches is skipping into the first pass, since no epoch was set; to "
                "resume a later one, call set_epoch before it, as docs/frameworks.md shows"
            )
            warn_once(Warning(message, "unknown_epoch"), self._warned)


def _check_dispatchable(first: Any) -> None:
    while isinstance(first, Mapping | list | tuple):
        first = next(iter(first.values() if isinstance(first, Mapping) else first), None)
    if not isinstance(as_tensor(first), torch.Tensor):
        message = "accelerate counts a batch's rows by its first feature, which must be a tensor"
        raise Error(f"{message}; {_USE_LOADER}", "invalid_argument")


def _before_fork() -> None:
    for dataset in list(_DATASETS):
        dataset._prepare_for_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
