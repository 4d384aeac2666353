"""A few bytes that depend on a source's contents, by which a cursor knows its files again.

Names and sizes do not show that a file was written again with its records in another order, and a
modification time changes with every copy. A witness has five independent one-byte marks. Each of
the first four is a hash over the stored checksum of one of the files' first records, and the last
is over the files' last bytes. Writing a file again changes nearly all the marks. Damaging or
repairing a record changes one at most, and a copy changes none.

Stored cursors hold witnesses, so how they are worked out is frozen.
"""

import hashlib
from collections.abc import Sequence

from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.kernels import FOOTER, HEADER, checksum, starts_with_frame
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.order.cursor import UNKNOWN_MARK
from recordfeed_engine.order.cursor_body import WITNESS_BYTES

Traces = Sequence[bytes | None]
"""What one file adds to each mark. None is where damage hides that."""

UNREADABLE_TRACES: Traces = [None] * WITNESS_BYTES
# The most files that are looked at: of a lone source, and of each source of a mix.
FILES_ALONE, FILES_IN_A_MIX = 64, 8

_RECORDS = WITNESS_BYTES - 1
_START_BYTES = 16 * KIB
_TRACE_BYTES = 8


def spaced(files: Sequence[File], most: int) -> list[File]:
    """Return up to `most` of the files, evenly spaced."""
    count = min(most, len(files))
    return [files[nth * len(files) // count] for nth in range(count)]


def witness_of(files: Sequence[Traces]) -> bytes:
    marks = bytearray()
    for mark in range(WITNESS_BYTES):
        known = [trace for traces in files if (trace := traces[mark]) is not None]
        digest = hashlib.sha256(b"".join(known)).digest()
        marks.append(1 + int.from_bytes(digest) % 255 if len(known) == len(files) else UNKNOWN_MARK)
    return bytes(marks)


async def traces_of(storage: Storage, file: File) -> Traces:
    """It takes one read for a small file, two for one of small records, and at most six."""
    if not file.size:
        return [b""] * WITNESS_BYTES
    start = await storage.read(file, 0, min(file.size, _START_BYTES))

    async def read(offset: int, size: int) -> Bytes:
        size = min(size, file.size - offset)
        if offset + size <= len(start) or not size:
            return start[offset : offset + size]
        return await storage.read(file, offset, size)

    traces: list[bytes | None] = []
    if detect_compression(start[:HEAD_BYTES]):
        # Its checksums cannot be seen, but other records compress to other bytes all through.
        places = (nth * len(start) // WITNESS_BYTES for nth in range(1, WITNESS_BYTES))
        traces += [start[place : place + 4 * _TRACE_BYTES].tobytes() for place in places]
    offset, header = 0, start[:HEADER]
    while len(traces) < _RECORDS and offset < file.size:
        end = offset + HEADER + int.from_bytes(header[:8].tobytes(), "little")
        if not starts_with_frame(header) or end + FOOTER > file.size:
            traces += [None] * (_RECORDS - len(traces))
            break
        following = await read(end, FOOTER + HEADER)
        stored, header = following[:FOOTER].tobytes(), following[FOOTER:]
        is_damaged = end <= len(start) and (
            checksum(start[offset + HEADER : end]) != int.from_bytes(stored, "little")
        )
        traces.append(None if is_damaged else stored)
        offset = end + FOOTER
    traces += [b""] * (_RECORDS - len(traces))
    # A plain file ends with its last record's checksum, and a gzip file with that of all of it.
    return [*traces, (await read(max(file.size - _TRACE_BYTES, 0), _TRACE_BYTES)).tobytes()]
