"""Every flipped bit and every cut, against the decoder alone."""

import gzip
import random
from itertools import accumulate

import numpy as np
import pytest

from pipeline.reading.decoder import open_tfrecord
from pipeline.reading.items import Chunk, Place
from pipeline.runtime.limits import Limits
from pipeline.storage.base import File
from tests.support.records import COMPRESSORS, frame, header_declaring

RECORDS = [b"first", b"", random.Random(0).randbytes(40), b"last" * 5]
PLAIN = b"".join(map(frame, RECORDS))
OFFSETS = list(accumulate((len(record) + 16 for record in RECORDS), initial=0))


def decode(stored, piece=1 << 30):
    """The records, and the details of each damaged spot."""
    data = np.frombuffer(stored, np.uint8)
    decoder = open_tfrecord(File("f", len(data), ""), data, Place(), "", Limits())
    records, errors = [], []
    for at in range(0, len(data), piece):
        for items, _ in decoder.decode(data[at : at + piece], at + piece >= len(data)):
            for item in items:
                if isinstance(item, Chunk):
                    records += [item.record(n).tobytes() for n in range(len(item))]
                else:
                    errors.append(item.error.as_json())
        if decoder.done:
            break
    return records, errors


def flips(data):
    for bit in range(8 * len(data)):
        yield bit // 8, (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_where_the_input_is_cut_into_pieces_changes_nothing(compression):
    stored = COMPRESSORS[compression](PLAIN)
    assert all(decode(stored, piece) == (RECORDS, []) for piece in range(1, len(stored) + 1))


def test_every_flipped_bit_in_a_plain_file():
    for byte, stored in flips(PLAIN):
        record = np.searchsorted(OFFSETS, byte, side="right") - 1
        records, [error] = decode(stored)
        assert (error["code"], error["record"], error["offset"]) == (
            "data_loss",
            record,
            OFFSETS[record],
        )
        framing_holds = byte >= OFFSETS[record] + 12
        assert records == RECORDS[:record] + RECORDS[record + 1 :] * framing_holds
        assert decode(stored, 7) == (records, [error])


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_every_flipped_bit_in_a_compressed_file(compression):
    """A bit that no checksum covers, such as gzip's timestamp, must leave every record right."""
    caught = 0
    for _, stored in flips(original := COMPRESSORS[compression](PLAIN)):
        records, errors = decode(stored)
        assert errors or records == RECORDS
        assert set(records) <= set(RECORDS)
        assert decode(stored, 5) == (records, errors)
        caught += bool(errors)
    assert caught > 8 * (len(original) - 9)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_cut(compression):
    stored = COMPRESSORS[compression](PLAIN)
    for size in range(1, len(stored)):
        records, errors = decode(stored[:size])
        assert records == RECORDS[: len(records)]
        if not compression and size in OFFSETS:  # the format itself cannot show this cut
            assert (len(records), errors) == (OFFSETS.index(size), [])
        else:
            [error] = errors
            assert "truncated" in error["message"] and error["offset"] == OFFSETS[len(records)]


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("length", [2**60, 2**64 - 1, 2**31])
def test_a_huge_length_with_a_valid_checksum(compression, length):
    records, [error] = decode(COMPRESSORS[compression](PLAIN + header_declaring(length) + b"x"))
    assert records == RECORDS and f"{length:,}" in error["message"]


def test_garbage_after_a_gzip_stream():
    records, [error] = decode(gzip.compress(PLAIN) + b"and then some text")
    assert records == RECORDS and "GZIP stream is damaged" in error["message"]


def test_output_that_spans_many_inflated_pieces():
    large = [bytes([n]) * 700_001 + random.Random(n).randbytes(9000) for n in range(6)]
    assert decode(gzip.compress(b"".join(map(frame, large)))) == (large, [])
