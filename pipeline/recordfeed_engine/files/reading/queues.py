"""What lies between a file's reader and its consumer."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.files.reading.items import Chunk, Item, Place


class HasSize(Protocol):
    @property
    def nbytes(self) -> int: ...


Entry = TypeVar("Entry", bound=HasSize)


class FileQueue(Generic[Entry]):
    """One file's entries, from a reader on the event loop to a consumer on any one thread.

    The last entry is None at the file's end, or the Error that stopped the reader.
    """

    def __init__(
        self,
        index: int,
        place: Place,
        make_entries: Callable[[list[Item]], tuple[Sequence[Entry], bool]],
        expected_end: int | None = None,
    ) -> None:
        """`make_entries` runs on the thread that decoded the items, and also says whether more
        are wanted. If it will want only a part of the file, `expected_end` is about where that
        ends, in stored bytes, so that little is requested beyond it."""
        self.index = index  # in the source's files
        self.place = place  # where reading begins
        self.expected_end = expected_end
        self.entries: deque[Entry | Error | None] = deque()
        self.records: int | None = place.number  # so far; None once the file's rest is lost
        self.compression = ""  # as its reader finds it
        self.has_copy = False  # the data cache has a plain copy of it, or is being given one
        self.is_abandoned = False  # by the consumer
        self.has_enough = False  # its part of the file has been read
        self.taken = False  # by the consumer
        self.on_storage = False  # its reader is waiting for bytes
        self.on_demand = False  # its next record is so large that it is not read ahead
        self.most_bytes = 0  # that may be queued before its reader pauses
        self.has_ended = False
        self._make_entries = make_entries

    @property
    def wanted(self) -> bool:
        return not (self.is_abandoned or self.has_enough)

    def entries_for(self, items: list[Item]) -> Sequence[Entry]:
        for last in items[-1:]:
            if isinstance(last, Chunk):
                self.records = last.first.number + len(last)
            else:
                self.records = None if last.loses_rest else last.number + 1
        entries, wants_more = self._make_entries(items)
        self.has_enough = not wants_more
        return entries

    def end(self, failure: Exception | None = None) -> None:
        self.entries.append(reportable(failure) if failure else None)
        self.has_ended = True

    def queued_bytes(self) -> int:
        entries = self.entries.copy()  # the consumer may be taking from it
        return sum(0 if isinstance(each, Error | None) else each.nbytes for each in entries)
