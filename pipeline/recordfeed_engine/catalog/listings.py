"""Gives all the ranks of one pass the same list of files, however far apart they start.

Ranks that listed their files for themselves would disagree if a file arrived in between. They
would then take different numbers of steps, and lose records.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import anyio

from recordfeed_engine.files.reading.source import Source

Sources = Mapping[str | None, Source]
"""By name. A lone source has none."""

_SECONDS_FOR_ALL_TO_START = 600


class Member(NamedTuple):
    """One of those who read a pass together: a rank, a loader worker of it, or a shard's reader."""

    job: Hashable  # what all of them have in common
    size: int  # how many they are
    place: Hashable
    is_resuming: bool


@dataclass(eq=False)
class _Pass:
    sources: Sources
    listed_at: float = field(default_factory=time.monotonic)
    served: set[Hashable] = field(default_factory=set)  # the places of members that have asked
    readers: WeakSet["Listed"] = field(default_factory=WeakSet)

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.listed_at < _SECONDS_FOR_ALL_TO_START


@dataclass(eq=False)
class Listed:
    """One member's files. That member counts as reading until it closes this, or lets go of it."""

    sources: Sources
    member: Member | None = None
    of_pass: _Pass | None = None
    lacks_new_files: bool = False  # which arrived after the others had started

    def close(self) -> None:
        if self.of_pass:
            self.of_pass.readers.discard(self)


class Listings:
    def __init__(self) -> None:
        # A pass is known while one of its members reads, or some have yet to start.
        self._passes: WeakValueDictionary[Hashable, _Pass] = WeakValueDictionary()
        self._awaiting_members: dict[Hashable, tuple[_Pass, asyncio.TimerHandle]] = {}
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()

    async def get(self, member: Member, list_files: Callable[[], Awaitable[Sources]]) -> Listed:
        if member.size == 1:
            return Listed(await list_files())
        async with self._locks.setdefault(member.job, anyio.Lock()):
            known, lacks_new_files = self._passes.get(member.job), False
            if known is None or not _is_awaited(member, known):
                fresh = await list_files()
                rejoins = known is not None and _rejoins(member, known)
                if known and rejoins and _only_grew(known.sources, fresh):
                    lacks_new_files = _identities(fresh) != _identities(known.sources)
                elif known and _identities(fresh) == _identities(known.sources):
                    known.listed_at, known.served = time.monotonic(), set()  # another pass begins
                else:
                    known = self._passes[member.job] = _Pass(fresh)
            known.served.add(member.place)
            known.readers.add(listed := Listed(known.sources, member, known, lacks_new_files))
            self._stop_awaiting(member.job)
            if len(known.served) < member.size and not member.is_resuming:
                loop = asyncio.get_running_loop()
                timer = loop.call_later(_SECONDS_FOR_ALL_TO_START, self._stop_awaiting, member.job)
                self._awaiting_members[member.job] = known, timer
            return listed

    def forget(self, listed: Listed) -> None:
        """The member could not start. Its user may mend the files, so the next lists them anew."""
        if listed.member and listed.of_pass:
            listed.close()
            job = listed.member.job
            if not listed.of_pass.readers and self._passes.get(job) is listed.of_pass:
                del self._passes[job]
                self._stop_awaiting(job)

    def _stop_awaiting(self, job: Hashable) -> None:
        if awaiting := self._awaiting_members.pop(job, None):
            awaiting[1].cancel()


def _is_awaited(member: Member, known: _Pass) -> bool:
    """Whether this member is one that the pass has yet to see.

    A cursor refuses other files by itself, so a member that resumes alone need not be held to them.
    """
    is_alone = member.is_resuming and not known.readers
    return member.place not in known.served and known.is_recent and not is_alone


def _rejoins(member: Member, known: _Pass) -> bool:
    """Whether a member that asks again is returning to the pass that the others are reading.

    It may have lost its connection, or have looked at one batch first. But if its own earlier
    stream is still open, and it has no cursor, it belongs to another job with the same options.
    """
    places = {reader.member.place for reader in known.readers if reader.member}
    if member.is_resuming:
        return bool(places - {member.place})
    return bool(places) and member.place not in places and known.is_recent


def _identities(sources: Sources) -> list[str]:
    return [source.identity for source in sources.values()]


def _only_grew(was: Sources, now: Sources) -> bool:
    return all(set(source.files) <= set(now[name].files) for name, source in was.items())
