"""Chooses and reads the fixed sample that inference rests on.

Which records it holds depends on the files alone, never on how their reading was cut or timed.
"""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from recordfeed_engine.catalog.survey.census import Census, part_of
from recordfeed_engine.catalog.survey.clumping import weak_shuffle
from recordfeed_engine.catalog.survey.inference import Findings, Survey
from recordfeed_engine.catalog.survey.profile import Profile
from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source

SAMPLE_BYTES = 256 * MIB
_LEAST_FROM_A_FILE = MIB
_GIVE_UP_AFTER = 1000  # records at the start of a file, if none is an Example
_RECORD_BITS = 40  # of a number that names a record, after its file's


class _Sampler:
    def __init__(self, source: Source, resources: Resources, census: Census) -> None:
        self._source = source
        self._resources = resources
        self._with_examples: set[int] = set()
        self._finished: set[int] = set()
        self._census = census
        self.files = self.bytes = 0
        self.cut_short = False

    async def read(self) -> None:
        """Everything or, past SAMPLE_BYTES, the starts of evenly spaced files."""
        files, total_bytes = len(self._source.files), self._source.total_bytes
        if total_bytes <= SAMPLE_BYTES:
            await self._read(range(files), math.inf)
            return
        share = min(total_bytes // files + 1, _LEAST_FROM_A_FILE)
        count = min(files, max(1, SAMPLE_BYTES // share))
        reach = SAMPLE_BYTES // count
        await self._read([0], reach)
        # Each file gives a whole record at least, so where records are huge, fewer files do.
        count = min(count, math.ceil(SAMPLE_BYTES / max(self.bytes, reach)))
        await self._read((nth * files // count for nth in range(1, count)), reach)

    async def _read(self, indexes: Iterable[int], reach: float) -> None:
        """Survey the records of these files that start before the offset `reach`."""
        with Scan(self._source, self._resources, indexes) as scan:
            async for index, item in scan:
                if item is None:
                    self.files += 1
                    self._census.end_file(index)
                elif isinstance(item, DataLoss):  # it holds more or fewer records than is declared
                    self._census.note_damage(index, item, skippable=False)
                elif isinstance(item, Error):
                    raise item
                elif index in self._finished:
                    continue
                elif isinstance(item, Damage):
                    self._census.note_damage(index, item.error, item.skippable)
                elif not await self._resources.compute.run(self._add, index, item, reach):
                    self.cut_short = True
                    self._finished.add(index)
                    scan.abandon(index)

    def _add(self, index: int, chunk: Chunk, reach: float) -> bool:
        """Whether more of this file is wanted."""
        offsets = chunk.first.offset + chunk.bounds - chunk.bounds[0]
        count = int(np.searchsorted(offsets[:-1], reach))
        places = (index << _RECORD_BITS) + chunk.first.number + np.arange(count)
        records, done = replace(chunk.records(count), seeds=places), 0
        if index not in self._with_examples:
            done, before = min(count, _GIVE_UP_AFTER - chunk.first.number), self._census.records
            done = max(done, 0)
            self._census.add_from(index, part_of(records, 0, done))
            if self._census.records > before:
                self._with_examples.add(index)
            elif done < count:
                self.bytes += int(offsets[done] - offsets[0])
                return False
        self._census.add_from(index, part_of(records, done, count))
        self.bytes += int(offsets[count] - offsets[0])
        return bool(offsets[-1] < reach)


async def survey_of(source: Source, resources: Resources) -> Survey:
    survey = Survey(source.limits)
    sampler = _Sampler(source, resources, survey)
    await sampler.read()
    if survey.damage and not survey.records:
        raise survey.damage.copy()
    complete = sampler.files == len(source.files) and not sampler.cut_short and not survey.damage
    survey.sample = {"files": sampler.files, "bytes": sampler.bytes, "complete": complete}
    return survey


async def findings_of(source: Source, survey: Survey, resources: Resources) -> Findings:
    """Reads the source's sample again, unless its survey has them already."""
    if survey.findings is None:
        with closing(Allowance(resources.budget, "statistics")) as memory:
            admit = partial(memory.claim, survey)
            profile = await resources.compute.run(Profile, survey, source.limits, admit)
            await _Sampler(source, resources, profile).read()
            survey.findings = await resources.compute.run(_findings, source, survey, profile)
    return survey.findings


def _findings(source: Source, survey: Survey, profile: Profile) -> Findings:
    # Too few for compressed files, whose inflated size is not known.
    records = survey.records * max(1, source.total_bytes / max(survey.sample["bytes"], 1))
    return Findings(profile.statistics(), weak_shuffle(profile.runs(), records, len(source.files)))
