"""Clips of damaged episodes, against protobuf's reading of the whole episodes."""

import logging
import tempfile
from contextlib import closing
from pathlib import Path

from recordfeed_engine.batch.parsing.index import entries_of, read_example
from recordfeed_engine.options.stream import StreamOptions
from tests.fuzz.mutation import mutated
from tests.support.engine import with_engine
from tests.support.records import example, field, varint, write_records

_RAGGED = {"kind": "ragged"}
_OPTIONS = {
    "file_pattern": ".",
    "features": {
        "i": _RAGGED | {"dtype": "int64"},
        "x": _RAGGED | {"dtype": "float32", "shape": [2]},
        "s": _RAGGED | {"dtype": "string"},
        "whole": _RAGGED | {"dtype": "int64"},
    },
    "sequence_features": {"step": "int64"},
    "clips": {"offsets": {"i": [-1, 0, 2], "x": [0], "s": 1, "step": 0}},
    "extras": ["record", "frame", "seed"],
    "allow": ["absent_feature"],
    "num_epochs": 1,
    "on_error": "skip",
    "max_errors": 1000,
}


def _episode(rng):
    frames = range(rng.randint(1, 5))
    numbers = [rng.getrandbits(rng.choice([3, 20, 62])) for _ in frames]
    if rng.random() < 0.3:
        numbers = field(3, b"".join(b"\x08" + varint(each) for each in numbers))  # not packed
    features = {"i": numbers, "x": [0.5] * 2 * len(frames), "whole": [1, 2]}
    features["s"] = [rng.randbytes(rng.choice([0, 3, 130])) for _ in frames]
    return example(features, {"step": [[frame] for frame in frames]})


def one_round(rng):
    records = [_episode(rng) for _ in range(60)]
    records[1:] = [mutated(rng, record) for record in records[1:]]
    options = _OPTIONS | {"shuffle": rng.choice([False, True, "global"])}

    async def clips_by_record(engine):
        found = [{} for _ in records]
        with closing(
            await engine.open_stream(StreamOptions.read(options, engine.limits))
        ) as stream:
            while batches := await stream.next():
                for body in (batch.body for batch in batches):
                    texts = body["s"].flat_list()
                    for row, record in enumerate(body["_record"]):
                        clip = body["i"][row].tolist(), texts[row], body["step"][row]
                        found[record][int(body["_frame"][row])] = clip
        return found

    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as root:
            write_records(Path(root, "episodes"), records)
            found = with_engine(root, clips_by_record)
    finally:
        logging.disable(logging.NOTSET)
    assert found[0]
    for record, clips in zip(records, found, strict=True):
        if (expected := _clips_of(record)) is not None:
            assert clips == expected, record.hex()
        yield "delivered" if expected else "not compared" if clips else "skipped"


def _clips_of(record):
    """Return its clips by frame, or None unless protobuf finds that all of it fits the specs."""
    if (message := read_example(record)) is None:
        return None
    features, lists = entries_of(message, False), entries_of(message, True)
    if not (features.keys() >= {b"i", b"x", b"s", b"whole"} and b"step" in lists):
        return None
    numbers, texts = features[b"i"].int64_list.value, features[b"s"].bytes_list.value
    steps, last = [step.int64_list.value for step in lists[b"step"].steps], len(numbers) - 1
    counts = {len(numbers), len(texts), len(steps), len(features[b"x"].float_list.value) / 2}
    is_whole = features[b"whole"].WhichOneof("kind") == "int64_list"
    if len(counts) > 1 or not is_whole or any(len(step) != 1 for step in steps):
        return None
    return {
        frame: (
            [numbers[min(max(frame + offset, 0), last)] for offset in (-1, 0, 2)],
            texts[min(frame + 1, last)],
            steps[frame][0],
        )
        for frame in range(len(numbers))
    }
