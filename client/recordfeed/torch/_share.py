"""One worker's share of one pass: every n-th batch."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch.utils.data import get_worker_info

from recordfeed._batch import Batch
from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error, Warning
from recordfeed._look_ahead import marking_last
from recordfeed._stream import Stream
from recordfeed.torch import _lightning
from recordfeed.torch._same_files import check_same_files
from recordfeed.torch._starts import Start, beginning, position_in

if TYPE_CHECKING:
    from recordfeed.torch._dataset import Dataset


class Step(NamedTuple):
    batch: Any  # as the transform returned it
    position: dict[str, Any]  # just after the batch
    epoch: int
    step_size: int  # the real rows of all ranks together if the step is padded, or else 0


class Fill(Enum):
    """What a framework needs of a short last step. `size` never counts the copies that it gets."""

    NOTHING = auto()
    NO_EMPTY_BATCH = auto()  # a rank with no record gets a copy of one
    EQUAL_BATCHES = auto()  # all ranks get as many rows, and the real ones come first


class _WorkerError(Error):
    """A DataLoader rebuilds a worker's exception from its traceback's text, and nothing else.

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
        if get_worker_info() is None or isinstance(error, _WorkerError):
            raise
        line = json.dumps({"code": error.code, "message": error.message, **error.details})
        carrier = _WorkerError(line)
        carrier.add_note(line)
        raise carrier from None


