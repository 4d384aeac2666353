"""Decides which files each source of a stream reads, and what chooses among their records."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress

from recordfeed_engine.batch.selection.selector import Selector
from recordfeed_engine.catalog.catalog import Catalog, for_each_source
from recordfeed_engine.catalog.choice import Choice
from recordfeed_engine.catalog.listings import Listed, Member
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.catalog.survey.sampling import SMALL_SAMPLE_BYTES
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.contents import Contents
from recordfeed_engine.stream.orders import Chosen, empty_source


def member_of(options: StreamOptions, each_source: Mapping[str | None, StreamOptions]) -> Member:
    """Return this request's place among those that must get the same files."""
    sizes = options.world_size, options.step_stride, options.num_shards
    origins = tuple((name, own.origin) for name, own in each_source.items())
    place = options.rank, options.step_offset, options.shard_index
    job = origins, sizes, options.start_epoch
    return Member(job, math.prod(sizes), place, is_resuming=bool(options.cursor))


async def choose_files(
    options: StreamOptions,
    each_source: Mapping[str | None, StreamOptions],
    listed: Listed,
    catalog: Catalog,
    doubts: Doubts,
) -> list[Chosen]:
    """Return each source with its share of the files, unless those do not look as if meant."""
    if listed.lacks_new_files:
        message = "files have arrived since the other ranks began this pass, and are left out of it"
        doubts.warn("old_listing", message)
    numbers = {name: number for number, name in enumerate(each_source)}

    async def choose(name: str | None) -> Chosen:
        own, source = each_source[name], listed.sources[name]
        weight = options.sources[name].weight if options.sources and name is not None else 1
        for warning in source.warnings:
            if warning.get("needs_allow") and weight:
                doubts.refuse(warning["code"], warning["message"], option="file_pattern")
            else:
                doubts.warn(warning["code"], warning["message"])
        shard = await catalog.shard(source, own.shard_index, own.num_shards)
        if name is not None and not shard.total_bytes:
            raise empty_source()
        choice = Choice(source, own.split, own.where, options.keys_of(name))
        return Chosen(numbers[name], name, own, choice, shard, weight)

    return list((await for_each_source(each_source, choose)).values())


async def selectors_for(
    chosen: Sequence[Chosen], contents: Contents, catalog: Catalog, doubts: Doubts
) -> dict[str | None, Selector | None]:
    """Return what chooses and measures each source's records.

    A paused source has a selector too, if it can, since a cursor holds what its `where` assumes.
    """
    by_name = {own.name: own for own in chosen}
    # The stream's own `where` may name what only some of the sources that inherit it have.
    heirs = Counter(id(own.choice.where) for own in chosen if own.choice.where)
    inheriting = {own.name: own.choice for own in chosen if heirs[id(own.choice.where)] > 1}
    surveys = await for_each_source(
        inheriting, lambda name: catalog.survey(inheriting[name].source, SMALL_SAMPLE_BYTES)
    )
    renamed = (survey.renamed(inheriting[name].keys) for name, survey in surveys.items())
    unalike = await catalog.resources.compute.run(_one_of_each_kind, renamed)

    async def selector(name: str | None) -> Selector | None:
        own = by_name[name]
        others = None if name is None else unalike if name in inheriting else []
        where, source = own.choice.where, own.choice.source
        with nullcontext() if own.weight else suppress(InvalidArgument):
            lengths = contents.lengths and contents.lengths.for_source(own.choice.keys)
            return await catalog.selector(
                where, lengths, source, doubts, contents.columns, others, own.choice.keys
            )
        return None

    return await for_each_source(by_name, selector)


def _one_of_each_kind(surveys: Iterable[Survey]) -> list[Survey]:
    """Return the first survey that has each set of keys and types."""
    kinds: dict[str, Survey] = {}
    for survey in surveys:
        types = survey.stored_types().items()
        kinds.setdefault(ascii([(key, dtype and dtype.name) for key, dtype in types]), survey)
    return list(kinds.values())
