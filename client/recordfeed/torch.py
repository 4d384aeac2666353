"""A PyTorch dataset. Importing this module imports torch; `import recordfeed` does not."""

import copy
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from recordfeed._batch import Batch, Padded, Ragged, Sparse
from recordfeed._client import Client
from recordfeed._core.attempts import Attempts
from recordfeed._core.calls import Pattern
from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error
from recordfeed._link import complete
from recordfeed._passes import looking_ahead

__all__ = ["Dataset"]

_MOST_WORKERS = 1024
_POSITION_BYTES = 1 << 15
_CHOSEN, _CURRENT, _FOLLOWING = range(3)
# Below this, a worker's pipe is far quicker than a piece of shared memory for each tensor.
_PIPED_BYTES = 1 << 18
_PIPED_TYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIlLefd"}


def _mapped(feature: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(feature, Ragged):
        return Ragged(convert(feature.values), tuple(map(convert, feature.row_splits)))
    if isinstance(feature, Sparse | Padded):
        return type(feature)(**{name: convert(part) for name, part in vars(feature).items()})
    return convert(feature)


def _as_tensor(value: Any) -> Any:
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


class _TensorBatch(Batch):
    position: dict[str, Any]

    def __copy__(self) -> "_TensorBatch":
        twin = _TensorBatch(self)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        features = {name: _mapped(value, _as_array_if_small) for name, value in self.items()}
        return _tensor_batch, (features, vars(self))


def _tensor_batch(features: Mapping[str, Any], fields: Mapping[str, Any]) -> _TensorBatch:
    batch = _TensorBatch({name: _mapped(value, _as_tensor) for name, value in features.items()})
    vars(batch).update(fields)
    return batch


class _WorkerError(Error):
    """The loader rebuilds a worker's exception from its traceback's text, and nothing else.

    So that text ends in a line of JSON that holds the code and the details.
    """

    def __init__(self, text: str) -> None:
        line = text.rstrip().rpartition("\n")[2]
        error = Error.from_json(json.loads(line))
        super().__init__(error.message, error.code, error.details)
        self.args = (line,)

    @classmethod
    def carrying(cls, error: Error) -> "_WorkerError":
        line = json.dumps({"code": error.code, "message": error.message, **error.details})
        carrier = cls(line)
        carrier.add_note(line)
        return carrier


class _Progress:
    """Where the next pass starts. Workers hold copies of the dataset, so it is in shared memory.

    The trainer writes only the CHOSEN start. Workers write the others, and repeat its serial
    number in them, so one that is late to finish cannot undo a newer choice.
    """

    def __init__(self) -> None:
        finished = torch.zeros(_MOST_WORKERS, dtype=torch.int64)
        self.__setstate__((torch.zeros(3, _POSITION_BYTES, dtype=torch.uint8), finished))
        self._write(_CHOSEN, {"serial": 0})
        self._write(_CURRENT, {"serial": -1})

    def __getstate__(self) -> tuple[Any, Any]:
        return self._starts, self._finished

    def __setstate__(self, tensors: tuple[Any, Any]) -> None:
        self._starts, self._finished = (tensor.share_memory_() for tensor in tensors)

    def start(self) -> dict[str, Any]:
        chosen, current = self._read(_CHOSEN), self._read(_CURRENT)
        return current if current["serial"] == chosen["serial"] else chosen

    def choose(self, start: Mapping[str, Any]) -> None:
        self._write(_CHOSEN, {**start, "serial": self._read(_CHOSEN)["serial"] + 1})

    def finish(self, worker: int, workers: int, attempt: int, following: Any) -> None:
        """Move on once every worker has finished the same attempt at the pass."""
        if following:
            self._write(_FOLLOWING, following)
        self._finished[worker::workers] = attempt
        if (self._finished == attempt).all():
            self._starts[_CURRENT] = self._starts[_FOLLOWING]
            self._finished.zero_()

    def _read(self, slot: int) -> dict[str, Any]:
        return dict(json.loads(self._starts[slot].numpy().tobytes()))

    def _write(self, slot: int, start: Mapping[str, Any]) -> None:
        if len(text := json.dumps(start).encode()) > _POSITION_BYTES:
            raise Error("the cursor is too long to be one of ours", "invalid_argument")
        self._starts[slot].numpy()[:] = np.frombuffer(text.ljust(_POSITION_BYTES), np.uint8)


class Dataset(IterableDataset[Any]):
    """Whole batches of tensors, for `DataLoader(dataset, batch_size=None)`.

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
        options = {name: value for name, value in options.items() if value is not None}
        if "step_offset" in options or "step_stride" in options:
            raise Error("the dataset sets step_offset and step_stride itself", "invalid_argument")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if plain_option(options, "world_size", world_size) == 1:  # every rank wants all the data
            rank = 0
        cursor = options.pop("cursor", None)
        self._client = client if isinstance(client, Client) else Client(client)
        self._options: dict[str, Any] = {
            "file_pattern": file_pattern,
            "rank": rank,
            "world_size": world_size,
            **options,
        }
        self._transform = transform
        self._progress = _Progress()
        self._iterations = 0
        # Each pass may have new workers. They wait for a server only if it has once been reached.
        complete(
            self._client._servers, Attempts(self._client._servers, rank).call("GET", "/healthz")
        )
        self.load_state_dict(self._client.stream(**self._options).state_dict() | {"cursor": cursor})

    def __len__(self) -> int:
        return len(self._client.stream(**self._options))

    def __iter__(self) -> Iterator[Any]:
        self._iterations += 1
        if (info := get_worker_info()) is None:
            yield from self._share(0, 1, self._iterations)
            return
        try:
            # The loader draws a seed for each set of workers that it starts.
            attempt = (info.seed - info.id) % (1 << 62) + self._iterations
            yield from self._share(info.id, info.num_workers, attempt)
        except Error as error:
            raise _WorkerError.carrying(error) from None

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        start = self._progress.start()
        if epoch != start["start_epoch"] or not start["loaded"]:
            self._progress.choose(_beginning(int(epoch)))

    def state_dict(self, batch: Batch) -> dict[str, Any]:
        """The state just after `batch`, which must be named because workers read ahead."""
        if not isinstance(batch, _TensorBatch):
            raise Error("give the last batch that the loop has finished", "invalid_argument")
        return copy.deepcopy(self._state) | batch.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stream = self._client.stream(**self._options)
        stream.load_state_dict(state)
        stream._pass_options()  # settles inference, once for all workers
        self._state = stream.state_dict()
        position = {name: self._state[name] for name in ("start_epoch", "cursor", "batches")}
        self._progress.choose(position | {"loaded": True})

    def _share(self, worker: int, workers: int, attempt: int) -> Iterator[Any]:
        start, limit = self._progress.start(), plain_option(self._options, "max_batches", 0)
        epoch, done = start["start_epoch"], start["batches"]
        numbers = range(done + worker + 1, (limit or sys.maxsize - 1) + 1, workers)
        own: dict[str, Any] = {
            "step_offset": worker,
            "step_stride": workers,
            "max_batches": limit and len(numbers),
        }
        stream = self._client.stream(
            **self._options | own | {"start_epoch": epoch, "cursor": start["cursor"]}
        )
        stream.load_state_dict(self._state | {"start_epoch": epoch, "cursor": None, "batches": 0})

        def finish() -> None:
            following = None
            if epochs := plain_option(self._options, "num_epochs", 0):
                following = start | _beginning(epoch + epochs)
            elif limit in numbers or done >= limit:  # an endless stream goes on where it stopped
                cursor = stream.state_dict()["cursor"] or start["cursor"]
                following = start | _beginning(epoch) | {"cursor": cursor}
            self._progress.finish(worker, workers, attempt, following)

        with stream:
            batches = looking_ahead(stream if numbers else (), finish)
            for batch, number in zip(batches, numbers, strict=False):
                position = {"start_epoch": epoch, "cursor": batch.cursor, "batches": number}
                yield self._finished(batch, position)

    def _finished(self, batch: Batch, position: dict[str, Any]) -> Any:
        fields = vars(batch) | {"position": position}
        tensors = _tensor_batch(batch, fields)
        if self._transform is None:
            return tensors
        result = self._transform(tensors)
        return _tensor_batch(result, fields) if isinstance(result, Mapping) else result


def _beginning(epoch: int) -> dict[str, Any]:
    return {"start_epoch": epoch, "cursor": None, "batches": 0, "loaded": False}
