"""As first written: version 2 cursors and their orders, seeds, indexes and cached copies."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from recordfeed_engine.batch.selection.frames import NO_FRAMES, Frames, StoredFeature
from recordfeed_engine.catalog.index_files import IndexFiles
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.files.storage.data_cache import DataCache
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.index import FileIndex, FileLengths
from tests.pipeline.order.test_every_order import FEATURES, one_rank
from tests.support.engine import with_engine
from tests.support.records import example
from tests.support.units import write_source

PINNED = Path(__file__).parents[2] / "fixtures/cursors_2.json"
CASES = {
    "global": {"file_pattern": "a", "shuffle": "global"},
    "chosen": {
        "file_pattern": "a",
        "file_buffer_size": 6,
        "split": "[10%:]",
        "where": "id % 5 != 0",
    },
    "past a checkpoint": {
        "file_pattern": "long",
        "file_buffer_size": 6,
        "where": "id > 0",
        "batch_size": 1100,
    },
    "concat": {
        "file_pattern": "a",
        "shuffle": "global",
        "pack": {"length": 5, "eos": {"tokens": 1}},
    },
    "best fit": {
        "file_pattern": "a",
        "pack": {"length": 6, "method": "best_fit", "window": 9, "too_long": "split"},
    },
    "by length": {
        "file_pattern": "a",
        "shuffle": False,
        "batch_by_length": {"by": "tokens", "max_tokens": 24, "window": 12, "multiple": 2},
    },
    "mix": {
        "sources": {
            "web": {"file_pattern": "a", "weight": 2.5, "shuffle": "global"},
            "code": {"file_pattern": "b"},
            "paused": {"file_pattern": "b", "weight": 0},
        },
        "on_exhausted": "continue",
    },
}
INDEX = (
    "fca40fb09bb2ad1704a7c3447f329af1.index",
    "524649580100030003000000000000009f230cb9e683bff79b3d1d97520586a3"
    "050000002c010000000000005b5d189e7735",
)
INDEX_WITH_DAMAGE = (
    "524649580100080001000000000000009f230cb9e683bff79b3d1d97520586a3050000005b5dcaa63257"
)
LENGTHS_SLOT = ".lengths24"
LENGTHS = {
    "with a fault": (
        "52464958010000000200000000000000850740365ce5618d237367cc504c4fcb07000000feffffff"
        "5b5b22696e76616c69645f617267756d656e74222c20226e6f206c656e677468222c207b22726563"
        "6f7264223a20317d5d5d3d91e40a"
    ),
    "of pairs": (
        "524649580100040002000000000000008c47aa39b92eaa6e0351bcde617f1c550900000003000000"
        "ffffffffffffffff5b5d4e74a1f6"
    ),
    "of clips": (
        "52464958010014000b000000000000008c47aa39b92eaa6e0351bcde617f1c550200000000000000"
        "02000000000000000000000000000000000000000000000005000000000000000500000000000000"
        "120000001a01000014000000c9f226e117000000868389c621000000020000002900000067bab700"
        "5b5d4ac41726"
    ),
}


def write_files(root):
    write_source(root / "a", [[n % 8 for n in range(15)], [3, 1, 4, 1, 5]])
    write_source(root / "b", [[2] * 7], first_id=100)
    write_source(root / "long", [[0] * 700] * 2)


def emitted(root, case, **more):
    """Each step's cursor, and its first units' ids."""
    options = {"features": FEATURES, "num_epochs": 1, "batch_size": 8} | CASES[case] | more
    steps, _ = with_engine(root, lambda engine: one_rank(engine, options))
    return [
        [fields["cursor"], [unit[1] if "pack" in options else unit for unit in units[:8]]]
        for fields, units in steps
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_files(root := tmp_path_factory.mktemp("pinned"))
    return root


@pytest.mark.parametrize("case", CASES)
def test_orders_and_their_cursors(root, case):
    pinned = json.loads(PINNED.read_text())[case]
    units = [step[1] for step in pinned]
    assert [step[1] for step in emitted(root, case)] == units
    for done, (cursor, _) in enumerate(pinned, 1):
        assert [step[1] for step in emitted(root, case, cursor=cursor)] == units[done:]


def test_seeds(root):
    options = {"sources": {"code": "b"}, "shuffle": False, "extras": ["seed"], "start_epoch": 2}

    async def run(engine):
        with closing(
            await engine.open_stream(StreamOptions.read(options, engine.limits))
        ) as stream:
            return (await stream.next())[0].body["_seed"][:2].tolist()

    assert with_engine(root, run) == [8995839952038664905, 5207547390323821479]


def test_an_index_of_version_1(tmp_path):
    stored, file = IndexFiles(tmp_path, "s3://bucket/data"), File("train-0", 1000, "etag")
    assert stored.store_index(file, FileIndex(np.array([5, 300, 0], np.uint32), True, True))
    [path] = tmp_path.iterdir()
    assert (path.name, path.read_bytes().hex()) == INDEX
    index = stored.load_index(file)
    assert (index.sizes.tolist(), index.is_plain, index.is_cut) == ([5, 300, 0], True, True)
    assert index.place(2) == (337, 2)


def test_an_index_that_knows_of_damage(tmp_path):
    stored, file = IndexFiles(tmp_path, "s3://bucket/data"), File("train-0", 1000, "etag")
    stored.store_index(file, FileIndex(np.array([5], np.uint32), False, False, has_damage=True))
    [path] = tmp_path.iterdir()
    assert path.read_bytes().hex() == INDEX_WITH_DAMAGE
    assert stored.load_index(file).has_damage


def layouts_of_clips():
    frames = Frames([StoredFeature(False, b"action", 2), StoredFeature(False, b"task", NO_FRAMES)])
    records = Records.of([example(action=[1, 2, 300, 4], task=[b"lift"]), example(task=[b"rest"])])
    laid_out = frames.lay_out(records, np.ones(2, bool), lambda size: None)
    return FileLengths(laid_out.frames.astype(np.int32), {}, laid_out.layouts)


@pytest.mark.parametrize("kind", LENGTHS)
def test_lengths_beside_an_index(tmp_path, kind):
    lengths = {
        "with a fault": FileLengths(
            np.array([7, -2], np.int32), {1: InvalidArgument("no length", record=1)}
        ),
        "of pairs": FileLengths(np.array([3 << 32 | 9, -1]), {}),
        "of clips": layouts_of_clips(),
    }[kind]
    stored, file = IndexFiles(tmp_path, "s3://bucket/data"), File("train-0", 1000, "etag")
    stored.store_lengths(file, "selector", lengths)
    [path] = tmp_path.iterdir()
    assert (path.suffix, path.read_bytes().hex()) == (LENGTHS_SLOT, LENGTHS[kind])
    loaded = stored.load_lengths(file, "selector")
    assert loaded.lengths.tolist() == lengths.lengths.tolist()
    assert loaded.faults.keys() == lengths.faults.keys()
    for found, given in zip(loaded.layouts or (), lengths.layouts or (), strict=True):
        assert found.tolist() == given.tolist()


@pytest.mark.parametrize(("compression", "codec"), [("", "PLAIN"), ("GZIP", "GZIP")])
def test_a_copy_in_the_data_cache(tmp_path, compression, codec):
    (tmp_path / f"de041e1f35c747dabbd63b27b5272bd2-6-{codec}.tfrecord").write_bytes(b"frames")
    cache = DataCache(str(tmp_path), None, "s3://bucket/data", Pool("disk", 1))
    assert cache.find(File("train-0", 1000, "another etag")) is None
    copy = cache.find(File("train-0", 1000, "etag"))
    assert (copy.file.size, copy.compression) == (6, compression)
