"""Which files a pattern gives, which it gave the first release, and what is said about them."""

import asyncio
import bz2
import gzip
import lzma
import os
import random

import pytest

from recordfeed_engine.core.errors import NotFound
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.finding import find_files
from recordfeed_engine.files.storage.local import LocalStorage
from recordfeed_engine.stream import cursor_1
from tests.support.engine import with_engine
from tests.support.records import frame

RECORD, TEXT = frame(b"record"), b"this file holds no records"


@pytest.fixture
def heads():
    return []


@pytest.fixture
def listing(tmp_path, heads):
    class Watched(LocalStorage):
        async def read(self, file, offset, size):
            heads.append(file.path)
            return await super().read(file, offset, size)

    def listing(pattern, files=()):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(files[name] if isinstance(files, dict) else RECORD)
        disk = Pool("disk", 2)
        try:
            return asyncio.run(find_files(Watched(str(tmp_path), disk), pattern, Limits(), disk))
        finally:
            disk.close()

    return listing


def paths(files):
    return None if files is None else " ".join(file.path for file in files)


def warned(listing):
    return {warning["code"]: warning["message"] for warning in listing.warnings}


MIXED = {
    "README": TEXT,
    "_0.tfrecord": RECORD,
    "_1": gzip.compress(RECORD),
    "_SUCCESS": b"",
    "_notes": TEXT,
    "_temporary/a": RECORD,
    ".a.crc": TEXT,
    "a.tfrecord": RECORD,
    "b.json": RECORD,
    "d/c.txt": bz2.compress(RECORD),
    "d/e": RECORD,
    "d_$folder$": b"folder",
}


@pytest.mark.parametrize(
    ("pattern", "now", "released"),
    [  # `released` is what version 0.1.0 listed
        (".", "_0.tfrecord _1 a.tfrecord b.json d/c.txt d/e", "a.tfrecord b.json d/e d_$folder$"),
        (
            "*",
            "_0.tfrecord _1 a.tfrecord b.json d/c.txt d/e",
            "README a.tfrecord b.json d/e d_$folder$",
        ),
        ("*.tfrecord", "_0.tfrecord a.tfrecord", "a.tfrecord"),
        (
            "_*",
            "_0.tfrecord _1 _temporary/a",
            "_0.tfrecord _1 _SUCCESS _notes _temporary/a",
        ),
        ("d", "d/c.txt d/e", "d/e"),
        ("d/*", "d/c.txt d/e", None),
        ("*.tfrecord,_0.tfrecord", "_0.tfrecord a.tfrecord", None),
        ("?0.*", "_0.tfrecord", ""),  # the release found nothing, so it wrote no cursor
        ("README", "README", None),
        ("a.*,R*", "README a.tfrecord", None),
    ],
)
def test_a_pattern_now_and_in_the_first_release(listing, pattern, now, released, tmp_path):
    found = listing(pattern, MIXED)
    assert (paths(found.files), found.warnings) == (now, [])
    then = with_engine(tmp_path, lambda engine: cursor_1._files_found(pattern, engine.catalog))
    assert paths(then) == (now if released is None else released)


@pytest.mark.parametrize(
    ("names", "pattern", "now"),
    [
        ("_stats.pb part-0.tfrecords", ".", "part-0.tfrecords"),
        ("_stats.pb part-0.tfrecords", "*", "part-0.tfrecords"),
        ("_stats.pb part-0.tfrecords", "*.pb", "_stats.pb"),
        ("_0.pb aa.pb", ".", "_0.pb aa.pb"),
        ("_0.pb _1.pb", ".", "_0.pb _1.pb"),
    ],
)
def test_records_under_the_name_of_a_hidden_side_file(listing, names, pattern, now):
    assert paths(listing(pattern, dict.fromkeys(names.split(), RECORD)).files) == now


def test_only_heads_that_decide_something_are_read(listing, heads):
    listing(".", MIXED)
    assert sorted(heads) == ["README", "_1", "_notes", "b.json", "d/c.txt"]


