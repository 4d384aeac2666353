"""Every flipped bit and every cut, against the decoder alone."""

import gzip
import io
import lzma
import random
import tarfile
import zipfile
import zlib
from itertools import accumulate

import cramjam
import numpy as np
import pytest
from zlib_ng import zlib_ng

from recordfeed_engine.core.errors import TooLarge
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.files.reading.decoder import open_tfrecord
from recordfeed_engine.files.reading.inflate import (
    _OUTPUT_PIECE,
    READ_UNIT,
    BrokenCompression,
    inflater_for,
)
from recordfeed_engine.files.reading.items import Chunk, Place
from recordfeed_engine.files.storage.base import File
from tests.support.codecs import CODECS, hadoop_snappy, tensorflow_snappy, zstd
from tests.support.records import COMPRESSORS as RELEASED
from tests.support.records import frame, header_declaring

COMPRESSORS = RELEASED | CODECS
RECORDS = [b"first", b"", random.Random(0).randbytes(40), b"last" * 5]
PLAIN = b"".join(map(frame, RECORDS))
START = Place()
OFFSETS = list(accumulate((len(record) + 16 for record in RECORDS), initial=0))


def opened(stored, name="f", place=START, declared="", **options):
    head = np.frombuffer(stored[:4096], np.uint8)
    return open_tfrecord(File(name, len(stored), ""), head, place, declared, Limits(), **options)


def decode(stored, piece=1 << 30, **options):
    """The records, and the details of each damaged spot."""
    data = np.frombuffer(stored, np.uint8)
    decoder = opened(stored, **options)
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


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB", *CODECS])
def test_every_flipped_bit_in_a_compressed_file(compression):
    """A bit that no checksum covers, such as gzip's timestamp, must leave every record right."""
    caught = 0
    for _, stored in flips(original := COMPRESSORS[compression](PLAIN)):
        records, errors = decode(stored)
        assert errors or records == RECORDS
        assert set(records) <= set(RECORDS)
        assert decode(stored, 5) == (records, errors)
        # A bit in zstd's header may ask for a dictionary or a huge window.
        assert all(error["code"] == "data_loss" for error in errors) or compression == "ZSTD"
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
            assert (error["code"], error["offset"]) == ("data_loss", OFFSETS[len(records)])
            # Cut inside its first header, a Snappy file cannot be told from any other.
            assert "truncated" in error["message"] or ("SNAPPY" in compression and size < 30)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("length", [2**60, 2**64 - 1, 2**31])
def test_a_huge_length_with_a_valid_checksum(compression, length):
    records, [error] = decode(COMPRESSORS[compression](PLAIN + header_declaring(length) + b"x"))
    assert records == RECORDS and f"{length:,}" in error["message"]


@pytest.mark.parametrize("compression", ["GZIP", "BZIP2", "ZSTD"])
def test_what_follows_a_stream(compression):
    compress = COMPRESSORS[compression]
    members = compress(PLAIN[:20]) + compress(b"") + compress(PLAIN[20:])
    assert decode(members + bytes(100_000)) == (RECORDS, [])
    records, [error] = decode(members + b"and then some text")
    assert records == RECORDS and f"{compression} stream is damaged" in error["message"]


@pytest.mark.parametrize("compression", ["GZIP", *CODECS])
def test_output_that_spans_many_inflated_pieces(compression):
    large = [bytes([n]) * 700_001 + random.Random(n).randbytes(30_000) for n in range(6)]
    stored = COMPRESSORS[compression](b"".join(map(frame, large)))
    assert decode(stored) == decode(stored, 50_000) == (large, [])
    assert decode(stored, place=Place(4 * len(frame(large[0])), 4)) == (large[4:], [])
    middle = len(stored) // 2
    damaged = stored[:middle] + bytes(9000) + stored[middle + 9000 :]
    records, errors = decode(damaged, 65_536)
    assert errors and set(records) < set(large) and decode(damaged) == (records, errors)


@pytest.mark.parametrize("compression", ["BZIP2", "ZSTD"])
def test_a_bomb_comes_in_small_pieces_and_meets_the_limit(compression):
    stored = COMPRESSORS[compression](frame(b"x" * 4000) * 1000) * 50
    sizes = []
    with pytest.raises(TooLarge, match="max-inflation"):
        for items, _ in opened(stored).decode(np.frombuffer(stored, np.uint8), True):
            sizes.append(sum(item.nbytes for item in items))
    assert len(sizes) > 1 and max(sizes) < 1 << 20


