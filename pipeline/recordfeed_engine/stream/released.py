"""Lets a version 1 cursor go on over exactly what the release that wrote it read."""

from dataclasses import replace

from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.order import cursor_1, cursor_2
from recordfeed_engine.stream.orders import Chosen

_OTHER_FILES = "the files that its release found, which are not those that this pattern finds now"
_FEWER_CODECS = "the files that its release could read, without those in a codec that is read now"


async def as_released(
    chosen: Chosen, cursor: cursor_1.Body | cursor_2.Body | None, catalog: Catalog
) -> tuple[Chosen, bool]:
    """The source to read, and whether version 1's cursors would be misread for it."""
    options, source = chosen.options, chosen.choice.source
    if options.split or options.where or options.shuffle == "global":
        return chosen, False
    if isinstance(cursor, cursor_1.Body) and source.released_files is not None:
        stored = tuple(cursor.settings[name] for name in cursor_1.FILES)
        old = await _over(
            chosen, replace(source, files=source.released_files), _OTHER_FILES, catalog
        )
        if stored == old.shard.digests != chosen.shard.digests:
            chosen = old
    # Only under `skip` can the release have got past such a file. Otherwise a sample will do, where
    # each look is a request.
    skips = options.on_error == "skip"
    newer = await catalog.has_newer_codec(chosen.shard, thorough=skips or source.storage.is_local)
    if newer and skips and isinstance(cursor, cursor_1.Body):
        source = replace(chosen.choice.source, released_codecs_only=True)
        return await _over(chosen, source, _FEWER_CODECS, catalog), False
    return chosen, newer


async def _over(chosen: Chosen, source: Source, what: str, catalog: Catalog) -> Chosen:
    message = f"the cursor goes on over {what}; a stream without a cursor reads them all"
    warnings = [*source.warnings, Notice(code="old_listing", message=message)]
    source = await catalog.settled(replace(source, warnings=warnings))
    shard = await catalog.shard(source, chosen.options.shard_index, chosen.options.num_shards)
    return replace(chosen, choice=replace(chosen.choice, source=source), shard=shard)
