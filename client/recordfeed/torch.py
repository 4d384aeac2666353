"""A PyTorch dataset. Importing this module imports torch; `import recordfeed` does not."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from recordfeed._batch import Batch, Padded, Ragged, Sparse
from recordfeed._client import Client, Pattern
from recordfeed._errors import Error
from recordfeed._json import plain_option

__all__ = ["Dataset"]

_MOST_WORKERS = 1024
_POSITION_BYTES = 1 << 15
# Below this, a worker's pipe is far quicker than a piece of shared memory for each tensor.
_PIPED_BYTES = 1 << 18


def _shared(tensor: Any) -> Any:
    return tensor.share_memory_()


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
    if is_plain and value.nbytes < _PIPED_BYTES and value.dtype != torch.bfloat16:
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


class Dataset(IterableDataset[Any]):
    """Whole batches of tensors, for `DataLoader(dataset, batch_size=None)`.

    It takes the options of `Client.stream`, and finds `rank` and `world_size` by itself. The
    batches and their order are the same with any number of workers, in which `transform` runs.
    If that returns a mapping, the result keeps the batch's `cursor` and other attributes.
    """

    def __init__(
        self,
        client: Client | str | Sequence[str],
        file_pattern: Pattern | None = None,
        *,
        transform: Callable[[Batch], Any] | None = None,
        **options: Any,
    ) -> None:
        if "step_offset" in options or "step_stride" in options:
            raise Error("the dataset sets step_offset and step_stride itself", "invalid_argument")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if options.get("world_size") == 1:  # every rank wants all the data
            rank = 0
        cursor = options.pop("cursor", None)
        self._client = client if isinstance(client, Client) else Client(client)
        self._options = {
            "file_pattern": file_pattern,
            "rank": rank,
            "world_size": world_size,
            **options,
        }
        self._transform = transform
        # Workers hold copies of the dataset, so what changes lives in shared memory: the passes
        # that each has finished, and where the current pass and the next one start.
        self._passes = _shared(torch.zeros(_MOST_WORKERS, dtype=torch.int64))
        self._starts = _shared(torch.zeros(2, _POSITION_BYTES, dtype=torch.uint8))
        stream = self._client.stream(**self._options)
        stream._pass_options()  # settles inference, once for all workers
        self.load_state_dict(stream.state_dict() | {"cursor": cursor})

    def __len__(self) -> int:
        return len(self._client.stream(**self._options))

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        number = int(self._passes.min())
        start, limit = self._read_start(number), plain_option(self._options, "max_batches", 0)
        share = len(range(start["batches"] + worker, limit, workers))
        position = start
        if share or not limit:
            own: dict[str, Any] = {
                "step_offset": worker,
                "step_stride": workers,
                "max_batches": share,
            }
            own |= {"start_epoch": start["start_epoch"], "cursor": start["cursor"]}
            with self._client.stream(**self._options | own) as stream:
                stream.load_state_dict(self._state | start | {"cursor": None, "batches": 0})
                for count, batch in enumerate(stream):
                    batches = start["batches"] + worker + count * workers + 1
                    position = start | {"cursor": batch.cursor, "batches": batches}
                    yield self._finished(batch, position)
        if epochs := plain_option(self._options, "num_epochs", 0):
            following = {"start_epoch": start["start_epoch"] + epochs, "cursor": None}
            self._write_start(number + 1, following | {"batches": 0})
        elif position["batches"] >= limit:
            self._write_start(number + 1, position | {"batches": 0})
        self._passes[worker::workers] = number + 1

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A state just loaded for that pass is kept."""
        if self._passes.max() or epoch != self._read_start(0)["start_epoch"]:
            self._restart({"start_epoch": int(epoch), "cursor": None, "batches": 0})

    def state_dict(self, batch: Batch) -> dict[str, Any]:
        """The state just after `batch`, which must be named because workers read ahead."""
        if not isinstance(batch, _TensorBatch):
            raise Error("give the last batch that the loop has finished", "invalid_argument")
        return self._state | batch.position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stream = self._client.stream(**self._options)
        stream.load_state_dict(state)
        self._state = stream.state_dict()
        self._restart({name: self._state[name] for name in ("start_epoch", "cursor", "batches")})

    def _finished(self, batch: Batch, position: dict[str, Any]) -> Any:
        fields = vars(batch) | {"position": position}
        tensors = _tensor_batch(batch, fields)
        if self._transform is None:
            return tensors
        result = self._transform(tensors)
        return _tensor_batch(result, fields) if isinstance(result, Mapping) else result

    def _restart(self, start: Mapping[str, Any]) -> None:
        self._passes.zero_()
        self._write_start(0, start)

    def _read_start(self, number: int) -> dict[str, Any]:
        return dict(json.loads(self._starts[number % 2].numpy().tobytes()))

    def _write_start(self, number: int, start: Mapping[str, Any]) -> None:
        text = json.dumps(start).encode().ljust(_POSITION_BYTES)
        self._starts[number % 2].numpy()[:] = np.frombuffer(text, np.uint8)
