"""Plans a stream without running it."""

from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.plan import plan_stream
from tests.support.engine import ID_OPTIONS


async def plan(engine, **options):
    options = StreamOptions.read(ID_OPTIONS | options, engine.limits)
    return await plan_stream(options, engine.catalog, engine.snapshots.open)


async def planning_reads(engine, **options):
    """Return the size of each read that planning makes outside the reader pool, and that pool's."""
    storage, totals, sizes = engine.catalog.storage, engine.resources.totals, []
    read, before = storage.read, totals.bytes_read

    async def watched(file, offset, size):
        sizes.append(size)
        return await read(file, offset, size)

    storage.read = watched
    await plan(engine, **options)
    storage.read = read
    return [*sizes, totals.bytes_read - before]
