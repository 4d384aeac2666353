"""The very bytes of version 1 cursors, as the first release wrote them."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.engine import stream
from tests.support.records import example, flip_bit, write_ids, write_records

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


def emitted(folder, case):
    write_files(folder, case)
    batches, end = stream(folder, **CASES[case])
    shown = [[batch["cursor"], batch["ids"][0], batch["skipped"]] for batch in batches]
    return [*shown, [end["cursor"], end["dropped"], end["skipped"]]]


@pytest.mark.parametrize("case", CASES)
def test_streams_emit_the_released_cursors_and_resume_from_them(tmp_path, case):
    pinned = json.loads(PINNED.read_text())[case]
    assert emitted(tmp_path, case) == pinned
    if case != "stride":
        for index, (cursor, _, _) in enumerate(pinned[:-1]):
            rest, _ = stream(tmp_path, cursor=cursor, **CASES[case])
            assert [[each["cursor"], each["ids"][0]] for each in rest] == [
                each[:2] for each in pinned[index + 1 : -1]
            ]
