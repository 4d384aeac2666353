"""One worker's share of one pass: every n-th batch."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch.utils.data import get_worker_info

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error, Warning
from recordfeed._look_ahead import marking_last
from recordfeed.torch._starts import Start, beginning, position_in

if TYPE_CHECKING:
    from recordfeed.torch._dataset import Dataset


class Step(NamedTuple):
    batch: Any  # as the transform returned it
    position: dict[str, Any]  # just after it


class _WorkerError(Error):
    """The loader rebuilds a worker's exception from its traceback's text, and nothing else.

    So that text ends in a line of JSON that holds the code and the details.
    """

    def __init__(self, text: str) -> None:
        line = text.rstrip().rpartition("\n")[2]
        error = Error.from_json(json.loads(line))
        super().__init__(error.message, error.code, error.details)
        self.args = (line,)


@contextmanager
def _keeping_error_codes() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if get_worker_info() is None:
            raise
        line = json.dumps({"code": error.code, "message": error.message, **error.details})
        carrier = _WorkerError(line)
        carrier.add_note(line)
        raise carrier from None


def this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def _numbers(options: Mapping[str, Any], start: Start, worker: int, workers: int) -> range:
    """Of the worker's batches, counted in the pass from 1."""
    limit = plain_option(options, "max_batches", 0) or sys.maxsize - 1
    return range(start["batches"] + worker + 1, limit + 1, workers)


def steps_of(
    dataset: "Dataset",
    start: Start,
    worker: int,
    workers: int,
    warn: Callable[[Warning], None] | None = None,
) -> Iterator[Step]:
    """The batch that is `worker` steps after the start, and every `workers`-th from there."""
    with _keeping_error_codes():
        options, epoch = dataset._ranked_options(), start["start_epoch"]
        if not (numbers := _numbers(options, start, worker, workers)):
            return
        limit = plain_option(options, "max_batches", 0) and len(numbers)
        own = {"step_offset": worker, "step_stride": workers, "max_batches": limit}
        options |= own | {"start_epoch": epoch, "cursor": start["cursor"]}
        with dataset._client.stream(**options) as stream:
            stream.load_state_dict(dataset._state | position_in(beginning(epoch)))
            stream._warned = dataset._warned
            if warn:
                stream._warn = warn  # type: ignore[method-assign, assignment]
            for batch, number in zip(stream, numbers, strict=False):
                position = {"start_epoch": epoch, "cursor": batch.cursor, "batches": number}
                yield Step(dataset._transformed(batch, position), position)


def pass_after(options: Mapping[str, Any], position: Mapping[str, Any]) -> Start:
    """An endless stream goes on where it stopped."""
    if epochs := plain_option(options, "num_epochs", 0):
        return beginning(position["start_epoch"] + epochs)
    return beginning(position["start_epoch"], position["cursor"])


class Share:
    """What a DataLoader iterates. torchdata's loader saves and loads its state in each worker."""

    def __init__(self, dataset: "Dataset", worker: int, workers: int, attempt: int) -> None:
        self._dataset = dataset
        self._worker, self._workers, self._attempt = worker, workers, attempt
        self._start: Start | None = None  # settled by the first batch, for a late `set_epoch`
        self._position: dict[str, Any] | None = None  # after the last batch that it gave
        self._steps: Iterator[tuple[Step, bool]] | None = None
        self._sent = 0
        self._has_ended = self._has_failed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended or self._has_failed:
            raise StopIteration
        if self._steps is None:
            self._steps = marking_last(self._remaining_steps())
        try:
            step, is_last = next(self._steps, (None, True))
        except BaseException:
            self._has_failed = True  # what follows is not the end of the pass
            raise
        if step is not None:
            self._position, self._sent = step.position, self._sent + 1
        if is_last:
            self._end()
        if step is None:
            raise StopIteration
        return step.batch

    def state_dict(self) -> dict[str, Any]:
        start = self._start or self._dataset._starts.current()
        return {
            "start": self._dataset._state | position_in(start),
            "position": self._position,
            "has_ended": self._has_ended,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        dataset = self._dataset
        with _keeping_error_codes():
            start = dataset._adopt(state["start"]) | {"serial": dataset._starts.serial()}
        self._start, self._position = start, state["position"]
        if self._worker == 0:
            dataset._starts.resume(start)
        if state["has_ended"]:
            self._end()

    def _remaining_steps(self) -> Iterator[Step]:
        self._start = self._start or self._dataset._starts.current()
        if self._position is None:
            return steps_of(self._dataset, self._start, self._worker, self._workers)
        return steps_of(self._dataset, self._position, self._workers - 1, self._workers)

    def _end(self) -> None:
        assert self._start is not None
        dataset, last, following = self._dataset, self._position or self._start, None
        options, self._has_ended = dataset._options, True
        # Only the worker that had an endless stream's last batch knows where it stopped.
        has_reached_limit = 0 < plain_option(options, "max_batches", 0) <= last["batches"]
        if plain_option(options, "num_epochs", 0) or has_reached_limit:
            following = self._start | pass_after(options, last)
        elif not plain_option(options, "max_batches", 0):
            return
        is_counted = dataset._is_watched and get_worker_info() is not None
        sent = self._sent if is_counted else 0
        dataset._starts.finish(self._worker, self._workers, self._attempt, sent, following)
