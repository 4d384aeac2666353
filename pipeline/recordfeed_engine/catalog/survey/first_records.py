"""Reads the first few records of one file, with few and small requests."""

from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.items import HEAD_BYTES, Chunk, Decoder, Place
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File

_FIRST_READ_BYTES = 128 * KIB


async def first_records(
    source: Source, file: File, count: int, most_bytes: int, disk: Pool
) -> list[bytes]:
    """Return up to `count` sound records, from the file's first `most_bytes` stored bytes."""
    records: list[bytes] = []

    def decode(decoder: Decoder, data: Bytes, is_last: bool) -> None:
        for items, _ in decoder.decode(data, is_last):
            for chunk in (item for item in items if isinstance(item, Chunk)):
                wanted = min(len(chunk), count - len(records))
                records.extend(chunk.record(index).tobytes() for index in range(wanted))
            if len(records) == count:
                return

    decoder, offset, end = None, 0, min(file.size, most_bytes)
    while offset < end and len(records) < count and not (decoder and decoder.done):
        size = min(max(7 * offset, _FIRST_READ_BYTES), end - offset)
        data = await source.storage.read(file, offset, size)
        decoder = decoder or source.decoder(file, data[:HEAD_BYTES], Place())
        offset += size
        await disk.run(decode, decoder, data, offset == file.size)
    return records