def this_worker() -> tuple[int, int]:
    """Return this worker's number and how many there are. The training process is 0 of 1."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def steps_of(
    dataset: "Dataset",
    start: Start,
    worker: int,
    workers: int,
    fill: Fill = Fill.NOTHING,
    warn: Callable[[Warning], None] | None = None,
) -> Iterator[Step]:
    """Yield the batch that is `worker` steps after the start, and every `workers`-th from there."""
    with _keeping_error_codes():
        launch, options, epoch = dataset._launch(), dataset._ranked_options(), start["start_epoch"]
        limit = plain_option(options, "max_batches", 0)
        # This worker's batches, counted within the pass from 1.
        numbers = range(start["batches"] + worker + 1, (limit or sys.maxsize - 1) + 1, workers)
        if not numbers:
            return
        options |= {"start_epoch": epoch, "cursor": start["cursor"]}
        has_peers = plain_option(options, "world_size", 1) > 1
        fill = launch.fill if fill is Fill.NOTHING else fill
        if has_peers and fill is Fill.EQUAL_BATCHES and _leaves_remainder_open(options):
            options["even_remainder"] = True
        share = {"step_offset": worker, "step_stride": workers}
        with _open(dataset, options | share | {"max_batches": limit and len(numbers)}) as stream:
            if warn:
                stream._warn = warn  # type: ignore[method-assign, assignment]
            for batch, number in zip(stream, numbers, strict=False):
                if launch.group and has_peers and number == start["batches"] + 1:
                    check_same_files(launch.group, options, batch.cursor)
                if batch._step_size:
                    batch._copies = _padded_rows(batch, options) - batch.size
                elif fill is Fill.NO_EMPTY_BATCH and not batch.size:
                    _fill_with_a_copy(batch, dataset, options)
                position = {"start_epoch": epoch, "cursor": batch.cursor, "batches": number}
                result = dataset._transformed(batch, position)
                yield Step(result, position, batch.epoch, batch._step_size)


def _open(dataset: "Dataset", options: Mapping[str, Any]) -> Stream:
    """Open a stream that has the feature specs which the dataset inferred."""
    stream = dataset._client.stream(**options)
    stream.load_state_dict(dataset._state | position_in(beginning(options["start_epoch"])))
    stream._warned = dataset._warned
    return stream


def _leaves_remainder_open(options: Mapping[str, Any]) -> bool:
    """Whether the options say nothing of a short last step, and batches have a fixed size."""
    if any(name in options for name in ("pad_remainder", "even_remainder", "batch_by_length")):
        return False
    is_snapshot = "snapshot" in options or "snapshot_path" in options
    if is_snapshot and plain_option(options, "batched", True):  # it may hold whole batches
        return False
    return not plain_option(options, "drop_remainder", False)


def _padded_rows(batch: Batch, options: Mapping[str, Any]) -> int:
    if "_valid" in batch:
        return len(batch["_valid"])
    return -(-batch._step_size // plain_option(options, "world_size", 1))


def _fill_with_a_copy(empty: Batch, dataset: "Dataset", options: Mapping[str, Any]) -> None:
    """Give an empty batch one row, from the start of the pass. Its `size` stays 0."""
    with _open(dataset, {**options, "rank": 0, "world_size": 1}) as stream:
        if model := next((batch for batch in stream if batch.size), None):
            empty.update(model.take([0]))
            empty._copies = 1


class Share:
    """What a plain DataLoader iterates. torchdata's loader saves and loads it in each worker."""

    def __init__(self, dataset: "Dataset") -> None:
        self._dataset, self._starts = dataset, dataset._starts
        self._worker, self._workers = this_worker()
        is_worker = get_worker_info() is not None
        self._pass = self._starts.begin_in_worker(self._worker) if is_worker else None
        self._start: Start | None = None  # settled by the first batch, for a late `set_epoch`
        self._serial = 0  # of the start, which a later choice makes stale
        self._position: dict[str, Any] | None = None  # after the last batch that it gave
        self._batches: Iterator[Any] | None = None
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._batches = self._batches or self._remaining_batches()
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        self._dataset._was_iterator_saved = True
        try:
            start = self._settled_start() if self._pass or self._start else self._starts.current()
        except Error:
            # torchdata asks as a worker starts, and an error would kill that worker without a
            # message. The first batch raises it instead.
            return {}
        return {
            "start": self._dataset._state | position_in(start),
            "position": self._position,
            "has_ended": self._has_ended,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with _keeping_error_codes():
            self._start, self._position = self._dataset._adopt(state["start"]), state["position"]
        if self._pass is None:
            self._starts.choose(self._start)
            self._serial = self._starts.serial()
        elif self._option("num_epochs"):
            self._starts.note_following(self._pass, self._starts.pass_after(self._start))
        else:
            self._starts.note_far(self._pass)
        if state["has_ended"]:
            self._end()

    def _option(self, name: str) -> int:
        return plain_option(self._dataset._options, name, 0)

    def _settled_start(self) -> Start:
        if self._start is None:
            with _keeping_error_codes():
                starts = self._starts
                self._start = starts.start_of(self._pass) if self._pass else starts.begin()
            self._serial = starts.serial()
        return self._start

    def _remaining_batches(self) -> Iterator[Any]:
        if self._has_ended:
            return
        start, worker = self._settled_start(), self._worker
        if self._position is not None:  # it was loaded, so the other workers' batches come first
            start, worker = self._position, self._workers - 1
        # A look at one batch moves nothing, but an epoch of Lightning's may have only one.
        trainer = _lightning.running_trainer()
        enough = 2 if trainer is None else 1 if trainer.training else sys.maxsize
        steps = steps_of(self._dataset, start, worker, self._workers)
        for taken, (step, is_last) in enumerate(marking_last(steps), 1):
            self._position = step.position
            if is_last:
                self._end()
            elif self._pass:
                self._note_if_far(step)
            elif taken >= enough and self._serial == self._starts.serial():
                self._starts.choose_if_left(self._starts.pass_after(step.position))
            yield step.batch
        if not self._has_ended:
            self._end()

    def _note_if_far(self, step: Step) -> None:
        """An endless pass that is left early is followed by the next epoch, while that is new.

        Past half of `max_batches`, one rank's workers might also read to the pass's end while
        another's do not, and the ranks would then disagree about the next start.
        """
        if self._pass is None or self._option("num_epochs"):
            return
        is_past_half = 0 < self._option("max_batches") < 2 * step.position["batches"]
        if is_past_half or step.epoch > step.position["start_epoch"]:
            self._starts.note_far(self._pass)

    def _end(self) -> None:
        start, self._has_ended = self._settled_start(), True
        last = self._position or start
        following = self._starts.pass_after(last)
        if self._pass is None:
            if self._serial == self._starts.serial():
                self._starts.choose(following)
        elif self._option("num_epochs"):
            if start["cursor"]:
                self._starts.note_following(self._pass, following)
        elif 0 < self._option("max_batches") <= last["batches"]:
            # Only the worker that had an endless stream's last batch knows where it stopped.
            self._starts.note_following(self._pass, following)
