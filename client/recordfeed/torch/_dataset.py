"""The dataset: a stream's options and position, in a form that a loader's workers can copy."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch.utils.data import IterableDataset, get_worker_info

from recordfeed._batch import Batch
from recordfeed._client import Client
from recordfeed._core.attempts import Attempts
from recordfeed._core.calls import Pattern, with_pattern
from recordfeed._core.wire_json import given_options, plain_option
from recordfeed._errors import Error
from recordfeed._link import complete
from recordfeed._notices import allowed_codes
from recordfeed._ranks import Place, with_ranks
from recordfeed.torch import _accelerate, _lightning
from recordfeed.torch._ranks import find_place
from recordfeed.torch._same_files import Group, find_group
from recordfeed.torch._share import Fill, Share
from recordfeed.torch._starts import Start, Starts, position_in
from recordfeed.torch._tensors import TensorBatch, _tensor_batch

_DATASETS: "weakref.WeakSet[Dataset]" = weakref.WeakSet()


class _Launch(NamedTuple):
    """What only the training process can find out. Its workers get a copy."""

    place: Place
    group: Group | None
    fill: Fill


def _find_launch() -> _Launch:
    trainer, fill = _lightning.running_trainer(), Fill.NOTHING
    # Prediction logs nothing, and would return a copy's result as if it were a record's.
    if trainer and not trainer.predicting:
        _lightning.keep_means_exact(trainer)
        fill = Fill.NO_EMPTY_BATCH  # an empty batch's mean is NaN, even with a weight of 0
    return _Launch(find_place(), find_group(), fill)


class Dataset(IterableDataset[Any]):
    """Whole batches of tensors, for a `Loader` or for `DataLoader(dataset, batch_size=None)`.

    It takes the options of `Client.stream`, and finds `rank` and `world_size` by itself. The
    batches and their order are the same with any number of workers, in which `transform` runs.
    If that returns a mapping, the result keeps the batch's `cursor` and other attributes.
    Iterating again gives the next pass, even if the loop left the last one early.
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
        self._starts = Starts(options)
        self._warned = allowed_codes(options)
        self._inherited_launch: _Launch | None = None
        self._was_iterator_saved = False
        _DATASETS.add(self)
        # Each pass may have new workers. They wait for a server only if it has once been reached.
        servers, rank = self._client._servers, self._ranked_options(must_be_sure=False)
        complete(servers, Attempts(servers, plain_option(rank, "rank", 0)).call("GET", "/healthz"))
        self.load_state_dict(self._client.stream(**options).state_dict() | {"cursor": cursor})

    def __getstate__(self) -> dict[str, Any]:
        self._prepare_for_worker()
        return vars(self).copy()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        _DATASETS.add(self)

    def __len__(self) -> int:
        stream = self._client.stream(**self._ranked_options(must_be_sure=False))
        stream._warned = self._warned
        return len(stream)

    def __iter__(self) -> Iterator[Any]:
        return Share(self)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        _accelerate.refuse_if_wrapping(self)  # its loaders call this whenever they start
        self._starts.choose_epoch(int(epoch))

    def state_dict(self, batch: Batch | None = None) -> Any:
        """Return the state just after `batch`, which must be named because workers read ahead."""
        was_iterator_saved, self._was_iterator_saved = self._was_iterator_saved, False
        if batch is None and was_iterator_saved:
            return None  # torchdata asks next for the dataset's state, but the iterator's is enough
        if not isinstance(batch, TensorBatch) or not hasattr(batch, "position"):
            message = (
                "give the last batch that the loop has finished, as a mapping, or use "
                "recordfeed.torch.Loader(dataset) in place of the DataLoader and save its state"
            )
            raise Error(message, "invalid_argument")
        return copy.deepcopy(self._state) | batch.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._starts.choose(self._adopt(state))

    def _adopt(self, state: Mapping[str, Any]) -> Start:
        """Take the state's feature specs, or infer them once for all workers. Return its start."""
        stream = self._client.stream(**self._ranked_options(must_be_sure=False))
        stream._warned = self._warned
        stream.load_state_dict(state)
        stream._pass_options()
        self._state = stream.state_dict()
        return position_in(self._state) | {"loaded": True}

    def _copy_with(self, **options: Any) -> Self:
        """Return a dataset that starts where this one would, and then keeps its own place."""
        twin = copy.copy(self)
        twin._options = self._options | options
        twin._starts = Starts(twin._options)
        twin._starts.choose(self._starts.current())
        return twin

    def _launch(self) -> _Launch:
        inherited = self._inherited_launch if get_worker_info() else None
        return inherited or _find_launch()

    def _ranked_options(self, must_be_sure: bool = True) -> dict[str, Any]:
        return with_ranks(self._options, lambda: self._launch().place, must_be_sure)

    def _transformed(self, batch: Batch, position: dict[str, Any]) -> Any:
        fields = vars(batch) | {"position": position}
        result = _tensor_batch(batch, fields)
        if self._transform is not None:
            result = self._transform(result)
            if isinstance(result, Mapping):
                result = _tensor_batch(result, fields)
        return result

    def _prepare_for_worker(self) -> None:
        """Called whenever the dataset is about to be copied into another process."""
        if get_worker_info() is None:
            self._starts.note_copy()
            self._inherited_launch = _find_launch()


def _before_fork() -> None:
    for dataset in list(_DATASETS):
        dataset._prepare_for_worker()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
