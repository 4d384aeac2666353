"""What a trainer is told about damage, and what `on_error: skip` leaves."""

import os

import pytest

import recordfeed
from tests.support.forked import run_command
from tests.support.http import ids_in
from tests.support.records import example, field, flip_bit, write_ids, write_records

ID = {"features": {"id": "int64"}, "num_epochs": 1}
FRAME = 16 + len(example(id=[0], pad=[b""]))


def test_a_flipped_payload_bit(server, folder):
    write_ids(folder, [100])
    flip_bit(folder / "part-00000", 40 * FRAME + 20)
    error = server.error(422, file_pattern=folder.name, **ID)
    assert (error["file"], error["record"], error["offset"]) == (
        f"{folder.name}/part-00000",
        40,
        40 * FRAME,
    )
    messages = server.messages(file_pattern=folder.name, on_error="skip", **ID)
    assert sorted(ids_in(messages)) == [n for n in range(100) if n != 40]
    assert messages[-1]["skipped"] == messages[-2]["skipped"] == 1
    assert f"skipped '{folder.name}/part-00000', record 40 at offset {40 * FRAME}" in server.log()


def test_a_flipped_length_bit_loses_the_rest_of_one_file(server, folder):
    write_ids(folder, [30, 30, 30])
    flip_bit(folder / "part-00001", 10 * FRAME + 1)
    messages = server.messages(file_pattern=folder.name, on_error="skip", **ID)
    assert sorted(ids_in(messages)) == [*range(40), *range(60, 90)]
    assert messages[-1]["skipped"] == 1


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_cut_tail_comes_after_the_whole_batches_before_it(server, folder, compression):
    write_ids(folder, [105], compression)
    os.truncate(folder / "part-00000", (folder / "part-00000").stat().st_size - 3)
    *batches, last = server.messages(file_pattern=folder.name, shuffle=False, batch_size=10, **ID)
    assert ids_in(batches) == list(range(100))
    assert last["error"]["code"] == "data_loss" and "truncated" in last["error"]["message"]


def replace(path):
    path.with_name("_new").write_bytes(path.read_bytes())
    path.with_name("_new").replace(path)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("change", [os.unlink, lambda path: os.truncate(path, 2 * FRAME), replace])
def test_a_file_that_changes_during_a_stream(client, folder, change, on_error):
    write_ids(folder, [200, 200])
    batches = iter(client.stream(folder.name, on_error=on_error, batch_size=4000))
    next(batches)
    change(folder / "part-00001")
    with pytest.raises(recordfeed.Error, match=f"{folder.name}/part-00001") as failure:
        list(batches)
    assert failure.value.code in ("not_found", "data_loss")


def test_an_unparsable_record_keeps_its_place_in_the_step(server, folder):
    records = [example(id=[n]) for n in range(12)]
    records[1], records[6], records[7] = b"\xff\xff", example(id=[1.5]), example(other=[1])
    write_records(folder / "data", records)
    options = {
        "file_pattern": folder.name,
        "shuffle": False,
        "batch_size": 3,
        "world_size": 2,
        **ID,
    }
    ranks = [server.messages(rank=rank, on_error="skip", **options) for rank in (0, 1)]
    assert [[m["features"]["id"]["values"] for m in each[:-1]] for each in ranks] == [
        [[0, 2], [8]],
        [[3, 4, 5], [9, 10, 11]],
    ]
    assert [each[-1]["skipped"] for each in ranks] == [3, 0]
    assert server.error(422, **options)["record"] == 1
    misfit = server.messages(cursor=ranks[0][0]["cursor"], **options | {"rank": 1, "batch_size": 3})
    assert ids_in(misfit) == [9, 10, 11]
    error = server.error(400, cursor=ranks[0][0]["cursor"], **options)
    assert (error["feature"], error["record"]) == ("id", 6) and "holds float32" in error["message"]


@pytest.mark.parametrize("damaged", [True, False])
def test_max_errors_counts_in_each_epoch(server, folder, damaged):
    records = [example(id=[n], pad=[b""]) if damaged or n % 10 else b"\xff" for n in range(30)]
    write_records(folder / "data", records)
    for record in range(0, 30, 10) if damaged else ():
        flip_bit(folder / "data", record * FRAME + 20)
    options = ID | {
        "file_pattern": folder.name,
        "on_error": "skip",
        "num_epochs": 3,
        "batch_size": 3,
        "shuffle": False,
    }
    assert server.messages(max_errors=3, **options)[-1]["skipped"] == 9
    assert "max_errors" in server.messages(max_errors=2, **options)[-1]["error"]["message"]


def test_records_that_are_not_examples(server, client, folder):
    records = [b"\x09" + bytes(8) + field(3, b"brain.Event:2"), b"plain text", b"\x0a\x05\x0a"]
    write_records(folder / "events", records)
    [batch] = client.stream(folder.name, num_epochs=1, shuffle=False)
    assert batch["records"].tolist() == records
    wanted = {
        "features": {"id": {"dtype": "int64", "default": -1}},
        "batch_size": 1,
        "shuffle": False,
    }
    assert "not an Example" in server.error(400, file_pattern=folder.name, **wanted)["message"]
    *batches, end = server.messages(
        file_pattern=folder.name, on_error="skip", num_epochs=1, **wanted
    )
    assert (ids_in(batches), end["skipped"]) == ([], 3)


def verify(folder, *patterns):
    return run_command("verify", *patterns, cwd=folder)


def test_verify_lists_every_damaged_spot(tmp_path):
    write_ids(tmp_path / "data", [50] * 8)
    sound = verify(tmp_path, "data/part-*")
    assert (sound.returncode, sound.stdout) == (0, "8 files, 400 sound records, no damage\n")
    for record in (3, 9):
        flip_bit(tmp_path / "data/part-00001", record * FRAME + 20)
    os.truncate(tmp_path / "data/part-00006", 100)
    damaged = verify(tmp_path, str(tmp_path / "data"))
    assert damaged.returncode == 1
    assert [line.split(":")[0] for line in damaged.stdout.splitlines()[:-1]] == [
        f"'data/part-00001', record 3 at offset {3 * FRAME}",
        f"'data/part-00001', record 9 at offset {9 * FRAME}",
        f"'data/part-00006', record 2 at offset {2 * (FRAME + 1)}",
    ]
    absent = verify(tmp_path, "typo-*")
    assert absent.returncode == 2 and "typo-*" in absent.stderr


def test_verify_shows_warnings_and_fails_for_those_about_shards(tmp_path):
    for name in ("a-00000-of-00002", "b-00000-of-00001", "b-00000-of-00002", "b-00001-of-00002"):
        write_records(tmp_path / name, [b"record"])
    (tmp_path / "link").symlink_to("b-00000-of-00001")
    everything = verify(tmp_path, ".")
    *warnings, verdict = everything.stdout.splitlines()
    assert everything.returncode == 1
    assert verdict == "5 files, 5 sound records, missing shards, mixed shards"
    assert "1 of the 2 shards of 'a'" in warnings[0] and len(warnings) == 3
    twice = verify(tmp_path, "link", "*-of-00001")
    assert twice.returncode == 0 and "duplicate_files" in twice.stdout
