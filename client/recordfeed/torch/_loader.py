"""A loader that knows its place, for checkpoints and for the frameworks that make them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error, Warning
from recordfeed._look_ahead import marking_last
from recordfeed._notices import warn_once
from recordfeed.torch import _hosts
from recordfeed.torch._dataset import Dataset
from recordfeed.torch._devices import Copier
from recordfeed.torch._share import Step, pass_after, steps_of, this_worker
from recordfeed.torch._starts import beginning, position_in
from recordfeed.torch._tensors import as_tensor, mapped, pinned

_FOR_WORKERS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class _Parcel(NamedTuple):
    step: Step | None  # None if warnings followed the last batch
    warnings: list[Warning]


class _Parcels(IterableDataset[_Parcel]):
    """What the workers iterate: each batch with its position, whatever the transform made of it."""

    def __init__(self, dataset: Dataset, convert: Callable[[Any], Any]) -> None:
        self._dataset, self._convert = dataset, convert

    def __iter__(self) -> Iterator[_Parcel]:
        dataset, start = self._dataset, self._dataset._starts.current()
        warnings: list[Warning] = []
        for batch, position in steps_of(dataset, start, *this_worker(), warnings.append):
            if self._convert is not default_convert:
                batch = self._convert(batch)
            elif dataset._transform is not None:  # unlike default_convert, this keeps a tuple
                batch = mapped(batch, as_tensor)
            yield _Parcel(Step(batch, position), warnings.copy())
            warnings.clear()
        if warnings:
            yield _Parcel(None, warnings)


class _Sampler:
    """Lightning announces each of its epochs to a loader's sampler."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader._begin_trainers_epoch


