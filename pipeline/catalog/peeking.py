"""Reads a run of records as they are stored, for people to look at."""

from collections.abc import AsyncGenerator
from contextlib import closing

from pipeline.catalog.catalog import Catalog
from pipeline.messages.json_format import plain_json
from pipeline.reading.items import Chunk
from pipeline.reading.scan import Scan
from pipeline.reading.source import Source
from pipeline.runtime.limits import KIB
from pipeline.runtime.memory import Allowance
from pipeline.survey.specless import contents_json

_STORED_BYTES_A_PIECE = 256 * KIB
_GROWTH = 24  # a one-byte integer is eight in protobuf, eight in an array, and then text


async def record_lines(
    catalog: Catalog, source: Source, skip: int, limit: int
) -> AsyncGenerator[bytes, None]:
    """JSON lines, a few at a time. Damage on the way is raised. The caller closes it."""
    resources, first = catalog.resources, 0
    for count in catalog.known_counts(source):
        if count is None or count > skip:
            break
        first, skip = first + 1, skip - count
    with (
        Scan(source, resources, range(first, len(source.files)), lanes=1) as scan,
        closing(Allowance(resources.budget, "decoding a record")) as memory,
    ):
        async for index, chunk in scan.chunks():
            start, skip = min(skip, len(chunk)), max(skip - len(chunk), 0)
            while start < len(chunk):
                fitting = chunk.bounds.searchsorted(chunk.bounds[start] + _STORED_BYTES_A_PIECE)
                stop = min(int(fitting), start + limit, len(chunk))
                memory.claim(scan, _GROWTH * int(chunk.bounds[stop] - chunk.bounds[start]))
                path = source.files[index].path
                yield await resources.compute.run(_lines, path, chunk, range(start, stop))
                start, limit = stop, limit - (stop - start)
                if not limit:
                    return


def _lines(path: str, chunk: Chunk, indexes: range) -> bytes:
    lines = []
    for index in indexes:
        record, (offset, number) = chunk.record(index).tobytes(), chunk.place(index)
        place = plain_json({"file": path, "record": number, "offset": offset, "size": len(record)})
        lines.append(b"%b,%b\n" % (place[:-1], contents_json(record)[1:]))
    return b"".join(lines)
