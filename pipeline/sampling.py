"""Chooses and reads the fixed sample that inference rests on."""

import numpy as np

from pipeline.errors import Error
from pipeline.limits import MIB
from pipeline.parsing.inference import Survey
from pipeline.reading.items import Chunk, Damage
from pipeline.reading.pool import Resources
from pipeline.reading.scan import Scan
from pipeline.reading.source import Source

SAMPLE_BYTES = 256 * MIB
_LEAST_FROM_A_FILE = MIB


def _choose(source: Source) -> tuple[list[int], float]:
    """Evenly spaced files, and the offset before which their records are taken."""
    files = len(source.files)
    if source.total_bytes <= SAMPLE_BYTES:
        return list(range(files)), np.inf
    count = min(
        files, max(1, SAMPLE_BYTES // min(source.total_bytes // files + 1, _LEAST_FROM_A_FILE))
    )
    return [nth * files // count for nth in range(count)], SAMPLE_BYTES // count


async def survey_of(source: Source, resources: Resources) -> Survey:
    survey, damage = Survey(source.limits), None
    chosen, reach = _choose(source)
    sampled = 0

    def add(chunk: Chunk, count: int) -> None:
        survey.add(chunk.records(count))

    with Scan(source, resources, chosen) as scan:
        async for index, item in scan:
            if isinstance(item, Chunk):
                offsets = item.first.offset + item.bounds - item.bounds[0]
                count = int(np.searchsorted(offsets[:-1], reach))
                sampled += int(offsets[count] - offsets[0])
                await resources.compute.run(add, item, count)
                if offsets[-1] >= reach:
                    scan.abandon(index)
            elif isinstance(item, Damage):
                damage = damage or item.error
            elif isinstance(item, Error):
                raise item
            if survey.hopeless:
                break
    if damage and not survey.records:
        raise damage
    complete = reach == np.inf and not damage and not survey.hopeless
    survey.sample = {"files": len(chosen), "bytes": sampled, "complete": complete}
    return survey
