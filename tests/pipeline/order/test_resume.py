import asyncio
import base64
import json
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recordfeed_engine.core.errors import Conflict, DataLoss, Error, InvalidArgument
from recordfeed_engine.order import interleaving
from tests.pipeline.order.test_order import file_sizes, order_options
from tests.support.engine import drain, ids_of, stream, with_engine
from tests.support.order import epoch_order
from tests.support.records import example, flip_bit, write_ids, write_records

PINNED_CURSOR = (
    "AVtbdHJ1ZSwwLDEsMzAxLDEwMCwyLDBdLFs0LCJmMWQwNGYxNTkzODYiLCJmYTBhN2I3ZTgwMzMiXSxbMjA0O"
    "CwxLDgsNCxbWzMsNDQ2NDAsOTkyXSxbMiw0NTU5MiwxMDE2XV1dLDAsMzAwMCw2XUVzX48"
)
PINNED_OPTIONS = {"file_buffer_size": 100, "file_parallelism": 2, "batch_size": 500}


def test_a_version_1_cursor_still_resumes(tmp_path):
    files = write_ids(tmp_path, [1500, 40, 0, 2000])
    batches, _ = stream(tmp_path, cursor=PINNED_CURSOR, **PINNED_OPTIONS)
    assert batches[0]["index"] == 6
    assert ids_of(batches) == epoch_order(files, file_buffer_size=100, file_parallelism=2)[3000:]


@settings(max_examples=40)
@given(
    sizes=file_sizes,
    order=order_options,
    compression=st.sampled_from(["", "", "GZIP"]),
    epochs=st.integers(1, 3),
    batch_size=st.integers(2, 12),
    world_size=st.integers(1, 4),
    stride=st.integers(1, 3),
    drop=st.booleans(),
    gap=st.sampled_from([1, 5, 16]),
)
def test_every_step_resumes_exactly(
    sizes, order, compression, epochs, batch_size, world_size, stride, drop, gap
):
    options = order | {
        "num_epochs": epochs,
        "batch_size": batch_size,
        "world_size": world_size,
        "drop_remainder": drop,
    }

    async def run(engine):
        ranks = await asyncio.gather(*(drain(engine, rank=r, **options) for r in range(world_size)))
        steps = list(zip(*(batches for batches, _ in ranks), strict=True))
        everything = [n for e in range(epochs) for n in epoch_order(files, e, **order)]
        dropped = len(everything) % (batch_size * world_size) * drop
        assert [n for step in steps for n in ids_of(step)] == everything[
            : len(everything) - dropped
        ]
        assert all(end["dropped"] == dropped for _, end in ranks)
        for index, step in enumerate(steps):
            assert len({batch["cursor"] for batch in step}) == 1
            sizes = [batch["size"] for batch in step]
            assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1
            rank, offset, cursor = index % world_size, index % stride, step[0]["cursor"]
            own = {"rank": rank, "step_offset": offset, "step_stride": stride}
            resumed, end = await drain(engine, cursor=cursor, **own, **options)
            assert resumed == ranks[rank][0][index + 1 + offset :: stride]
            assert end["cursor"] == ranks[rank][1]["cursor"]
        if steps:
            middle = len(steps) // 2
            other = order | {"num_epochs": epochs, "batch_size": 7}
            resumed, end = await drain(engine, cursor=steps[middle][0]["cursor"], **other)
            assert ids_of(resumed) == everything[(middle + 1) * batch_size * world_size :]
            assert (await drain(engine, cursor=end["cursor"], **other))[0] == []

    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.object(interleaving, "SHORTEST_CHECKPOINT_GAP", gap),
    ):
        files = write_ids(Path(root), sizes, compression)
        with_engine(root, run)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_resume_is_exact_when_damage_is_skipped(tmp_path, monkeypatch, shuffle, compression):
    monkeypatch.setattr(interleaving, "SHORTEST_CHECKPOINT_GAP", 8)
    write_ids(tmp_path, [90, 60, 75], compression)
    for name, byte in (("part-00000", 500), ("part-00001", 300), ("part-00002", 9)):
        flip_bit(tmp_path / name, byte + 2)
    options = {
        "on_error": "skip",
        "shuffle": shuffle,
        "file_buffer_size": 6,
        "batch_size": 5,
        "num_epochs": 2,
    }

    async def run(engine):
        batches, end = await drain(engine, **options)
        assert end["skipped"] >= 4
        for index, batch in enumerate(batches):
            resumed, rest = await drain(engine, cursor=batch["cursor"], **options)
            assert ids_of(resumed) == ids_of(batches[index + 1 :])
            assert batch["skipped"] + rest["skipped"] == end["skipped"]

    with_engine(tmp_path, run)


