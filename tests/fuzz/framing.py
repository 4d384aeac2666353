"""Damaged files, cut into pieces anywhere, against a reader that checks with crc32c."""

import zlib

import numpy as np

from recordfeed_engine.core.errors import DataLoss, InvalidArgument, TooLarge
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.files.reading.decoder import open_tfrecord
from recordfeed_engine.files.reading.items import Chunk, Place
from recordfeed_engine.files.storage.base import File
from tests.fuzz.mutation import mutated
from tests.support.records import frame, header_declaring

_LIMITS = (Limits(), Limits(), Limits(max_record_bytes=40))
_WINDOW_BITS = (31, 15)  # gzip, zlib
_EMPTY_HADOOP_SNAPPY = bytes(4)
_SIZES = (0, 1, 7, 8, 9, 31, 40, 41, 120, 0x178, 0x8B1F)
_LENGTHS = (0, 1, 15, 16, 17, 1 << 30, 1 << 31, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1)


def one_round(rng):
    sizes = rng.choices(_SIZES, [20] * (len(_SIZES) - 2) + [2, 0.2], k=rng.randint(1, 6))
    records = [rng.randbytes(size) for size in sizes]
    frames, limits = list(map(frame, records)), rng.choice(_LIMITS)
    for _ in range(50):
        stored, plain = _damaged(rng, frames)
        try:
            found = _decoded(rng, stored, limits)
            if plain is None:
                assert None in (payload for _, payload in found), "the damage went unreported"
                assert all(payload in (None, *records) for _, payload in found)
                assert found == _decoded(rng, stored, limits), "it depends on the pieces"
            elif stored == _EMPTY_HADOOP_SNAPPY:
                assert not found
            else:
                assert found == _reference(plain, limits.max_record_bytes)
        except Exception as failure:
            failure.add_note(f"the file: {stored.hex()}")
            raise
        sound = all(payload is not None for _, payload in found)
        yield "broken compression" if plain is None else "sound" if sound else "damaged"


def _damaged(rng, frames):
    """A file, and what it inflates to; None if it does not."""
    way, bits, plain = rng.randrange(10), rng.choice(_WINDOW_BITS), b"".join(frames)
    if way == 0:
        cut = rng.randrange(len(plain) + 1)
        members = [plain[:cut], plain[cut:]] if rng.random() < 0.3 else [plain]
        stored = mutated(rng, b"".join(zlib.compress(each, 1, bits) for each in members))
        return stored, _inflated(stored, bits)
    if way <= 2:  # a false length under a true checksum
        index = rng.randrange(len(frames))
        length = rng.choice(_LENGTHS) if way == 1 else rng.randrange(len(plain) + 20)
        lying = header_declaring(length) + frames[index][12:]
        plain = b"".join([*frames[:index], lying, *frames[index + 1 :]])
    else:
        plain = mutated(rng, plain)
    return zlib.compress(plain, 1, bits) if rng.random() < 0.1 else plain, plain


def _inflated(stored, bits):
    plain = b""
    while stored:
        member = zlib.decompressobj(bits)
        try:
            plain += member.decompress(stored)
        except zlib.error:
            return None
        if not member.eof:
            return None
        stored = member.unused_data.lstrip(b"\0")
    return plain


def _reference(plain, longest):
    """Each record's place and payload, which is None where it is damaged."""
    found, at = [], 0
    while at < len(plain):
        place, length = Place(at, len(found)), int.from_bytes(plain[at : at + 8], "little")
        end = at + 16 + length
        if plain[at : at + 12] != header_declaring(length) or end > len(plain) or length > longest:
            return [*found, (place, None)]
        payload = plain[at + 12 : end - 4]
        found.append((place, payload if frame(payload) == plain[at:end] else None))
        at = end
    return found


def _decoded(rng, stored, limits):
    cuts = sorted(rng.randrange(len(stored) + 1) for _ in range(rng.choice((0, 0, 1, 2, 5))))
    file = File("part", len(stored), "")
    decoder = open_tfrecord(file, np.frombuffer(stored, np.uint8), Place(), "", limits)
    found = []
    for start, end in zip([0, *cuts], [*cuts, len(stored)], strict=True):
        piece = np.frombuffer(stored[start:end], np.uint8)
        for items, _ in decoder.decode(piece, end == len(stored)):
            for item in items:
                if isinstance(item, Chunk):
                    found += [(item.place(n), item.record(n).tobytes()) for n in range(len(item))]
                elif isinstance(item.error, DataLoss):
                    details = item.error.details
                    found.append((Place(details["offset"], details["record"]), None))
                elif isinstance(item.error, InvalidArgument):
                    # A damaged start may spell the magic number of a packing that is not read.
                    assert not found and "is not read" in item.error.message
                    found.append((Place(), None))
                else:
                    assert isinstance(item.error, TooLarge)
                    offset = int(item.error.message.split("offset ")[1].split()[0])
                    found.append((Place(offset, len(found)), None))
        if decoder.done:
            return found
    raise AssertionError("the decoder did not finish")
