"""Lets the ranks of one job list their files once, and hold one copy of the list."""

import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary, finalize

import anyio

from recordfeed_engine.files.reading.source import Source

_SECONDS_FOR_A_JOB_TO_START = 60


class Member(NamedTuple):
    """One of a job's ranks, or of their loader workers."""

    job: Hashable  # what all of them have in common
    place: Hashable


@dataclass
class _Listed:
    finished: float = 0
    members: set[Member | None] = field(default_factory=set)


class Listings:
    """A list is reused only while something holds it, and so never goes stale on an idle server."""

    def __init__(self) -> None:
        self._sources: WeakValueDictionary[Hashable, Source] = WeakValueDictionary()
        self._listed: dict[Hashable, _Listed] = {}
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()

    async def get(
        self, key: Hashable, member: Member | None, list_files: Callable[[], Awaitable[Source]]
    ) -> Source:
        """A member that asks a second time belongs to a new job or pass, and gets a new list."""
        asked = time.monotonic()
        async with self._locks.setdefault(key, anyio.Lock()):
            source, listed = self._sources.get(key), self._listed.get(key)
            if source is None or listed is None or not _serves(listed, member, asked):
                fresh = await list_files()
                if source is None or listed is None or source != fresh:
                    source = self._sources[key] = fresh
                    finalize(source, self._listed.pop, key, None)
                    listed = self._listed[key] = _Listed()
                listed.finished = time.monotonic()
            listed.members.add(member)
            return source


def _serves(listed: _Listed, member: Member | None, asked: float) -> bool:
    if listed.finished >= asked:
        return True
    if member is None or asked - listed.finished > _SECONDS_FOR_A_JOB_TO_START:
        return False
    jobs = {each and each.job for each in listed.members} - {None}
    return jobs == {member.job} and member not in listed.members
