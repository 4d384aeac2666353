"""A loader that knows its place, for checkpoints and for the frameworks that make them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error, Warning
from recordfeed._look_ahead import marking_last
from recordfeed._notices import warn_once
from recordfeed.torch import _accelerate, _lightning
from recordfeed.torch._dataset import Dataset
from recordfeed.torch._devices import Copier, can_pin
from recordfeed.torch._share import Fill, Step, steps_of, this_worker
from recordfeed.torch._starts import beginning, position_in
from recordfeed.torch._tensors import as_tensor, mapped, pinned

_WORKER_OPTIONS = (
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
    """What a worker sends to the training process."""

    step: Step | None  # None if warnings followed the last batch
    warnings: list[Warning]


class _Parcels(IterableDataset[_Parcel]):
    """What the workers iterate: each batch with its position, whatever the transform made of it."""

    def __init__(self, dataset: Dataset, convert: Callable[[Any], Any], fill: Fill) -> None:
        self._dataset, self._convert, self._fill = dataset, convert, fill

    def __iter__(self) -> Iterator[_Parcel]:
        dataset, start = self._dataset, self._dataset._starts.chosen()
        warnings: list[Warning] = []
        for step in steps_of(dataset, start, *this_worker(), self._fill, warnings.append):
            if self._convert is not default_convert:
                step = step._replace(batch=self._convert(step.batch))
            elif dataset._transform is not None:  # unlike default_convert, this keeps a tuple
                step = step._replace(batch=mapped(step.batch, as_tensor))
            yield _Parcel(step, warnings.copy())
            warnings.clear()
        if warnings:
            yield _Parcel(None, warnings)


class _Sampler:
    """Lightning announces each of its epochs to a loader's sampler."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader._begin_lightning_epoch


