"""Version 2 cursors with the orders that they stand for, seeds, and the index, as first written."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from recordfeed_engine.catalog.index_files import IndexFiles
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.index import FileIndex
from tests.pipeline.order.test_every_order import FEATURES, one_rank
from tests.support.engine import with_engine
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
