"""Where a dataset's next pass starts. Workers hold copies of it, so that is in shared memory."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import get_worker_info

from recordfeed._errors import Error

Start: TypeAlias = dict[str, Any]
"""A saved state's `start_epoch`, `cursor` and `batches`, and whether they were just `loaded`."""

_MOST_WORKERS = 1024
_START_BYTES = 1 << 15
_CHOSEN, _CURRENT, _FOLLOWING = range(3)
_FINISHED, _SENT = range(2)  # for each worker: the attempt, and the batches that it sent


def beginning(epoch: int, cursor: str | None = None) -> Start:
    return {"start_epoch": epoch, "cursor": cursor, "batches": 0, "loaded": False}


def position_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state[name] for name in ("start_epoch", "cursor", "batches")}


class Starts:
    """The trainer writes only the CHOSEN start. Workers write the others, and repeat its serial
    number in them, so one that is late to finish cannot undo a newer choice.
    """

    def __init__(self) -> None:
        slots = torch.zeros(3, _START_BYTES, dtype=torch.uint8)
        workers = torch.zeros(2, _MOST_WORKERS, dtype=torch.int64)
        self.__setstate__((os.getpid(), slots, workers, torch.zeros(1, dtype=torch.int64)))
        self._write(_CHOSEN, {"serial": 0})
        self._write(_CURRENT, {"serial": -1})

    def __getstate__(self) -> tuple[Any, ...]:
        self.claim()
        return self._trainer, *self._memory

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._trainer, *tensors = state
        self._memory = [tensor.share_memory_() for tensor in tensors]
        self._slots, self._workers, self._handed = (tensor.numpy() for tensor in self._memory)

    def claim(self) -> None:
        """Ranks that were forked or spawned with one dataset must each keep their own place."""
        if self._trainer != os.getpid() and get_worker_info() is None:
            copies = [torch.from_numpy(tensor.numpy().copy()) for tensor in self._memory]
            self.__setstate__((os.getpid(), *copies))

    def current(self) -> Start:
        chosen, current = self._read(_CHOSEN), self._read(_CURRENT)
        return current if current["serial"] == chosen["serial"] else chosen

    def serial(self) -> int:
        return int(self._read(_CHOSEN)["serial"])

    def is_first(self) -> bool:
        """Whether nothing has been chosen since the dataset was made."""
        return self.serial() == 1

    def choose(self, start: Start) -> None:
        self._write(_CHOSEN, {**start, "serial": self.serial() + 1})

    def resume(self, start: Start) -> None:
        """For a worker that was given a state of its own."""
        self._write(_CURRENT, start)

    def finish(
        self, worker: int, workers: int, attempt: int, sent: int, following: Start | None
    ) -> None:
        """`sent` counts the worker's batches that `hand_over` will be told of."""
        if following:
            self._write(_FOLLOWING, following)
        self._workers[_SENT, worker::workers] = 0
        self._workers[_SENT, worker] = sent
        self._workers[_FINISHED, worker::workers] = attempt
        self._move_on_if_finished()

    def expect_handovers(self) -> None:
        self._handed[0] = 0

    def hand_over(self, is_first: bool) -> None:
        self._handed[0] = 1 if is_first else self._handed[0] + 1
        self._move_on_if_finished()

    def _move_on_if_finished(self) -> None:
        """That is once every worker has ended the same attempt, and the loop has all they sent."""
        attempts, sent = self._workers[_FINISHED], self._workers[_SENT]
        if attempts[0] and (attempts == attempts[0]).all() and sent.sum() <= self._handed[0]:
            self._slots[_CURRENT] = self._slots[_FOLLOWING]
            attempts[:] = self._handed[0] = 0

    def _read(self, slot: int) -> Start:
        self.claim()
        return dict(json.loads(self._slots[slot].tobytes().rstrip()))

    def _write(self, slot: int, start: Start) -> None:
        if len(text := json.dumps(start).encode()) > _START_BYTES:
            raise Error("the cursor is too long to be one of ours", "invalid_argument")
        self._slots[slot] = np.frombuffer(text.ljust(_START_BYTES), np.uint8)
