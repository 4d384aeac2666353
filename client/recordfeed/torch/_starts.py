"""Decides where each pass over a dataset starts.

A pass is one `for batch in loader` loop. When the training process takes the batches itself, from a
`Loader` or with no workers, it knows where the loop stopped and chooses the next start.

A plain DataLoader's workers are different. Each has a copy of the dataset, and reads ahead by an
amount that depends on timing, so it cannot tell how many batches the loop took. All workers of all
ranks must still agree, so they count passes: the n-th since the last choice is n passes on.
"""

import json
import os
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import get_worker_info

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error

Start: TypeAlias = dict[str, Any]
"""A saved state's `start_epoch`, `cursor` and `batches`, and whether they were just `loaded`."""

_MAX_WORKERS = 1024
# A cursor grows with each source, and with each file that a source has open.
_BASE_BYTES, _BYTES_PER_SOURCE, _BYTES_PER_OPEN_FILE = 1 << 15, 256, 48
_DEFAULT_OPEN_FILES, _MAX_OPEN_FILES = 16, 256

# The shared memory holds three starts, as JSON. The training process writes the last. Workers
# write the start that follows their pass into the first two in turn, so that it never replaces
# the one that a slower worker is still reading.
_CHOSEN = 2
# It also holds these numbers. The first two say which pass each of the workers' starts is for.
_SERIAL = 2  # how many starts have been chosen
_PASSES = 3  # how many passes workers have begun since the last choice
_FAR_PASSES = 4  # how many they had begun when one first went far into an endless stream


def beginning(epoch: int, cursor: str | None = None) -> Start:
    return {"start_epoch": epoch, "cursor": cursor, "batches": 0, "loaded": False}


def position_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state[name] for name in ("start_epoch", "cursor", "batches")}


class WorkersPass(NamedTuple):
    serial: int  # of the choice that it counts from
    number: int  # from 0


