"""What the snapshot tests share: fixtures, a dataset with every kind of feature, and readers."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np

from recordfeed_engine.batch.messages.json_format import JsonFormat
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.saving.options import WriteOptions
from recordfeed_engine.stream.saving.writer import Writer
from tests.support.engine import with_engine
from tests.support.records import example, write_records

FIXTURES = Path(__file__).parents[1] / "fixtures" / "snapshots"
FORMS = [(version, compression) for version in (2, 1) for compression in ("", "GZIP", "SNAPPY")]
EVERY_KIND = {
    "file_pattern": "mixed",
    "num_epochs": 1,
    "batch_size": 4,
    "shuffle": False,
    "features": {
        "id": "int64",
        "pair": {"dtype": "float32", "shape": [2]},
        "half": {"dtype": "float32", "shape": [2], "key": "pair", "cast": "float16"},
        "text/raw": "string",
        "Tokens": {"dtype": "int64", "kind": "ragged"},
        "words": {"dtype": "string", "kind": "ragged"},
        "sparse": {"dtype": "int64", "kind": "sparse", "key": "Tokens"},
        "tags": {"dtype": "string", "kind": "sparse", "key": "words"},
        "absent": {"dtype": "float32", "kind": "ragged"},
        "nowhere": {"dtype": "float32", "kind": "sparse"},
        "padded": {"dtype": "int64", "kind": "padded", "key": "Tokens"},
        "padded.words": {"dtype": "string", "kind": "padded", "key": "words"},
    },
    "sequence_features": {"steps": {"dtype": "int64", "kind": "ragged"}},
}


def write_mixed(root, records=10, largest_text=0):
    def record(n):
        features = {
            "id": [n],
            "pair": [n / 2, -1.0],
            "text/raw": [np.random.default_rng(n).bytes(largest_text) if n == 5 else b"\xff" * n],
            "Tokens": list(range(n % 4)) or None,
            "words": [b"", b"w" * 130, b"x"][: n % 3] or None,
        }
        return example(features, {"steps": [[n] * (step + 1) for step in range(n % 3)]})

    write_records(root / "mixed", map(record, range(records)))


def copied(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / name))


def expected(name):
    return json.loads((FIXTURES / f"{name}.expected.json").read_text())["elements"]


def data_files(folder):
    return sorted([*folder.rglob("*.snapshot"), *folder.glob("chunks/*")])


async def drained(engine, **options):
    """Each batch's fields, with its `features` as on the wire."""
    options = StreamOptions.read({"num_epochs": 1, "shuffle": False} | options, engine.limits)
    found = []
    with closing(await engine.open_stream(options, JsonFormat().render)) as stream:
        while batches := await stream.next():
            found += [batch.fields | {"features": json.loads(batch.body)} for batch in batches]
    return found


def read(root, limits=None, **options):
    return with_engine(root, lambda engine: drained(engine, **options), limits=limits)


def features_of(batches):
    return [batch["features"] for batch in batches]


def write(root, name, options, version=2, compression=""):
    async def work(engine):
        given = {"options": options, "version": version, "compression": compression}
        writer = Writer(root / name, WriteOptions.read(given, engine.limits), engine.resources)
        await writer.finish(await writer.begin(engine.open_stream))

    with_engine(root, work)
    return root / name
