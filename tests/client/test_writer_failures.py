"""However a `Writer` ends, no pattern reads an unfinished set, and the old one is not lost."""

import errno
import gc
import itertools
import os
import resource
import signal
from pathlib import Path

import pytest

import recordfeed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def write(prefix, ids, **options):
    """One shard for each id."""
    with recordfeed.Writer(prefix, shard_bytes=1, **options) as writer:
        writer.write_batch({"id": ids})


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def in_child(work):
    """Return the exit status of a forked process that does the work."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def at_rename(patch, number, action):
    rename, calls = Path.rename, itertools.count()

    def counted(path, target):
        if next(calls) == number:
            action()
        return rename(path, target)

    patch.setattr(Path, "rename", counted)


def test_a_set_is_replaced_only_when_asked_and_then_whole(tmp_path):
    write(tmp_path / "train", [1, 2, 3], compression="gzip")
    write(tmp_path / "train-extra", [4])
    with pytest.raises(recordfeed.Error, match=r"conflict.*overwrite=True"):
        recordfeed.Writer(tmp_path / "train")
    write(tmp_path / "train", [5, 6], overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [
        "train-00000-of-00002.tfrecord",
        "train-00001-of-00002.tfrecord",
        "train-extra-00000-of-00001.tfrecord",
    ]


def test_a_killed_writer_leaves_nothing_to_read_and_the_next_tidies_up(client, folder):
    write(folder / "train", [1, 2])

    def killed():
        with recordfeed.Writer(folder / "train", shard_bytes=1, overwrite=True) as writer:
            writer.write_batch({"id": [7, 8, 9]})
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(killed) == -signal.SIGKILL
    assert len(list(folder.glob(".*/*"))) == 3
    for pattern in ("", "/*", "/**", "/train-*"):
        options = {"features": {"id": "int64"}, "shuffle": False, "num_epochs": 1}
        [batch] = client.stream(folder.name + pattern, **options)
        assert batch["id"].tolist() == [1, 2]
    write(folder / "train", [3], overwrite=True)
    assert os.listdir(folder) == ["train-00000-of-00001.tfrecord"]


@pytest.mark.parametrize("step", range(6))
def test_a_replacement_that_is_cut_short_never_mixes_sets_and_is_undone(tmp_path, step):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    def killed():
        at_rename(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        write(tmp_path / "train", [7, 8], overwrite=True)

    write(tmp_path / "train", [1, 2])
    old = visible(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(recordfeed.Error, match="No space"):
        at_rename(patch, step, fail)
        write(tmp_path / "train", [7, 8], overwrite=True)
    assert visible(tmp_path) == old and len(os.listdir(tmp_path)) == 2

    assert in_child(killed) == -signal.SIGKILL
    assert len({old[name] == data for name, data in visible(tmp_path).items()}) <= 1
    with pytest.raises(recordfeed.Error, match="exists already"):
        recordfeed.Writer(tmp_path / "train")
    assert visible(tmp_path) == old and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_writer_that_ran_out_of_room_never_publishes(tmp_path, compression):
    def carries_on():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with (
            pytest.raises(recordfeed.Error, match="closed or failed"),
            recordfeed.Writer(tmp_path / "train", "1GiB", compression, overwrite=True) as writer,
            pytest.raises(recordfeed.Error, match="resource_exhausted: cannot write"),
        ):
            for _ in range(1000):
                writer.write({"x": os.urandom(1 << 20)})

    write(tmp_path / "train", [1, 2])
    old = visible(tmp_path)
    assert in_child(carries_on) == 0
    assert visible(tmp_path) == old and len(os.listdir(tmp_path)) == 2


def test_one_writer_at_a_time_and_in_one_process(tmp_path):
    with recordfeed.Writer(tmp_path / "train") as writer:
        writer.write({"id": 1})
        with pytest.raises(recordfeed.Error, match="another writer"):
            recordfeed.Writer(tmp_path / "train", overwrite=True)

        def borrows():
            with pytest.raises(recordfeed.Error, match="process that made it"), writer:
                writer.write({"id": 2})

        assert in_child(borrows) == 0
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [31]


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(recordfeed.Warning, match="never closed"):
        recordfeed.Writer(tmp_path / "train").write({"id": 1})
        gc.collect()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "prefix, options, message",
    [
        ("out/", {}, "is a folder"),
        ("s3://bucket/train", {}, "local folder"),
        ("train", {"shard_bytes": "1,000"}, "256MiB"),
        ("train", {"shard_bytes": 0}, "256MiB"),
        ("train", {"compression": "zstd"}, "'gzip' or 'zlib'"),
    ],
)
def test_arguments_that_are_refused(tmp_path, monkeypatch, prefix, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(recordfeed.Error, match=message):
        recordfeed.Writer(prefix, **options)
    assert not os.listdir(tmp_path)
