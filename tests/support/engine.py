"""Runs streams in this process, where a test can set chunk sizes and slow the storage down."""

import asyncio
import random
import time
from contextlib import closing

from recordfeed_engine.core.limits import Limits
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.stream import StreamOptions

ID_OPTIONS = {"file_pattern": ".", "num_epochs": 1, "features": {"id": "int64"}}


async def drain(engine, step_seconds=0, **options):
    """Each batch's fields with its `ids` added, and the end message's fields."""
    options = StreamOptions.read(ID_OPTIONS | options, engine.limits)
    collected = []
    with closing(await engine.open_stream(options)) as stream:
        while batches := await stream.next():
            collected += [each.fields | {"ids": each.body["id"].tolist()} for each in batches]
            if step_seconds:
                await asyncio.sleep(step_seconds)
        return collected, stream.end_fields()


def with_engine(root, work, threads=2, limits=None):
    async def run():
        async with Engine(str(root), limits or Limits(), threads) as engine:
            result = await work(engine)
            assert not engine.feeds and engine.resources.budget.reserved == 0
            return result

    return asyncio.run(run())


def stream(root, threads=2, limits=None, **options):
    return with_engine(root, lambda engine: drain(engine, **options), threads, limits)


def ids_of(batches):
    return [n for batch in batches for n in batch["ids"]]


def add_jitter(engine, seed=0):
    storage, delays = engine.catalog.storage, random.Random(seed)
    read, read_blocking = storage.read, storage.read_blocking

    async def slow_read(*arguments):
        await asyncio.sleep(delays.choice([0, 0, 0.002]))
        return await read(*arguments)

    def slow_read_blocking(*arguments):
        time.sleep(delays.choice([0, 0, 0.001]))
        return read_blocking(*arguments)

    storage.read, storage.read_blocking = slow_read, slow_read_blocking