@pytest.mark.parametrize("change", ["repair", "damage"])
@pytest.mark.parametrize("grouping", ["records", "best_fit", "budget"])
def test_repairing_or_damaging_a_delivered_record_at_default_sizes(tmp_path, change, grouping):
    tokens = [[1] * (1 + n % 37) for n in range(48_000)]
    records = [example(id=[n], tokens=own) for n, own in enumerate(tokens)]
    paths = [
        write_records(tmp_path / f"{at:05d}", records[at : at + 6000])
        for at in range(0, 48_000, 6000)
    ]
    options = {"on_error": "skip", "features": ["id", "tokens"], "batch_size": 256} | {
        "records": {},
        "best_fit": {"pack": {"length": 64, "method": "best_fit"}, "batch_size": 80},
        "budget": {"batch_by_length": {"by": "tokens", "max_tokens": 5000}},
    }[grouping]

    def ids(batches):
        if grouping != "best_fit":
            return ids_of(batches)
        return [n for row in ids_of(batches) for n in dict.fromkeys(row) if n]

    def flip(victim):
        before = records[victim - victim % 6000 : victim]
        flip_bit(paths[victim // 6000], sum(len(record) + 16 for record in before) + 20)

    if change == "repair":
        flip(victim := 6100)
    first, end = stream(tmp_path, max_batches=70, **options)
    assert end["skipped"] == (change == "repair")
    flip(victim if change == "repair" else (victim := ids(first)[-1]))
    rest, end = stream(tmp_path, cursor=end["cursor"], **options)
    expected = set(range(grouping == "best_fit", 48_000)) - (
        {victim} if change == "repair" else set()
    )
    assert (sorted(ids(first + rest)), end["skipped"]) == (sorted(expected), 0)


def test_a_repaired_length_resumes_exactly_and_a_newly_damaged_one_is_named(tmp_path):
    write_ids(tmp_path, [100, 100])
    options = {"on_error": "skip", "file_buffer_size": 20, "batch_size": 10}
    sound = (path := tmp_path / "part-00000").read_bytes()
    header = 0
    for _ in range(30):
        header += 16 + int.from_bytes(sound[header : header + 8], "little")
    before_damage = stream(tmp_path, **options)[0][7]["cursor"]
    flip_bit(path, header + 1)
    batches, _ = stream(tmp_path, **options)
    with pytest.raises(DataLoss, match=r"record 30 .*sound when the cursor was saved"):
        stream(tmp_path, cursor=before_damage, **options)
    path.write_bytes(sound)
    assert ids_of(stream(tmp_path, cursor=batches[7]["cursor"], **options)[0]) == ids_of(
        batches[8:]
    )


def test_a_resume_reads_near_its_position_and_the_cursor_is_small(tmp_path, monkeypatch):
    monkeypatch.setattr("recordfeed_engine.files.storage.local.LocalStorage.window", 1)
    write_ids(tmp_path, [5000] * 16, padding=100)
    options = {"file_buffer_size": 200, "batch_size": 1000}
    batches, _ = stream(tmp_path, **options)

    async def resume(engine):
        assert (await drain(engine, cursor=batches[70]["cursor"], max_batches=1, **options))[0] == [
            batches[71]
        ]
        return engine.resources.totals.bytes_read

    assert (
        with_engine(tmp_path, resume) < sum(file.stat().st_size for file in tmp_path.iterdir()) / 4
    )
    assert max(len(batch["cursor"]) for batch in batches) < 600


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"file_random_seed": 5}, "file_random_seed was 301 and is 5"),
        ({"file_buffer_size": 9}, "file_buffer_size was 10000 and is 9"),
        ({"file_parallelism": 3}, "file_parallelism was 16 and is 3"),
        ({"file_shuffle_shift_ratio": 0.5}, "file_shuffle_shift_ratio was 0.0 and is 0.5"),
        ({"shuffle": False}, "shuffle was true and is false"),
        ({"num_shards": 2}, "num_shards was 1 and is 2"),
        ({"file_pattern": "part-00000"}, "there were 2 files and are 1"),
        ({"start_epoch": 4}, "before start_epoch 4"),
    ],
)
def test_a_cursor_of_other_options_is_refused(tmp_path, change, said):
    write_ids(tmp_path, [50, 50])
    cursor = stream(tmp_path)[0][0]["cursor"]
    with pytest.raises(Conflict, match=said):
        stream(tmp_path, cursor=cursor, **change)


def test_a_cursor_of_other_files_is_refused(tmp_path):
    write_ids(tmp_path, [50, 50])
    cursor = stream(tmp_path)[0][0]["cursor"]
    write_ids(tmp_path, [50, 51])
    with pytest.raises(Conflict, match="sizes differ"):
        stream(tmp_path, cursor=cursor)
    (tmp_path / "part-00000").rename(tmp_path / "other")
    with pytest.raises(Conflict, match="names differ"):
        stream(tmp_path, cursor=cursor)


def signed(body):
    return base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode()


def test_a_damaged_or_newer_cursor_is_refused(tmp_path):
    write_ids(tmp_path, [1500, 40, 0, 2000])
    cut = [PINNED_CURSOR[:length] for length in (1, 5, 50, -1)]
    for cursor in [
        *cut,
        "é",
        "!!",
        PINNED_CURSOR.replace("A", "B"),
        signed(b"\1[]"),
        signed(b"\1\xff"),
    ]:
        with pytest.raises(InvalidArgument, match="cursor is damaged"):
            stream(tmp_path, cursor=cursor, **PINNED_OPTIONS)
    with pytest.raises(Conflict, match="version 3"):
        stream(tmp_path, cursor=signed(b"\3[]"), **PINNED_OPTIONS)


def variants(value):
    if isinstance(value, list):
        yield from (value[:-1], value + value[-1:])
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in variants(item))
    elif isinstance(value, int):
        yield from (-1, 0, value + 1, value + 1000, 2**60, 2**63, None)


def test_a_forged_cursor_gives_real_records_or_an_ordinary_error(tmp_path):
    write_ids(tmp_path, [1500, 40, 0, 2000])
    genuine = json.loads(base64.urlsafe_b64decode(PINNED_CURSOR + "==")[1:-4])
    assert genuine[2], "the pinned cursor must hold a checkpoint"

    async def run(engine):
        for forged in variants(genuine):
            cursor = signed(b"\1" + json.dumps(forged).encode())
            try:
                ids = ids_of((await drain(engine, cursor=cursor, **PINNED_OPTIONS))[0])
                assert set(ids) <= set(range(3540))
            except Error as error:
                assert error.code in ("invalid_argument", "conflict", "data_loss"), forged

    with_engine(tmp_path, run)
