"""Random columns through the Writer, against protobuf's reading of the file."""

import tempfile
from pathlib import Path

import recordfeed
from recordfeed_engine.batch.parsing.index import entries_of, read_message
from tests.support.records import frame


def one_round(rng):
    makers = {
        "i" * rng.choice((1, 130)): lambda: rng.getrandbits(rng.choice((7, 14, 63))) - 9,
        "floats": lambda: rng.randint(-99, 99) / 4,
        "strings": lambda: rng.randbytes(rng.choice((0, 1, 127, 128))),
    }
    rows = [
        {name: [make() for _ in range(rng.choice((1, 2, 150)))] for name, make in makers.items()}
        for _ in range(rng.choice((1, 2, 20)))
    ]
    with tempfile.TemporaryDirectory() as folder:
        with recordfeed.Writer(f"{folder}/out") as writer:
            writer.write_batch({name: [row[name] for row in rows] for name in makers})
        [stored] = (path.read_bytes() for path in Path(folder).glob("out-*"))
    for row in rows:
        record = stored[12 : 12 + int.from_bytes(stored[:8], "little")]
        assert stored.startswith(frame(record))
        stored = stored[len(record) + 16 :]
        features = entries_of(read_message(record, lists=False), False).items()
        found = {
            key.decode(): getattr(each, each.WhichOneof("kind")).value for key, each in features
        }
        assert {name: list(values) for name, values in found.items()} == row
        yield "written"
    assert not stored
