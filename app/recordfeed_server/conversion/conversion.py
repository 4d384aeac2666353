"""What every kind of source goes through: choosing features, tokenizing, and writing in order."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

from recordfeed_engine.batch.decoding.text import unpack_ids
from recordfeed_engine.batch.decoding.tokenizer import Tokenizer
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.files.writing.columns import Column, Kind
from recordfeed_engine.files.writing.examples import serialize_columns
from recordfeed_engine.files.writing.pieces import Pieces
from recordfeed_engine.files.writing.writer import RecordWriter
from recordfeed_server.offline import progress_bar

Result = TypeVar("Result")

BLOCK_BYTES = 2 * MIB  # about so much of a source is one thread's task
# A key that has not appeared, or a column that has had only whole numbers, may yet be put right
# by a later record. After so many, the conversion fails rather than run on for hours.
_PATIENCE_IN_RECORDS = 1_000_000


@dataclass
class Block:
    """Some records, ready to store."""

    frames: list[Pieces]
    columns: Sequence[Column] = ()  # whose types must agree with the other blocks'
    keys: Collection[str] = ()  # that the source had, before `--features` chose among them
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source_bytes: int = 0


class Conversion:
    """`features` maps the chosen names to the types asked for, or to None. Empty chooses all."""

    def __init__(
        self,
        writer: RecordWriter,
        features: Mapping[str, str | None],
        tokenizers: Mapping[str, Tokenizer],
    ) -> None:
        self.writer = writer
        self.features = features
        self.tokenizers = tokenizers
        self.passed_over: list[str] = []  # each is a path, and why
        self.notes: list[str] = []
        self.holds_examples = True  # TFRecords may hold any bytes
        self._keys: set[str] = set()
        self._doubts: dict[str, InvalidArgument] = {}

    def _chosen_by(self, key: str) -> str | None:
        """Return the name in `--features` that is this key, or a struct that holds it."""
        while key not in self.features and "/" in key:
            key = key.rpartition("/")[0]
        return key if key in self.features else None

    def wants(self, key: str) -> bool:
        return not self.features or self._chosen_by(key) is not None

    def type_asked_for(self, key: str) -> str | None:
        return self.features.get(self._chosen_by(key) or "")

    def serialize(self, columns: Sequence[Column], count: int) -> tuple[list[Pieces], list[Column]]:
        """Return the records, and the columns that they hold. Any thread may call this."""
        kept = [self.tokenized(column) for column in columns if self.wants(column.rows.key)]
        return list(serialize_columns(kept, count)), kept

    def tokenized(self, column: Column) -> Column:
        rows, strings = column.rows, column.values
        if (tokenizer := self.tokenizers.get(rows.key)) is None or column.kind is None:
            return column
        if not isinstance(strings, Pieces):
            raise rows.error(0, f"is {column.kind.name}, and --tokenize takes text")
        texts: list[str] = []
        try:
            for index in range(len(strings)):
                texts.append(strings[index].decode())
            ids, splits = unpack_ids(tokenizer.encode_each(texts, special_tokens=True))
        except UnicodeDecodeError:
            raise rows.error(len(texts), "is not UTF-8, so it cannot be tokenized") from None
        except ValueError as error:
            raise rows.error(0, f"cannot be tokenized, here or soon after: {error}") from None
        return Column(replace(rows, splits=splits[rows.splits]), Kind.int64, ids)

    def run(self, tasks: Iterable[Callable[[], Block]], source_bytes: int) -> None:
        with progress_bar("Converting", source_bytes) as advance:
            for block in in_parallel(tasks):
                self.store(block)
                advance(block.source_bytes)

    def store(self, block: Block) -> None:
        types = self.writer.types
        for doubt in types.check(block.columns):
            self._doubts.setdefault(str(doubt.details["feature"]), doubt)
        types.note(block.columns)
        self._keys.update(block.keys)
        self.passed_over += block.passed_over
        self.notes += block.notes
        for frames in block.frames:
            self.writer.write_frames(frames)
        if self.writer.records >= _PATIENCE_IN_RECORDS:
            self.raise_doubts()

    def raise_doubts(self) -> None:
        self.check_names(self._keys)
        for key, doubt in self._doubts.items():
            is_meant = self.type_asked_for(key) == "float32"
            if not is_meant and key not in self.writer.types.with_fractions:
                raise with_cure(doubt)

    def check_names(self, keys: Collection[str]) -> None:
        """Raise if `--features` or `--tokenize` names something that is not among these keys."""
        for flag, names in (("--features", self.features), ("--tokenize", self.tokenizers)):
            for name in names:
                is_outer = flag == "--features" and any(key.startswith(f"{name}/") for key in keys)
                if name not in keys and not is_outer:
                    known = quoted(sorted(keys), 1000)
                    raise InvalidArgument(f"{flag}: there is no {quoted(name)} among {known}")


def with_cure(error: InvalidArgument) -> InvalidArgument:
    cure = """--features chooses the columns and their types, as in '{"id": "int64", "x": null}'"""
    return InvalidArgument(f"{error.message}\n{cure}", **error.details)


def in_parallel(tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Run the tasks on all cores, only a few ahead of the caller, and yield in their order."""
    threads = ThreadPoolExecutor(cores := usable_cpus(), "recordfeed-convert")
    under_way: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            under_way.append(threads.submit(task))
            if len(under_way) > cores + 1:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