@pytest.mark.parametrize(("window_log", "held"), [(20, 1 << 20), (22, 4 << 20), (27, 5 << 20)])
def test_a_zstd_window_is_charged_as_it_fills(window_log, held):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    stored = compressor.compress(frame(random.Random(0).randbytes(16_368)) * 320)
    stored += compressor.flush() + bytes(65_536)
    decoder = opened(stored)
    list(decoder.decode(np.frombuffer(stored, np.uint8), False))
    assert decoder.pending_bytes == held


def test_snappy_as_tensorflow_wrote_it():
    stored = bytes.fromhex(
        "0000003549040500090130eab2043e666972737455ff23e5091328000029039807d8ea82a2140d111c5e3d29"
        "156c6173743e04000ce6d09b41"
    )
    assert decode(stored) == ([b"first", b"", b"last" * 5], [])


@pytest.mark.parametrize("size", [0, 1, 59, 300, 0x10101, 300_000])
@pytest.mark.parametrize("compress", [tensorflow_snappy, hadoop_snappy])
def test_snappy_is_known_whatever_its_first_record(compress, size):
    for record in (bytes(size), random.Random(size).randbytes(size)):
        assert decode(compress(frame(record)), declared="SNAPPY") == ([record], [])


def test_hadoop_files_with_empty_groups():
    assert decode(bytes(4)) == ([], [])
    assert decode(hadoop_snappy(PLAIN[:12]) + hadoop_snappy(PLAIN[12:]) + bytes(4)) == (RECORDS, [])


def test_a_hadoop_file_cut_between_the_blocks_of_a_group():
    first = len(frame(RECORDS[0]))
    stored = len(PLAIN).to_bytes(4) + tensorflow_snappy(PLAIN[:first])
    records, [error] = decode(stored)
    assert records == RECORDS[:1] and "truncated" in error["message"]


def test_zstd_that_starts_with_a_skippable_frame():
    assert decode(b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(PLAIN)) == (RECORDS, [])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_decoder_names_its_compression(compression):
    assert opened(COMPRESSORS[compression](PLAIN), declared=compression).compression == compression


def test_damage_tells_the_size_of_a_record_that_alone_is_lost():
    stored = bytearray(PLAIN[:-1])
    stored[13] ^= 1
    [(items, _)] = opened(bytes(stored)).decode(np.frombuffer(stored, np.uint8), True)
    assert [item.size for item in items if not isinstance(item, Chunk)] == [OFFSETS[1], 0]


def tarred(data):
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("part")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return stored.getvalue()


def zipped(data):
    with zipfile.ZipFile(stored := io.BytesIO(), "w") as archive:
        archive.writestr("part", data)
    return stored.getvalue()


def zstd_with_a_long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(
    ("pack", "name", "said"),
    [
        (lzma.compress, "f", "xz"),
        (lambda data: lzma.compress(data, lzma.FORMAT_ALONE), "f.lzma", "LZMA"),
        (cramjam.lz4.compress, "f", "LZ4"),
        (cramjam.snappy.compress, "f", "framed Snappy"),
        (cramjam.brotli.compress, "f.br", "Brotli"),
        (zipped, "f", "zip archive"),
        (tarred, "f", "tar archive"),
        (lambda data: gzip.compress(tarred(data)), "f", "tar archive"),
        (lambda data: gzip.compress(gzip.compress(data)), "f", "compressed twice"),
        (zstd_with_a_long_window, "f", "window over 128 MiB"),
    ],
)
def test_packed_records_that_are_not_read_are_named_and_are_no_damage(pack, name, said):
    records, [error] = decode(bytes(pack(PLAIN)), name=name)
    assert (records, error["code"]) == ([], "invalid_argument") and said in error["message"]


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "`git lfs pull`"),
        (b"/annex/objects/SHA256E-s5--4d7a\n", "`git annex get`"),
        (bytes.fromhex("83af70d10d884a3f00000000000000004000000000000000"), "ArrayRecord"),
        (b"PAR1\x15\x04\x15\x10\x15\x14\x4c\x15\x02", "Parquet"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "download it again"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "download it again"),
        (gzip.compress(b'{"text": "a line"}\n' * 9), "JSON"),
        ("größe,farbe\r\n1,2\r\n".encode(), "but text"),
        (b"x^2 + y, which starts as zlib does", "but text"),
        (bytes(5000), "unfinished copy"),
    ],
)
def test_other_things_in_a_shards_place_are_named(stored, said):
    records, [error] = decode(stored)
    assert (records, error["code"], error["offset"]) == ([], "data_loss", 0)
    assert said in error["message"]