class Loader(DataLoader[Any]):
    """A `DataLoader` for a `Dataset`, whose state is that of the last batch that it yielded.

    With `device`, the next batch is copied there while this one is used. Other keywords are
    `DataLoader`'s, such as `persistent_workers`.
    """

    dataset: Dataset
    # For accelerate: `save_state` includes it, and `gather_for_metrics` has no padding to drop.
    use_stateful_dataloader, remainder, end_of_dataloader = True, 0, False

    def __init__(
        self,
        dataset: Dataset,
        num_workers: int = 0,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise Error("a Loader takes a recordfeed.torch.Dataset", "invalid_argument")
        if options.pop("batch_size", None) is not None or not options.get("in_order", True):
            message = "a Loader gives the dataset's own batches, in order; set batch_size there"
            raise Error(message, "invalid_argument")
        super().__init__(dataset, None, num_workers=num_workers, pin_memory=pin_memory, **options)
        self.device = device
        self._workers: tuple[object, DataLoader[_Parcel]] | None = None
        self._positions: list[dict[str, Any]] = []  # before and after the last batch yielded
        self._serial = 0  # of the dataset's start, when they were noted
        self._held_back: list[Any] = []
        self._ended_pass: int | None = None  # in a state just loaded
        self._is_next_pass_empty = False
        self._trainers_epoch: int | None = None
        self._is_prepared = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        _hosts.restore_lightning_state(self)
        self._ended_pass = None
        if self._is_next_pass_empty:
            self._is_next_pass_empty = False
            return
        starts, options = self.dataset._starts, self.dataset._options
        if not any(plain_option(options, name, 0) for name in ("num_epochs", "max_batches")):
            starts.choose(self._position() | {"loaded": False})  # it has no end to start again for
        position = position_in(starts.current())
        self._positions, self._serial = [position], starts.serial()
        self._held_back, own = _hosts.lightning_read_ahead(), self._positions
        with self._known_to_accelerate():
            for (result, position), is_last in marking_last(self._arrivals()):
                if self._positions is own and self._serial == starts.serial():
                    own[:] = own[-1], self._end_pass(position) if is_last else position
                self.end_of_dataloader = is_last
                yield result()
        if len(own) == 1 and self._positions is own and self._serial == starts.serial():
            own[0] = self._end_pass(position)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        self._is_next_pass_empty = epoch == self._ended_pass
        if not self._is_next_pass_empty:
            self._ended_pass = None
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """JSON-safe. It fits any rank, batch size, world size and number of workers."""
        own = {"ended_pass": None, "trainers_epoch": self._trainers_epoch}
        return copy.deepcopy(self.dataset._state) | own | self._position()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)
        self._ended_pass, self._is_next_pass_empty = state.get("ended_pass"), False
        self._trainers_epoch = state.get("trainers_epoch")

    def _position(self) -> dict[str, Any]:
        if self._serial != self.dataset._starts.serial():
            return position_in(self.dataset._starts.current()) | {"ended_pass": self._ended_pass}
        return self._positions[0 if self._held_back else -1]

    def _end_pass(self, last: Mapping[str, Any]) -> dict[str, Any]:
        """A state saved now begins the next pass, unless a loop over epochs asks for this one."""
        following = pass_after(self.dataset._options, last)
        self.dataset._starts.choose(following)
        self._serial = self.dataset._starts.serial()
        is_numbered = following["start_epoch"] != last["start_epoch"]
        return position_in(following) | {"ended_pass": last["start_epoch"] if is_numbered else None}

    def _arrivals(self) -> Iterator[tuple[Callable[[], Any], dict[str, Any]]]:
        copier = Copier(self.device)
        pins_here = self.pin_memory and not self.num_workers and torch.accelerator.is_available()
        for step, warnings in self._parcels():
            for warning in warnings:
                warn_once(warning, self.dataset._warned)
            if step is not None:
                yield copier.start(pinned(step.batch) if pins_here else step.batch), step.position

    def _parcels(self) -> Iterable[_Parcel]:
        parcels = _Parcels(self.dataset, self.collate_fn)
        if not self.num_workers:
            return parcels
        # Persistent workers hold the specs of the state that they were started with.
        if self._workers is None or self._workers[0] is not self.dataset._state:
            options = {name: getattr(self, name) for name in _FOR_WORKERS}
            self._workers = (
                self.dataset._state,
                DataLoader(parcels, None, collate_fn=_same, **options),
            )
        return self._workers[1]

    def _begin_trainers_epoch(self, number: int) -> None:
        """The trainer may end its epochs early, and may have made this loader for a later one."""
        _hosts.restore_lightning_state(self)
        before, self._trainers_epoch = self._trainers_epoch, number
        starts, options, position = self.dataset._starts, self.dataset._options, self._position()
        if before is None:
            if number and starts.is_first() and not position["cursor"]:
                epochs = plain_option(options, "num_epochs", 0) or 1
                starts.choose(beginning(position["start_epoch"] + number * epochs))
        elif number > before and position["batches"]:
            if position["batches"] >= _hosts.lightning_epoch_length(self):
                starts.choose(pass_after(options, position))
            elif position_in(position) != position_in(starts.current()):  # `max_steps` cut it short
                starts.choose(position | {"loaded": True})

    @property
    def sampler(self) -> Any:
        """Made anew each time, since a cycle would keep persistent workers alive."""
        return _Sampler(self)

    @sampler.setter
    def sampler(self, _: Any) -> None:
        pass

    @property
    def _is_accelerate_prepared(self) -> bool:
        """So `accelerator.prepare` does not wrap it, and shard it again."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        from accelerate import PartialState

        self._is_prepared = True
        self.device = PartialState().device if self.device is None else self.device

    @contextmanager
    def _known_to_accelerate(self) -> Iterator[None]:
        """Its gradient accumulation steps at the end of the loader that is being iterated."""
        self.end_of_dataloader = False
        if not self._is_prepared:
            yield
            return
        from accelerate.state import GradientState

        GradientState()._add_dataloader(self)
        try:
            yield
        finally:
            GradientState()._remove_dataloader(self)


def _same(parcel: Any) -> Any:
    return parcel