def test_a_doubtful_file_whose_records_start_far_in(listing):
    large = bz2.compress(frame(random.Random(0).randbytes(50_000)))
    files = {"_a": large, "_b": lzma.compress(RECORD), "c.json.bz2": bz2.compress(large[::-1])}
    assert paths(listing(".", files).files) == "_a _b"


def test_a_damaged_shard_is_not_taken_for_a_side_file(listing):
    files = {"_x.tfrecord": TEXT, "part-0.pb": RECORD, "part-1.pb": TEXT, "saved_model.pb": TEXT}
    assert paths(listing("*", files).files) == "_x.tfrecord part-0.pb part-1.pb"
    assert paths(listing("s*.pb").files) == "saved_model.pb"


def test_only_side_files(listing):
    with pytest.raises(NotFound, match=r"'a\.parquet' is not TFRecord but a Parquet file"):
        listing("*", {"a.parquet": b"PAR1" + bytes(20)})


def test_a_bad_link_that_starts_with_an_underscore_does_not_fail_its_folder(listing, tmp_path):
    (tmp_path / "_latest").symlink_to("nowhere")
    (tmp_path / "_outside").symlink_to(tmp_path.parent)
    assert paths(listing(".", ["a"]).files) == "a"


def shards(stem, total, *indexes):
    return [f"{stem}-{index:05d}-of-{total:05d}" for index in indexes]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (shards("d/a", 4, 0, 1, 3), "3 of the 4 shards of 'd/a' exist, and the first that is"),
        (shards("d/a", 4, 0, 1, 3), "missing is number 2"),
        (shards("a", 3, 1, 3), "missing is number 2"),
        (["a_1-of-2.gz", "a_2-of-2.gz.idx"], "1 of the 2 shards of 'a'"),
        ([*shards("x/a", 2, 0, 1), *shards("y/a", 2, 0)], "1 of the 2 shards of 'y/a'"),
        ([f"{stem}-0-of-999999999" for stem in "abcde"], "and 2 more like these"),
    ],
)
def test_missing_shards(listing, files, said):
    stored = {name: TEXT if name.endswith("idx") else RECORD for name in files}
    [(code, message)] = warned(listing(".", stored)).items()
    assert code == "missing_shards" and said in message


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        (".", shards("a", 2, 1, 2)),
        (".", ["a-00000-of-00002-3fa9.gz", "a-00001-of-00002-77c0"]),
        (".", [*shards("x/a", 2, 0), *shards("y/a", 2, 1)]),
        ("a-00001-*", shards("a", 2, 0, 1)),
        ("a@1", [*shards("a", 1, 0), *shards("a", 2, 0)]),
        (".", [*shards("a-train.tfrecord", 1, 0), *shards("a-extra.tfrecord", 1, 0)]),
    ],
)
def test_whole_sets_and_chosen_shards_get_no_warning(listing, pattern, files):
    assert listing(pattern, files).warnings == []


def test_two_sets_of_one_name(listing):
    found = listing("a-*", [*shards("a", 2, 0, 1), *shards("a", 4, 0, 1, 2, 3)])
    assert len(found.files) == 6 and list(warned(found)) == ["mixed_shards"]
    assert "-of-00002 and -of-00004" in warned(found)["mixed_shards"]


def test_a_tfds_folder(listing):
    names = [f"s/1.0.0/s-{split}.tfrecord-00000-of-00001" for split in ("train", "validation")]
    found = listing("s", dict.fromkeys(names, RECORD) | {"s/1.0.0/dataset_info.json": TEXT})
    assert paths(found.files) == " ".join(names)
    message = warned(found)["mixed_splits"]
    assert "['train', 'validation']" in message and "`tfds`" in message
    assert listing("s/*/*train*").warnings == []


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_download_cache(listing, tmp_path, link):
    assert listing(".", ["blobs/x", "snapshots/r/b.tfrecord"]).warnings == []
    link(tmp_path / "blobs/x", tmp_path / "snapshots/r/a.tfrecord")
    message = warned(listing("."))["duplicate_files"]
    assert "'blobs/x' and 'snapshots/r/a.tfrecord' are one file" in message
    assert listing("snapshots").warnings == []
