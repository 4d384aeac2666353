"""Version 1 cursors, as the first release wrote them, go on with the same records."""

import bz2
import gzip
import json
from pathlib import Path

import pytest

from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order.cursor import unwrap, wrap
from recordfeed_engine.stream import cursor_1
from tests.support.engine import ids_of, stream
from tests.support.order import epoch_order
from tests.support.records import example, flip_bit, frame, write_ids, write_records

PINNED = Path(__file__).parents[2] / "fixtures/cursors_1.json"
SMALL = {"file_buffer_size": 100, "file_parallelism": 2, "batch_size": 500}
CASES = {
    "defaults": {"batch_size": 1180, "num_epochs": 2},
    "small buffer": SMALL | {"num_epochs": 2, "start_epoch": 3, "file_random_seed": -7},
    "step ends at a checkpoint": SMALL | {"file_buffer_size": 24, "batch_size": 1000},
    "stored": {"shuffle": False, "batch_size": 512},
    "stored, a step ends the epoch": {"shuffle": False, "batch_size": 1180, "num_epochs": 2},
    "shifted shard": SMALL | {"num_shards": 2, "shard_index": 1, "file_shuffle_shift_ratio": 0.5},
    "ranks": SMALL | {"world_size": 3, "rank": 2, "batch_size": 200, "drop_remainder": True},
    "stride": SMALL | {"step_stride": 3, "step_offset": 1, "num_epochs": 0, "max_batches": 4},
    "gzip": SMALL,
    "damaged": SMALL | {"on_error": "skip"},
    "large": {"file_buffer_size": 20, "batch_size": 300},
}


def write_files(folder, case):
    if case == "large":
        for part in range(2):
            ids = range(700 * part, 700 * part + 700)
            records = [example(id=[n], pad=[bytes(40_000)]) for n in ids]
            write_records(folder / f"part-{part}", records)
        return
    write_ids(folder, [1500, 40, 0, 2000])
    if case == "damaged":
        flip_bit(folder / "part-00000", 30_000)
        flip_bit(folder / "part-00003", 70_010)
    if case == "gzip":
        for file in folder.iterdir():  # stored blocks, so that no zlib version changes a size
            file.write_bytes(gzip.compress(file.read_bytes(), compresslevel=0))


def emitted(folder, case, **more):
    """Each batch's cursor and first id, and the end's cursor and dropped records."""
    batches, end = stream(folder, **CASES[case] | more)
    return [[each["cursor"], each["ids"][0]] for each in batches] + [
        [end["cursor"], end["dropped"]]
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_released_cursor_goes_on_as_a_new_one_does(tmp_path, case):
    write_files(tmp_path, case)
    pinned, now = json.loads(PINNED.read_text())[case], emitted(tmp_path, case)
    assert [step[1] for step in now] == [step[1] for step in pinned]
    for done, (cursor, _, _) in enumerate(pinned[:-1], 1):
        rest = [step[1] for step in emitted(tmp_path, case, cursor=cursor)]
        assert rest == [step[1] for step in emitted(tmp_path, case, cursor=now[done - 1][0])]
        if case != "stride":
            assert rest[:-1] == [step[1] for step in pinned[done:-1]]


def test_only_version_2_is_written_and_a_new_stream_migrates_nothing(tmp_path, monkeypatch):
    monkeypatch.delattr(cursor_1, "migrate")
    write_files(tmp_path, "defaults")
    first, *rest = emitted(tmp_path, "defaults")
    assert unwrap(first[0])[0] == 2
    assert emitted(tmp_path, "defaults", cursor=first[0]) == rest


def version_1_cursor(files):
    """The first release's after one batch of 32, with default options, over these files."""
    digests = Source(None, [File(path, size, "") for path, size in files], None).digests
    return wrap(1, json.dumps([[True, 0, 1, 301, 10000, 16, 0], digests, None, 0, 32, 1]).encode())


def codes(batches):
    return [warning["code"] for batch in batches for warning in batch.get("warnings", [])]


def test_a_cursor_goes_on_without_a_file_that_its_release_left_out(tmp_path):
    found = write_records(tmp_path / "aa.tfrecord", [example(id=[n]) for n in range(100)])
    write_records(tmp_path / "_0.tfrecord", [example(id=[n]) for n in range(100, 150)])
    batches, _ = stream(tmp_path, cursor=version_1_cursor([(found.name, found.stat().st_size)]))
    assert (ids_of(batches), codes(batches)) == (epoch_order([range(100)])[32:], ["old_listing"])
    assert ids_of(stream(tmp_path, cursor=batches[0]["cursor"])[0]) == ids_of(batches[1:])
    assert sorted(ids_of(stream(tmp_path)[0])) == list(range(150))


def test_a_cursor_goes_on_without_a_file_that_its_release_skipped(tmp_path):
    write_records(tmp_path / "a", [example(id=[n]) for n in range(100)])
    records = b"".join(frame(example(id=[n])) for n in range(100, 150))
    (tmp_path / "b").write_bytes(bz2.compress(records))  # which that release took for damage
    cursor = version_1_cursor([(name, (tmp_path / name).stat().st_size) for name in "ab"])
    batches, _ = stream(tmp_path, cursor=cursor, on_error="skip")
    assert (ids_of(batches), codes(batches)) == (
        epoch_order([range(100), []])[32:],
        ["old_listing"],
    )
    for on_error in ("fail", "skip"):
        rest, _ = stream(tmp_path, cursor=batches[0]["cursor"], on_error=on_error)
        assert ids_of(rest) == ids_of(batches[1:])
        first, *rest = stream(tmp_path, on_error=on_error)[0]
        assert len(ids_of(rest)) == 118
        assert ids_of(stream(tmp_path, cursor=first["cursor"], on_error="skip")[0]) == ids_of(rest)
