"""What lies between a file's reader and its consumer."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from recordfeed_engine.core.errors import Error, reportable
from recordfeed_engine.files.reading.items import Item, Place


class Weighed(Protocol):
    @property
    def nbytes(self) -> int: ...


Entry = TypeVar("Entry", bound=Weighed)


class FileQueue(Generic[Entry]):
    """One file's entries, from a reader on the event loop to a consumer on any one thread.

    `refine` makes entries of the decoded items, on the thread that decoded them, and says whether
    more are wanted. It is told whether the file's frames could be fetched again by their offsets.
    The last entry is None at the file's end, or the Error that stopped the reader.
    """

    def __init__(
        self,
        index: int,
        place: Place,
        refine: Callable[[list[Item], bool], tuple[Sequence[Entry], bool]],
    ) -> None:
        self.index = index  # in the source's files
        self.place = place
        self._refine = refine
        self.entries: deque[Entry | Error | None] = deque()
        self.wanted = True
        self.taken = self.on_storage = self.on_demand = self.has_ended = False

    def refined(self, items: list[Item], is_plain: bool) -> Sequence[Entry]:
        entries, wanted = self._refine(items, is_plain)
        if not wanted:
            self.wanted = False
        return entries

    def end(self, failure: Exception | None = None) -> None:
        self.entries.append(reportable(failure) if failure else None)
        self.has_ended = True

    def queued_bytes(self) -> int:
        entries = self.entries.copy()  # the consumer may be taking from it
        return sum(0 if isinstance(each, Error | None) else each.nbytes for each in entries)
