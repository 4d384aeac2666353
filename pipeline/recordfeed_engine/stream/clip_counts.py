"""Counts the clips in an epoch, for /v1/files and so for a client's `len()`."""

import numpy as np

from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.catalog.choice import Choice
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.grouping import ClipOptions
from recordfeed_engine.order.global_kernels import UNREADABLE
from recordfeed_engine.stream.clips import ClipContents, spacing_of
from recordfeed_engine.stream.grouping import indexed_parts


async def count_clips(
    clips: ClipOptions, features: FeatureOptions, choice: Choice, catalog: Catalog
) -> tuple[list[int], list[int]]:
    """Return the chosen records and the clips in each file.

    What a stream would skip is raised instead. The counts come from the index that the global
    shuffle uses, so the files are read only once.
    """
    source, deadline, compute = choice.source, catalog.deadline(), catalog.resources.compute
    columns = await catalog.columns(features, {None: choice})
    contents = await compute.run(ClipContents, clips, columns)
    selector = await catalog.selector(choice.where, contents.frames, source, columns=columns)
    index = await catalog.indexer.get(source, selector, deadline=deadline)
    parts = await catalog.parts(choice, deadline)

    def count() -> tuple[list[int], list[int]]:
        records, counts, spacing = (
            [0] * len(source.files),
            [0] * len(source.files),
            spacing_of(clips),
        )
        for file, numbers, _, own in indexed_parts(index, parts):
            frames = own.lengths[numbers.start : numbers.stop].astype(np.int64)
            if len(unreadable := np.flatnonzero(frames == UNREADABLE)):
                raise index.fault(source, file, numbers[unreadable.item(0)])
            counts[file] += int(spacing.taken(frames).sum())
            records[file] += int(np.count_nonzero(frames >= 0))
        return records, counts

    return await compute.run(count)
