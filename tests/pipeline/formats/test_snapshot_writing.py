"""What we write, read back by us."""

import os
import shutil

import pytest

from recordfeed_engine.core.errors import Conflict, InvalidArgument, NotFound
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.formats.snapshots.messages import SnapshotTensorMetadata
from tests.support.forked import run_command
from tests.support.records import example, write_ids, write_records
from tests.support.snapshots import (
    EVERY_KIND,
    FIXTURES,
    FORMS,
    copied,
    data_files,
    expected,
    features_of,
    read,
    write,
    write_mixed,
)

IDS = {"file_pattern": "part-*", "num_epochs": 1, "features": {"id": "int64"}}


def contents(batches):
    return [(batch["size"], list(batch["features"].items())) for batch in batches]


@pytest.mark.parametrize("version, compression", FORMS)
def test_reading_gives_back_the_stream(version, compression, tmp_path):
    write_mixed(tmp_path, largest_text=3_000_000)
    write(tmp_path, "out", EVERY_KIND, version, compression)
    assert contents(read(tmp_path, snapshot_path="out")) == contents(read(tmp_path, **EVERY_KIND))


@pytest.mark.parametrize("version, compression", FORMS)
def test_a_cursor_resumes_far_into_a_file(version, compression, tmp_path):
    write_ids(tmp_path, [2500])
    two = {"id": "int64", "again": {"dtype": "int64", "key": "id"}}
    write(tmp_path, "out", IDS | {"batch_size": 1, "features": two}, version, compression)
    options = {"snapshot_path": "out", "batched": False, "batch_size": 100}
    whole = read(tmp_path, **options)
    assert read(tmp_path, cursor=whole[21]["cursor"], **options) == whole[22:] != []


def test_a_batch_counts_only_its_own_bytes_against_the_limit(tmp_path):
    write_records(tmp_path / "part-0", [example(id=[n], f=[1.0] * 250) for n in range(4000)])
    rows = {"features": {"id": "int64", "f": {"dtype": "float32", "shape": [250]}}, "batch_size": 8}
    write(tmp_path, "out", IDS | rows)
    # Ten elements fit the limit, so the tenth of a group must not pay for the nine before it.
    for limit in range(81_000, 81_500, 100):
        assert len(read(tmp_path, Limits(max_batch_bytes=limit), snapshot_path="out")) == 500


@pytest.mark.parametrize("name, form", [("recordfeed_1", (1, "SNAPPY")), ("recordfeed_2", (2, ""))])
def test_the_format_is_pinned(name, form, tmp_path):
    write_mixed(tmp_path)
    folder, pinned = write(tmp_path, "out", EVERY_KIND, *form), FIXTURES / name
    assert features_of(read(tmp_path, snapshot_path="out")) == expected(name)
    assert (folder / "dataset_spec.pb").read_bytes() == (pinned / "dataset_spec.pb").read_bytes()
    if not form[1]:  # a compressor's output may change with its release
        assert data_files(folder)[0].read_bytes() == data_files(pinned)[0].read_bytes()


def test_a_strings_tensor_size_bytes_is_that_of_its_proto(tmp_path):
    write_records(tmp_path / "part-0", [example(id=[1], text=[b"plain"])])
    [file] = data_files(write(tmp_path, "out", IDS | {"features": "auto"}, 1, "SNAPPY"))
    stored = file.read_bytes()
    listed = SnapshotTensorMetadata.FromString(stored[8 : 8 + stored[0]]).tensor_metadata
    assert [each.tensor_size_bytes for each in listed] == [8, 16]


@pytest.mark.parametrize("name", ["save_none_dict", "save_none_ragged", "save_gzip_tuple_batched"])
def test_a_snapshot_can_be_written_again(name, tmp_path):
    copied(name, tmp_path)
    options = {"snapshot_path": name, "batched": True, "num_epochs": 1, "shuffle": False}
    write(tmp_path, "out", options, 2, "GZIP")
    assert features_of(read(tmp_path, snapshot_path="out")) == expected(name)


def test_zeros_stay_within_the_inflation_limit(tmp_path):
    write_records(tmp_path / "part-0", [example(id=[1], zeros=[bytes(8 << 20)])])
    write(tmp_path, "out", IDS | {"features": "auto"}, 2, "GZIP")
    [batch] = read(tmp_path, snapshot_path="out")
    assert batch["features"]["zeros"]["tensor_size_bytes"] == 8 << 20


def test_an_empty_stream_is_an_empty_snapshot(tmp_path):
    write_ids(tmp_path, [0])
    write(tmp_path, "out", IDS)
    assert read(tmp_path, snapshot_path="out") == []


def test_what_would_crash_tensorflow_is_refused(tmp_path):
    write_ids(tmp_path, [3])
    options = IDS | {"features": {"none": {"dtype": "int64", "kind": "padded"}}}
    with pytest.raises(InvalidArgument, match=r"'none/values'.*crashes TensorFlow"):
        write(tmp_path, "out", options, 1, "SNAPPY")
    assert os.listdir(tmp_path) == ["part-00000"]


def test_only_an_empty_folder_is_replaced(tmp_path):
    write_ids(tmp_path, [3])
    (tmp_path / "out").mkdir()
    write(tmp_path, "out", IDS)
    for taken in ("out", "part-00000"):
        with pytest.raises(Conflict):
            write(tmp_path, taken, IDS)
    assert read(tmp_path, snapshot_path="out")[0]["size"] == 3


def test_everything_is_synced_before_it_appears(tmp_path, monkeypatch):
    write_ids(tmp_path, [3])
    synced, fsync = {False: set(), True: set()}, os.fsync

    def noting(descriptor):
        synced[(tmp_path / "out").exists()].add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    folder = write(tmp_path, "out", IDS)
    assert synced[False] == {path.stat().st_ino for path in [folder, *folder.rglob("*")]}
    assert tmp_path.stat().st_ino in synced[True]


def test_a_writer_killed_at_any_step_leaves_all_or_nothing(tmp_path):
    """A copy of the folder, made as a system call begins, is what a kill there would leave."""
    write_ids(tmp_path, [100])
    (place := tmp_path / "place").mkdir()
    copies = []

    def copying(call):
        def first_copy(*arguments):
            copies.append(shutil.copytree(place, tmp_path / f"copy-{len(copies)}"))
            return call(*arguments)

        return first_copy

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "fsync", "rename"):
            patch.setattr(os, name, copying(getattr(os, name)))
        write(tmp_path, "place/out", IDS)
    assert {(copy / "out").exists() for copy in copies} == {False, True}
    for copy in copies:
        if not (copy / "out").exists():
            with pytest.raises(NotFound):
                read(copy, snapshot_path=".")
            write(tmp_path, f"{copy.name}/out", IDS)
        assert os.listdir(copy) == ["out"] and len(data_files(copy)) == 1
        assert sum(batch["size"] for batch in read(copy, snapshot_path="out")) == 100


def test_the_command(tmp_path):
    def run(*arguments):
        return run_command("snapshot", *arguments, cwd=tmp_path)

    write_ids(tmp_path, [5, 5])
    flags = "--batch-size", "4", "--compression", "gzip", "--options", '{"shuffle": false}'
    done = run("part-*", "deep/out/", *flags)
    assert done.returncode == 0 and "10 records in 3 batches" in done.stdout, done.stderr
    batches = features_of(read(tmp_path, snapshot_path="deep/out"))
    assert [n for batch in batches for n in batch["id"]["values"]] == list(range(10))
    again = run("part-*", "deep/out")
    assert again.returncode == 2 and "exists already" in again.stderr