@pytest.mark.parametrize("seed", range(4))
def test_what_survives_damage_is_the_output_of_the_bytes_before_it(seed):
    """Cursors of streams that skip damage depend on exactly these records."""
    rng, damaged = random.Random(seed), 0
    packer = zlib.compressobj(strategy=rng.choice([zlib.Z_FIXED, zlib.Z_DEFAULT_STRATEGY]))
    words = [rng.randbytes(rng.randint(1, 9)) for _ in range(40)]
    sound = packer.compress(b"".join(rng.choices(words, k=500))) + packer.flush()
    for at in range(2, len(sound)):
        stored = sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :]
        member, expected, found = zlib_ng.decompressobj(), b"", b""
        try:
            for place in range(len(stored)):
                expected += member.decompress(stored[place : place + 1])
        except zlib_ng.error:
            damaged += 1
            with pytest.raises(BrokenCompression):
                for piece, _ in inflater_for("ZLIB").inflate(np.frombuffer(stored, np.uint8), True):
                    found += piece.tobytes()
            assert found == expected, at
    assert damaged > 100


def test_that_holds_when_a_piece_fills_up_inside_the_byte_that_fails():
    def bits(number, count):
        return f"{number:0{count}b}"[::-1]

    # A last block whose codes take one bit each: "10" repeats 258 bytes, and "11" is no distance.
    # So one byte can hold three sound repeats, and then the fault.
    block = "1" + bits(2, 2) + bits(29, 5) + bits(0, 5) + bits(14, 4)
    block += "".join(bits(place in (3, 17), 3) for place in range(18))
    block += "".join("01"[symbol in (256, 285)] for symbol in range(286)) + "1" + "10" * 255
    block = int((block + "11")[::-1], 2).to_bytes(len(block) // 8 + 9, "little")
    # So many zeros come first that the piece has room for 254 repeats, but not for 255.
    zeros, deflater = _OUTPUT_PIECE - 254 * 258 - 3, zlib.compressobj()
    stored = deflater.compress(bytes(zeros)) + deflater.flush(zlib.Z_SYNC_FLUSH) + block
    sizes = []
    with pytest.raises(BrokenCompression, match="distance"):
        for piece, _ in inflater_for("ZLIB").inflate(np.frombuffer(stored, np.uint8), True):
            sizes.append(len(piece))
    # The last two repeats share the fault's byte, and the piece is full in the middle of them.
    assert sizes == [zeros + 253 * 258]


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("fault", ["none", "members", "zeros", "cut", "blank", "checksum"])
def test_long_reads_inflate_to_what_single_units_do(compression, fault):
    def inflated(stored, size):
        inflater, data, pieces = inflater_for(compression), np.frombuffer(stored, np.uint8), []
        try:
            for at in range(0, len(data), size):
                inflating = inflater.inflate(data[at : at + size], at + size >= len(data))
                pieces += (piece.tobytes() for piece, _ in inflating)
            inflater.finish()
        except BrokenCompression as damage:
            return b"".join(pieces), str(damage)
        return b"".join(pieces), None

    plain = np.random.default_rng(0).integers(0, 16, 3 * MIB, np.uint8).tobytes()
    if fault == "zeros":
        plain = plain[:MIB] + bytes(8 * MIB) + plain[MIB:]
    parts = [plain[:MIB], plain[MIB:]] if fault == "members" else [plain]
    stored = bytearray(b"".join(map(COMPRESSORS[compression], parts)))
    if fault == "cut":
        del stored[900_000:]
    elif fault == "blank":
        stored[600_000:700_000] = bytes(100_000)  # which holds a block's header
    elif fault == "checksum":
        stored[-1] ^= 1
    output, damage = inflated(stored, MIB)
    assert (output, damage) == inflated(stored, READ_UNIT)
    assert output[:MIB] == plain[:MIB]
    assert damage or output == plain
    assert (damage is None) == (fault in ("none", "members", "zeros"))