class Starts:
    """The start of a dataset's next pass, in memory that its workers share."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._epochs = plain_option(options, "num_epochs", 0)
        self._if_left: tuple[int, Start] | None = None
        self._next_pass: WorkersPass | None = None  # in a worker
        self._passes_at_copies: deque[WorkersPass] = deque(maxlen=_MAX_WORKERS)
        open_files = plain_option(options, "file_parallelism", _DEFAULT_OPEN_FILES)
        per_source = _BYTES_PER_SOURCE + _BYTES_PER_OPEN_FILE * min(open_files, _MAX_OPEN_FILES)
        size = _BASE_BYTES + max(per_source, 0) * len(options.get("sources") or ())
        self._own(torch.zeros(3, size, dtype=torch.uint8), torch.zeros(5, dtype=torch.int64))

    def __getstate__(self) -> dict[str, Any]:
        self._claim()
        return vars(self) | {"_texts": None, "_numbers": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._share(*self._memory)

    def pass_after(self, position: Mapping[str, Any]) -> Start:
        """Return the start of the next pass. An endless stream goes on from this position."""
        if self._epochs:
            return beginning(position["start_epoch"] + self._epochs)
        return beginning(position["start_epoch"], position["cursor"])

    def serial(self) -> int:
        """Return a number that changes whenever a start is chosen."""
        self._claim()
        return int(self._numbers[_SERIAL])

    def is_first(self) -> bool:
        """Whether nothing has been chosen since the dataset was made."""
        return self.serial() == 1

    def chosen(self) -> Start:
        return self._read(_CHOSEN)

    def choose(self, start: Start) -> None:
        serial = self.serial() + 1
        self._write(_CHOSEN, start)
        self._numbers[:] = 0, 0, serial, 0, 0

    def choose_epoch(self, epoch: int) -> None:
        """Start at this epoch, unless a state was loaded for it and has not been used."""
        start = self._base()
        is_unused = start["loaded"] and not self._numbers[:_SERIAL].any()
        self.choose(start if is_unused and start["start_epoch"] == epoch else beginning(epoch))

    def choose_if_left(self, start: Start) -> None:
        """Note where to go on if the loop leaves the pass now. Any later choice overrides it."""
        self._if_left = self.serial(), start

    def current(self) -> Start:
        """Return where a pass that began now would start."""
        return self.start_of(WorkersPass(self.serial(), int(self._numbers[_PASSES])))

    def begin(self) -> Start:
        """Begin a pass whose batches the training process takes itself."""
        if (start := self.current()) != self.chosen():
            self.choose(start)
        return start

    def note_copy(self) -> None:
        """Called in the training process each time that the dataset is copied into a worker."""
        self._passes_at_copies.append(WorkersPass(self.serial(), int(self._numbers[_PASSES])))

    def begin_in_worker(self, worker: int) -> WorkersPass:
        """Count a pass of a plain DataLoader's worker, as all its workers will."""
        own = self._next_pass
        if own is None and worker < len(self._passes_at_copies):
            # Worker 0 may have counted this pass before the others were copied, so all of them use
            # the count from just before its own copy.
            own = self._passes_at_copies[-1 - worker]
        if own is None or own.serial != self.serial():
            own = WorkersPass(self.serial(), 0)
        self._next_pass = WorkersPass(own.serial, own.number + 1)
        self._numbers[_PASSES] = max(self._numbers[_PASSES], own.number + 1)
        return own

    def note_following(self, own: WorkersPass, start: Start) -> None:
        """Tell the next pass's workers a start that they could not find by counting."""
        if own.serial == self.serial():
            self._write(own.number % 2, start)
            self._numbers[own.number % 2] = own.number + 1

    def note_far(self, own: WorkersPass) -> None:
        """Note that starting an endless stream at its next epoch could now repeat batches."""
        if own.serial == self.serial() and not self._numbers[_FAR_PASSES]:
            self._numbers[_FAR_PASSES] = own.number + 1

    def start_of(self, own: WorkersPass) -> Start:
        number = own.number if own.serial == self.serial() else 0
        noted = [(int(self._numbers[slot]), slot) for slot in (0, 1)]
        known, slot = max((each for each in noted if each[0] <= number), default=(0, 0))
        start = self._read(slot) if known else self._base()
        if known == number:
            return start
        if start["cursor"] or 0 < self._numbers[_FAR_PASSES] <= number:
            raise Error(
                "the loop left a resumed or endless pass early, and a DataLoader's workers cannot "
                "tell at which batch; use recordfeed.torch.Loader(dataset) in its place",
                "invalid_argument",
            )
        return beginning(start["start_epoch"] + (number - known) * (self._epochs or 1))

    def _base(self) -> Start:
        is_left = self._if_left is not None and self._if_left[0] == self.serial()
        return self._if_left[1] if self._if_left and is_left else self.chosen()

    def _own(self, texts: torch.Tensor, numbers: torch.Tensor) -> None:
        self._owner = os.getpid()
        self._share(texts, numbers)

    def _share(self, *tensors: torch.Tensor) -> None:
        self._memory = [tensor.share_memory_() for tensor in tensors]  # type: ignore[no-untyped-call]
        self._texts, self._numbers = (tensor.numpy() for tensor in self._memory)

    def _claim(self) -> None:
        """Ranks that were forked or spawned with one dataset must each keep their own place."""
        if self._owner != os.getpid() and get_worker_info() is None:
            # numpy makes the copies, since torch's threads do not survive a fork.
            self._own(*(torch.from_numpy(tensor.numpy().copy()) for tensor in self._memory))

    def _read(self, slot: int) -> Start:
        self._claim()
        return dict(json.loads(self._texts[slot].tobytes().rstrip()))

    def _write(self, slot: int, start: Start) -> None:
        text, room = json.dumps(start).encode(), self._texts.shape[1]
        if len(text) > room:
            message = "the cursor is too long to be that of a stream with these sources"
            raise Error(message, "invalid_argument")
        self._texts[slot] = np.frombuffer(text.ljust(room), np.uint8)
