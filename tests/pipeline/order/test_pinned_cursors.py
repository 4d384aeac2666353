"""Cursors as each release wrote them. Each goes on with the same records, without `allow`.

A fixture holds, for each step of each case, the cursor and the `id` output. Those of 0.2.0 also
list the records that were skipped, and have a checksum and a witness of the files' contents.
"""

import bz2
import json
from pathlib import Path

import pytest

from tests.support.http import Server
from tests.support.records import example, flip_bit, frame, write_records

PINNED = {
    release: json.loads(
        (Path(__file__).parents[2] / f"fixtures/cursors_{release}.json").read_text()
    )
    for release in ("3068dd9", "0.2.0")
}
COMMON = {
    "features": {
        "id": {"dtype": "int64", "default": -1},
        "tokens": {"dtype": "int64", "kind": "ragged"},
    },
    "num_epochs": 2,
    "batch_size": 19,
    "file_buffer_size": 9,
    "file_parallelism": 2,
}
ORDERS = {
    "stored": {"shuffle": False},
    "buffered": {},
    "global": {"shuffle": "global"},
    "chosen": {"split": "[10%:]", "where": "id % 5 != 0"},
    "concat": {"pack": {"length": 11, "eos": {"tokens": 1}}, "batch_size": 8},
    "best fit": {"pack": {"length": 9, "method": "best_fit", "window": 13}, "batch_size": 8},
    "by length": {"batch_by_length": {"by": "tokens", "max_tokens": 90, "window": 25}},
}
DATA = {
    "": {"file_pattern": "sound"},
    ", skip": {"file_pattern": "damaged", "on_error": "skip"},
    ", a shard missing": {"file_pattern": "partial/*"},
}
CASES = {order + data: ORDERS[order] | DATA[data] for order in ORDERS for data in DATA} | {
    f"mix{data}": {
        "sources": {"a": own["file_pattern"], "b": {"file_pattern": "sound", "shuffle": "global"}},
        "on_error": own.get("on_error"),
        "on_exhausted": "continue",
        "batch_size": 37,
    }
    for data, own in DATA.items()
}
CASES |= {
    "past checkpoints, skip": {"file_pattern": "long", "on_error": "skip", "batch_size": 900}
    | {"num_epochs": 1},
    "large damage, skip": {"file_pattern": "large", "on_error": "skip"},
    "bzip2": {"file_pattern": "bzip2"},
    "a source lacks the key": {
        "sources": {"a": "sound", "b": "other"},
        "pack": {"length": 11, "eos": 1},
        "batch_size": 16,
    },
    "a key misspelt": {"file_pattern": "other"},
    "copies": {"file_pattern": "copies"},
}


def records(first, count, key="tokens", pad=0):
    return [
        example({key: [n] * (1 + n % 7)}, id=[n], pad=[bytes(pad)])
        for n in range(first, first + count)
    ]


def write_files(root):
    for folder in ("sound", "damaged", "partial"):
        for shard in (0, 2) if folder == "partial" else range(3):
            write_records(root / folder / f"a-{shard:05d}-of-00003", records(100 * shard, 20))
    for shard in range(2):
        write_records(root / f"long/{shard}", records(2000 * shard, 1500))
        write_records(root / f"large/{shard}", records(100 * shard, 20, pad=40_000))
        write_records(root / f"copies/a-0-of-1{'.bak' * shard}", records(0, 20))
    write_records(root / "other/a", records(500, 40, key="token"))
    (root / "bzip2").mkdir()
    (root / "bzip2/a").write_bytes(bz2.compress(b"".join(map(frame, records(0, 40)))))
    for name, stored, record in [
        ("damaged/a-00000-of-00003", records(0, 20), 3),
        ("damaged/a-00002-of-00003", records(200, 20), 17),
        ("long/0", records(0, 1500), 40),
        ("long/1", records(2000, 1500), 1100),
        ("large/1", records(100, 20, pad=40_000), 4),
    ]:
        flip_bit(root / name, sum(len(frame(each)) for each in stored[:record]) + 14)


def steps_of(server, case, **more):
    options = COMMON | CASES[case] | more
    response = server.http.post("/v1/batches", json=options)
    assert response.status_code == 200, response.text
    *batches, end = map(json.loads, response.content.splitlines())
    assert end["type"] == "end", end
    return [[batch["cursor"], batch["features"]["id"]["values"]] for batch in batches]


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """A cursor holds the files' names, so they cannot lie in a folder of the shared server."""
    write_files(root := tmp_path_factory.mktemp("pinned"))
    with Server(root) as running:
        yield running


@pytest.mark.parametrize(
    ("release", "case"), [(release, case) for release in PINNED for case in PINNED[release]]
)
def test_every_cursor_goes_on_exactly(own_server, release, case):
    pinned = PINNED[release][case]
    for done, (cursor, _) in enumerate(pinned, 1):
        rest = steps_of(own_server, case, cursor=cursor)
        assert [ids for _, ids in rest] == [ids for _, ids in pinned[done:]], f"after step {done}"
        if rest:  # and so does the cursor that this release makes of it
            again = steps_of(own_server, case, cursor=rest[0][0])
            assert [ids for _, ids in again] == [ids for _, ids in rest[1:]]
