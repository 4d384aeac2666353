"""Chooses a stream's `rank` and `world_size` from its options and what the launcher says."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error


class Place(NamedTuple):
    """This process's place among those that must get different records."""

    rank: int | None
    world_size: int
    doubt: str = ""
    """Why the rank cannot be used, and what to write instead. Empty if it can."""


def with_ranks(
    options: Mapping[str, Any], find_place: Callable[[], Place], must_be_sure: bool = True
) -> dict[str, Any]:
    """Return the options with `rank` and `world_size` filled in.

    A choice that could leave some records to no rank is refused. Callers that only count batches
    or read a schema pass `must_be_sure=False`, since they may run before the launcher has.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if "world_size" in given and ("rank" in given or plain_option(given, "world_size", 1) == 1):
        return {**options, "rank": given.get("rank", 0)}
    place = find_place()
    if must_be_sure and (problem := _problem_with(given, place)):
        message = f"{problem}, or give world_size=1 for all the data"
        raise Error(message, "invalid_argument", {"option": "rank"})
    found = {"rank": place.rank or 0, "world_size": place.world_size}
    return {**options, **{name: given.get(name, found[name]) for name in found}}


def _problem_with(options: Mapping[str, Any], place: Place) -> str:
    world_size = plain_option(options, "world_size", place.world_size)
    if world_size == 1:
        return ""
    if plain_option(options, "num_shards", 1) > 1:
        return (
            f"each shard would be split again among {world_size} ranks: leave out shard_index and "
            "num_shards, or give the rank and world_size among the processes that read this shard"
        )
    if "rank" in options and place.rank is None:
        return ""  # the launcher said how many processes there are, and the option says which
    if place.doubt:
        return place.doubt
    if world_size != place.world_size:
        return (
            f"world_size says that this is one of {world_size} processes, but {place.world_size} "
            "are running: give rank as well"
        )
    if (rank := plain_option(options, "rank", place.rank or 0)) != place.rank:
        return (
            f"rank is {rank}, but this process is number {place.rank} of {world_size}: "
            "leave rank out, or give world_size as well"
        )
    return ""
