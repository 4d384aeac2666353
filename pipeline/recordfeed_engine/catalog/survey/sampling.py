"""Chooses and reads the fixed sample that inference rests on.

Which records it holds depends on the files alone, never on how their reading was cut or timed.
"""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial

import anyio
import numpy as np

from recordfeed_engine.catalog.survey.census import Census, part_of
from recordfeed_engine.catalog.survey.clumping import weak_shuffle
from recordfeed_engine.catalog.survey.inference import Findings, Survey
from recordfeed_engine.catalog.survey.profile import Profile
from recordfeed_engine.core.errors import DataLoss, Error
from recordfeed_engine.core.limits import KIB, MIB
from recordfeed_engine.core.memory import Allowance
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.files.reading.inflate import READ_UNIT
from recordfeed_engine.files.reading.items import HEAD_BYTES, Chunk, Damage, Decoder, Place
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_engine.files.reading.source import Source

SAMPLE_BYTES = 256 * MIB
# Smaller samples, for questions that a few records usually answer, and for each source of a mix.
SMALL_SAMPLE_BYTES, GLANCE_BYTES = 4 * MIB, 64 * KIB
_MOST_FILES_IN_A_SMALL_SAMPLE, _SMALL_READS_AT_ONCE = 64, 8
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

    async def read_small(self, size: int) -> None:
        """Survey about `size` bytes, from the starts of a few evenly spaced files.

        A Scan would read many times that much ahead, so this asks for just what it wants.
        """
        files, total_bytes = len(self._source.files), self._source.total_bytes
        share = min(total_bytes // max(files, 1) + 1, _LEAST_FROM_A_FILE)
        count = files if total_bytes <= size else max(1, size // share)
        count = min(count, files, _MOST_FILES_IN_A_SMALL_SAMPLE)
        reach = size if total_bytes <= size else size // count
        adding = anyio.Lock()
        with closing(Allowance(self._resources.budget, "sampling records")) as memory:
            starts = (nth * files // count for nth in range(count))
            reads = (partial(self._read_start, index, reach, adding, memory) for index in starts)
            await all_of(reads, _SMALL_READS_AT_ONCE)

    async def _read_start(
        self, index: int, reach: int, adding: anyio.Lock, memory: Allowance
    ) -> None:
        """Survey the records of one file that start before the offset `reach`."""
        source, file = self._source, self._source.files[index]

        def add(decoder: Decoder, data: Bytes, is_last: bool) -> bool:
            for items, _ in decoder.decode(data, is_last):
                for item in items:
                    if isinstance(item, Damage):
                        self._census.note_damage(index, item.error, item.skippable)
                    elif not self._add(index, item, reach):
                        self.cut_short = True
                        return False
            return not decoder.done

        decoder, offset, wants_more = None, 0, bool(file.size)
        while wants_more:
            # After the first read, what is still wanted is the end of one record.
            wanted = min(decoder.pending_bytes if decoder else reach, SMALL_SAMPLE_BYTES)
            size = min((wanted // READ_UNIT + 1) * READ_UNIT, file.size - offset)
            memory.claim(index, size + 2 * (decoder.pending_bytes if decoder else 0))
            data = await source.storage.read(file, offset, size)
            decoder, offset = (
                decoder or source.decoder(file, data[:HEAD_BYTES], Place()),
                offset + size,
            )
            async with adding:
                is_last = offset == file.size
                wants_more = await self._resources.compute.run(add, decoder, data, is_last)
        memory.release(index)
        self.files += 1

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


async def survey_of(source: Source, resources: Resources, size: int | None = None) -> Survey:
    """Survey the source's full sample or, given a `size` in bytes, a small one."""
    survey = Survey(source.limits)
    sampler = _Sampler(source, resources, survey)
    await (sampler.read() if size is None else sampler.read_small(size))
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
