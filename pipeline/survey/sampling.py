"""Chooses and reads the fixed sample that inference rests on.

Which records it holds depends on the files alone, never on how their reading was cut or timed.
"""

import math
from collections.abc import Iterable

import numpy as np

from pipeline.reading.items import Chunk, Damage
from pipeline.reading.scan import Scan
from pipeline.reading.source import Source
from pipeline.runtime.errors import Error
from pipeline.runtime.limits import MIB
from pipeline.runtime.resources import Resources
from pipeline.survey.inference import Survey
from pipeline.tensors.records import Records

SAMPLE_BYTES = 256 * MIB
_LEAST_FROM_A_FILE = MIB
_GIVE_UP_AFTER = 1000  # records at the start of a file, if none is an Example


class _Sampler:
    def __init__(self, source: Source, resources: Resources) -> None:
        self._source = source
        self._resources = resources
        self._with_examples: set[int] = set()
        self._finished: set[int] = set()
        self.survey = Survey(source.limits)
        self.damage: Error | None = None
        self.files = self.bytes = 0
        self.cut_short = False

    async def read(self, indexes: Iterable[int], reach: float) -> None:
        """Survey the records of these files that start before the offset `reach`."""
        with Scan(self._source, self._resources, indexes) as scan:
            async for index, item in scan:
                if item is None:
                    self.files += 1
                elif isinstance(item, Error):
                    raise item
                elif index in self._finished:
                    continue
                elif isinstance(item, Damage):
                    self.damage = self.damage or item.error
                elif not await self._resources.compute.run(self._add, index, item, reach):
                    self.cut_short = True
                    self._finished.add(index)
                    scan.abandon(index)

    def _add(self, index: int, chunk: Chunk, reach: float) -> bool:
        """Whether more of this file is wanted."""
        offsets = chunk.first.offset + chunk.bounds - chunk.bounds[0]
        count = int(np.searchsorted(offsets[:-1], reach))
        records, done = chunk.records(count), 0
        if index not in self._with_examples:
            done, before = min(count, _GIVE_UP_AFTER - chunk.first.number), self.survey.records
            done = max(done, 0)
            self.survey.add(Records(records.data, records.bounds[: done + 1]))
            if self.survey.records > before:
                self._with_examples.add(index)
            elif done < count:
                self.bytes += int(offsets[done] - offsets[0])
                return False
        self.survey.add(Records(records.data, records.bounds[done:]))
        self.bytes += int(offsets[count] - offsets[0])
        return bool(offsets[-1] < reach)


async def survey_of(source: Source, resources: Resources) -> Survey:
    """Of everything or, past SAMPLE_BYTES, of the starts of evenly spaced files."""
    sampler, files = _Sampler(source, resources), len(source.files)
    if source.total_bytes <= SAMPLE_BYTES:
        await sampler.read(range(files), math.inf)
    else:
        share = min(source.total_bytes // files + 1, _LEAST_FROM_A_FILE)
        count = min(files, max(1, SAMPLE_BYTES // share))
        reach = SAMPLE_BYTES // count
        await sampler.read([0], reach)
        # Each file gives a whole record at least, so where records are huge, fewer files do.
        count = min(count, math.ceil(SAMPLE_BYTES / max(sampler.bytes, reach)))
        await sampler.read((nth * files // count for nth in range(1, count)), reach)
    survey = sampler.survey
    if sampler.damage and not survey.records:
        raise sampler.damage
    complete = sampler.files == files and not sampler.cut_short and not sampler.damage
    survey.sample = {"files": sampler.files, "bytes": sampler.bytes, "complete": complete}
    return survey