class Loader(DataLoader[Any]):
    """A `DataLoader` for a `Dataset`, whose state is that of the last batch that it yielded.

    With `device`, the next batch is copied there while this one is used. Other keywords are
    `DataLoader`'s, such as `persistent_workers`.
    """

    dataset: Dataset
    # accelerate reads these. `save_state` includes a stateful loader. At the last batch, gradient
    # accumulation steps, and `gather_for_metrics` keeps `remainder` rows unless that is 0.
    use_stateful_dataloader, end_of_dataloader, remainder = True, False, 0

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
        self._workers: tuple[object, Fill, DataLoader[_Parcel]] | None = None
        self._positions: list[dict[str, Any]] = []  # before and after the last batch yielded
        self._serial = 0  # of the dataset's start, when those positions were noted
        self._read_ahead: list[Any] = []  # the batch that Lightning has taken and not yet used
        self._ended_pass: int | None = None  # the one that had just ended, in a state just loaded
        self._is_next_pass_empty = False
        self._lightning_epoch: int | None = None
        self._is_prepared = False  # by accelerate
        self._epoch_serial = 0  # of the dataset's start, when `set_epoch` chose it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        trainer, starts = _lightning.running_trainer(), self.dataset._starts
        if is_fitting := _lightning.is_training_on(trainer, self):
            _lightning.restore_loader_states(trainer)
        self._ended_pass = None
        if self._is_next_pass_empty:
            self._is_next_pass_empty = False
            return
        if self._goes_on_after_break():
            self._go_on_from(self._position())
        position = position_in(starts.begin())
        positions = self._positions = [position]
        self._serial = starts.serial()
        self._read_ahead = _lightning.batches_read_ahead(trainer) if is_fitting else []

        def is_current() -> bool:
            """A newer iteration, `set_epoch` or a loaded state takes over from this one."""
            return self._positions is positions and self._serial == starts.serial()

        # Lightning announces its own epochs, and its validation should see the same records
        # each time that it is cut short.
        moves_on_if_left = trainer is None or (trainer.training and not is_fitting)
        accelerator = _accelerate.state() if self._is_prepared else None
        self.end_of_dataloader = False
        with _accelerate.as_active_loader(self) if accelerator else nullcontext():
            arrivals = marking_last(self._arrivals(accelerator))
            for taken, ((batch_on_device, step), is_last) in enumerate(arrivals, 1):
                if is_current():
                    after = self._end_pass(step.position) if is_last else step.position
                    positions[:] = positions[-1], after
                    if moves_on_if_left and taken > 1 and not is_last:  # one batch is only a look
                        starts.choose_if_left(starts.pass_after(step.position))
                self.end_of_dataloader = is_last
                self.remainder = self._real_rows_gathered(step, accelerator) if is_last else 0
                yield batch_on_device()
        if len(positions) == 1 and is_current():
            positions[0] = self._end_pass(position)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        self._is_next_pass_empty = epoch == self._ended_pass
        if not self._is_next_pass_empty:
            self._ended_pass = None
            self.dataset._starts.choose_epoch(int(epoch))
            self._epoch_serial = self.dataset._starts.serial()

    def state_dict(self) -> dict[str, Any]:
        """JSON-safe. It fits any rank, batch size, world size and number of workers."""
        own = {"ended_pass": None, "trainers_epoch": self._lightning_epoch}
        return copy.deepcopy(self.dataset._state) | own | self._position()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)
        self._ended_pass, self._is_next_pass_empty = state.get("ended_pass"), False
        self._lightning_epoch = state.get("trainers_epoch")

    def _option(self, name: str) -> int:
        return plain_option(self.dataset._options, name, 0)

    def _goes_on_after_break(self) -> bool:
        """An endless stream has no next pass, so a new loop takes up where the last one stopped."""
        return not self._option("num_epochs") and not self._option("max_batches")

    def _go_on_from(self, position: Mapping[str, Any]) -> None:
        starts = self.dataset._starts
        if position_in(position) != position_in(starts.current()):
            starts.choose(position_in(position) | {"loaded": False})

    def _position(self) -> dict[str, Any]:
        if self._serial != self.dataset._starts.serial():
            return position_in(self.dataset._starts.current()) | {"ended_pass": self._ended_pass}
        return self._positions[0 if self._read_ahead else -1]

    def _end_pass(self, last: Mapping[str, Any]) -> dict[str, Any]:
        """A state saved now begins the next pass, unless a loop over epochs asks for this one."""
        starts = self.dataset._starts
        following = starts.pass_after(last)
        starts.choose(following)
        self._serial = starts.serial()
        is_numbered = following["start_epoch"] != last["start_epoch"]
        return position_in(following) | {"ended_pass": last["start_epoch"] if is_numbered else None}

    def _arrivals(self, accelerator: Any) -> Iterator[tuple[Callable[[], Any], Step]]:
        """Yield each step, with a function that returns its batch once that is on the device."""
        copier = Copier(accelerator.device if accelerator and self.device is None else self.device)
        pins_here = self.pin_memory and not self.num_workers and can_pin()
        for step, warnings in self._parcels(self._fill(accelerator)):
            for warning in warnings:
                warn_once(warning, self.dataset._warned)
            if step is not None:
                batch = pinned(step.batch) if pins_here else step.batch
                yield copier.start(batch), step._replace(batch=None)

    def _fill(self, accelerator: Any) -> Fill:
        """accelerate gathers only tensors of one shape."""
        return Fill.EQUAL_BATCHES if accelerator else Fill.NOTHING

    def _parcels(self, fill: Fill) -> Iterable[_Parcel]:
        parcels, state = _Parcels(self.dataset, vars(self)["collate_fn"], fill), self.dataset._state
        if not self.num_workers:
            return parcels
        # Persistent workers keep the feature specs and the fill that they were started with.
        if self._workers is None or self._workers[0] is not state or self._workers[1] is not fill:
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            self._workers = state, fill, DataLoader(parcels, None, collate_fn=_same, **options)
        return self._workers[2]

    # Lightning

    @property
    def sampler(self) -> Any:
        """Made anew each time, since a cycle would keep persistent workers alive."""
        return _Sampler(self)

    @sampler.setter
    def sampler(self, _: Any) -> None:
        pass

    def _begin_lightning_epoch(self, number: int) -> None:
        """Lightning may end its epochs early, and may have made this loader for a later one."""
        trainer = _lightning.running_trainer()
        if not _lightning.is_training_on(trainer, self):
            return
        _lightning.restore_loader_states(trainer)
        before, self._lightning_epoch = self._lightning_epoch, number
        starts, position = self.dataset._starts, self._position()
        if before is None:
            if number and starts.is_first() and not position["cursor"]:
                epochs = self._option("num_epochs") or 1
                starts.choose(beginning(position["start_epoch"] + number * epochs))
        elif number > before and position["batches"]:
            if position["batches"] >= trainer.num_training_batches:
                starts.choose(starts.pass_after(position))
            else:  # `max_steps` stopped the last epoch, which has more to give
                self._go_on_from(position)

    # accelerate

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this first, and leaves alone a loader that says yes.

        If a later accelerate stops asking, it wraps the dataset, and `Dataset.set_epoch` refuses.
        """
        self._is_prepared = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _real_rows_gathered(self, step: Step, accelerator: Any) -> int:
        """A gathered step begins with its real rows only if each process had its own slice."""
        if not accelerator or not step.step_size:
            return 0
        world_size = plain_option(self.dataset._ranked_options(), "world_size", 1)
        return step.step_size if world_size == accelerator.num_processes else 0

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """`skip_first_batches` makes a plain loader of the dataset and this function.

        That loader skips from wherever the dataset is, so it is refused unless that is known to
        be the start of the right epoch.
        """
        starts, convert = self.dataset._starts, vars(self)["collate_fn"]
        is_at_start = not starts.chosen()["cursor"]
        if self._goes_on_after_break():
            return convert if is_at_start else _refuse_to_skip
        was_epoch_set = self._epoch_serial == starts.serial() and self._option("num_epochs") == 1
        return convert if is_at_start and was_epoch_set and _has_length(self) else _refuse_to_skip

    @collate_fn.setter
    def collate_fn(self, convert: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = convert


def _same(parcel: Any) -> Any:
    return parcel


def _has_length(loader: Loader) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True


def _refuse_to_skip(batch: Any) -> NoReturn:
    raise Error(
        "skipping batches would not resume this Loader at the right one. Load its state instead, "
        "as accelerate's load_state does, or use recordfeed.huggingface.Trainer",
        "invalid_argument",
    )
