"""Whole streams, with every kind of option, over files of damaged records and damaged frames.

A stream may deliver or be refused. It may not fail with `internal`, which is what a kernel's
IndexError becomes under bounds checks.
"""

import gzip
import tempfile
from contextlib import closing
from pathlib import Path

from recordfeed_engine.batch.messages.formats import format_named
from recordfeed_engine.catalog.describing import choices_of, description_of
from recordfeed_engine.core.errors import Error
from recordfeed_engine.options.sources import MixOptions
from recordfeed_engine.options.stream import StreamOptions
from tests.fuzz.mutation import mutated
from tests.support.engine import with_engine
from tests.support.records import example, frame

_TOKENS = {"dtype": "int64", "kind": "ragged"}
_PACKED = {"tokens": _TOKENS, "labels": _TOKENS}
_CONTENTS = [
    {},
    {"features": "auto"},
    {"features": {"id": "int64", "name": "string"}, "extras": ["seed"]},
    {
        "features": {
            "small": {"dtype": "int64", "kind": "ragged", "key": "tokens", "cast": "int16"},
            "known": {"dtype": "string", "key": "name", "vocabulary": ["a", "bb"]},
            "bucket": {"dtype": "string", "key": "name", "vocabulary": ["a"], "hash_buckets": 7},
            "id": {"dtype": "int64", "vocabulary": [1, 2], "hash_buckets": 5},
            "raw": {"dtype": "string", "decode": {"raw": "uint16", "shape": [-1], "pad": True}},
        }
    },
    {"sequence_features": {"steps": _TOKENS, "padded": {"dtype": "int64", "key": "steps"}}},
    {"features": _PACKED, "pack": {"length": 9, "eos": 2}},
    {"features": _PACKED, "pack": {"length": 4096, "method": "best_fit"}},
    {"features": _PACKED, "pack": {"length": 4096, "method": "best_fit", "pad": -100}},
    {"features": _PACKED, "pack": {"length": 9, "method": "best_fit", "too_long": "split"}},
    {
        "features": _PACKED,
        "pack": {"length": {"tokens": 9, "labels": 20}, "method": "best_fit", "too_long": "skip"},
    },
    {"features": _PACKED, "batch_by_length": {"by": "tokens", "max_tokens": 64}},
    {"clips": {"offsets": {"tokens": [-1, 0, 3], "steps": 0}, "per_record": 5}, "extras": ["seed"]},
]
_ORDERS = [
    {"shuffle": False},
    {"file_buffer_size": 7},
    {"shuffle": "global"},
    {"split": "[10%:]"},
    {"where": "hash(name) % 3 > 0 or 5 in tokens or 'b' in name"},
    {"file_pattern": None, "sources": {name: {"file_pattern": name} for name in "ab"}},
]


def one_round(rng):
    async def work(engine):
        engine.catalog.storage.is_local = rng.random() < 0.7  # a bucket is read in another way
        outcomes = [await outcome_of(_describe(engine))]
        for contents in _CONTENTS:
            given = {"file_pattern": ".", "batch_size": rng.choice((1, 7, 100))}
            given |= contents | rng.choice(_ORDERS)
            outcomes.append(await outcome_of(drain(engine, rng, given), given))
        return outcomes

    with tempfile.TemporaryDirectory() as folder:
        share_damaged = rng.choice((0.02, 0.3))
        for name in "ab":
            Path(folder, name).write_bytes(_file(rng, share_damaged))
        yield from with_engine(folder, work)


async def outcome_of(work, given=None):
    try:
        await work
    except Error as error:
        assert error.code != "internal", given  # the log has its cause
        return error.code
    return "delivered"


async def drain(engine, rng, given):
    given = given | {"num_epochs": 1, "on_error": rng.choice(("skip", "skip", "fail"))}
    options = StreamOptions.read(given, engine.limits)
    encoding = format_named(rng.choice(("json", "safetensors")), compact=rng.random() < 0.7)
    stream = await engine.open_stream(options, encoding.render, may_shorten=encoding.is_compact)
    with closing(stream):
        while await stream.next():
            pass


async def _describe(engine):
    options = MixOptions.read({"file_pattern": "."}, engine.limits)
    await description_of(engine.catalog, await choices_of(engine.catalog, options), values=True)


def _file(rng, share_damaged):
    """Some records are damaged under a true checksum, and then perhaps the file as a whole."""
    padding = rng.choice((0, 0, 40_000))  # large records are read in another way
    records = []
    for number in range(40 if padding else 60):
        tokens = [rng.getrandbits(rng.choice((3, 14))) for _ in range(rng.randint(1, 12))]
        features = {"id": [number], "tokens": tokens, "labels": tokens, "score": [rng.random()]}
        features |= {"name": [rng.choice((b"a", b"bb", b'"\n\xff'))], "raw": [bytes(2 * number)]}
        record = example(features, {"steps": [[each] for each in tokens]})
        record = mutated(rng, record) if rng.random() < share_damaged else record
        records.append(record + (example(padding=[bytes(padding)]) if padding else b""))
    stored = b"".join(map(frame, records))
    stored = gzip.compress(stored, 1) if rng.random() < 0.2 else stored
    return mutated(rng, stored) if rng.random() < 0.3 else stored
