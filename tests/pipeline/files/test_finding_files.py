"""Folders and patterns as people really have them."""

import gzip
import json
import lzma
import os
import zlib

import pytest

from tests.support.codecs import CODECS
from tests.support.http import error_of
from tests.support.records import example, frame, write_ids, write_records


def put(path, *ids, compression=""):
    return write_records(path, [example(id=[n]) for n in ids], compression)


def found(server, pattern, **options):
    return server.ids(file_pattern=pattern, shuffle=False, **options)


def test_the_bytes_decide_the_compression(server, folder):
    for n, compression in enumerate(["", "GZIP", "ZLIB"]):
        put(folder / f"{n}.tfrecord", n, compression=compression)
    put(folder / "3.gz", 3)
    for n, compress in enumerate(CODECS.values()):
        (folder / f"4-{n}").write_bytes(compress(frame(example(id=[4 + n]))))
    assert found(server, folder.name, on_error="skip") == list(range(4 + len(CODECS)))


def test_a_codec_that_is_not_read_is_never_skipped(server, folder):
    (folder / "a").write_bytes(lzma.compress(frame(example(id=[1]))))
    error = server.error(400, file_pattern=folder.name, on_error="skip")
    assert f"'{folder.name}/a' is compressed with xz" in error["message"]


def test_all_that_deflate_can_give_is_within_the_default_limit(server, folder):
    (folder / "zeros").write_bytes(gzip.compress(frame(bytes(1 << 20)) * 100))
    assert (100 << 20) / (folder / "zeros").stat().st_size > 1000
    listing = server.http.get("/v1/files", params={"file_pattern": folder.name, "count": "true"})
    assert listing.json()["records"] == 100


@pytest.mark.parametrize("length", [0x9C78, 0x0178, 0x8B1F, 0x088B1F])
def test_a_plain_file_whose_first_length_spells_a_magic_number(server, client, folder, length):
    write_records(folder / "data", [bytes(length), b"next"])
    [batch] = client.stream(folder.name, num_epochs=1, shuffle=False)
    assert batch["records"].tolist() == [bytes(length), b"next"]


def test_every_valid_way_to_compress(server, folder):
    def frames(*ids):
        return b"".join(frame(example(id=[n])) for n in ids)

    with gzip.GzipFile("x" * 9000, "wb", fileobj=(folder / "a").open("wb")) as named:
        named.write(frames(0))
        named.flush()
        stored = named.fileobj
    stored.close()
    both = frames(1, 2)
    (folder / "b").write_bytes(
        gzip.compress(both[:5]) + gzip.compress(b"") + gzip.compress(both[5:])
    )
    (folder / "c").write_bytes(gzip.compress(frames(3), 0) + bytes(700))
    for n, (level, window) in enumerate([(0, 9), (1, 12), (9, 15)], 4):
        (folder / f"d{n}").write_bytes(zlib.compress(frames(n), level, window))
    (folder / "e").write_bytes(gzip.compress(b""))
    assert found(server, folder.name) == list(range(7))


@pytest.mark.parametrize(
    ("real", "declared", "said"),
    [("", "GZIP", "plain"), ("ZLIB", "gzip", "ZLIB"), ("GZIP", "ZLIB", "GZIP")],
)
def test_a_wrong_compression_type_names_the_file_and_its_kind(server, folder, real, declared, said):
    put(folder / "data", 1, compression=real)
    error = server.error(400, file_pattern=folder.name, compression_type=declared, on_error="skip")
    assert f"'{folder.name}/data' is {said}" in error["message"]


@pytest.mark.parametrize("suffix", ["", "/", "/*", "/**", "/**/part-*", "//./part-*"])
def test_a_spark_folder(server, folder, suffix):
    put(folder / "part-0", 0, 1)
    put(folder / "part-1")
    put(folder / "part-2", 2)
    put(folder / "_temporary/0/part-0", 99)
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.crc").write_bytes(b"crc\0\0\0\2\0junk")
    assert found(server, folder.name + suffix) == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["", "/*", "/**/*"])
def test_side_files_are_passed_over_but_never_records(server, folder, suffix):
    put(folder / "1.0.0/train.tfrecord-00000-of-00001", 0)
    put(folder / "1.0.0/val", 1)
    put(folder / "oddly-named.json", 2)
    put(folder / "oddly-named.txt.gz", 3, compression="GZIP")
    for name in ("1.0.0/dataset_info.json", "1.0.0/label.labels.txt", "README", "LICENSE", "a.idx"):
        (folder / name).write_text('{"name": "a side file"}')
    (folder / "more.json.gz").write_bytes(gzip.compress(b"{}" * 100))
    (folder / "1.0.0_$folder$").write_text("folder")
    os.mkfifo(folder / "pipe")
    assert found(server, folder.name + suffix) == [0, 1, 2, 3]


@pytest.mark.parametrize("suffix", ["", "/*.tfrecord"])
def test_a_shard_whose_name_starts_with_an_underscore(server, folder, suffix):
    put(folder / "_0.tfrecord", 0)
    put(folder / "aa.tfrecord", 1)
    assert found(server, folder.name + suffix) == [0, 1]


@pytest.mark.parametrize("name", ["train-*", "train@2"])
def test_a_path_as_windows_writes_it(server, folder, name):
    message = server.error(404, file_pattern=f"{folder.name}\\{name}")["message"]
    assert f"separated by `/`, as in '{folder.name}/train-" in message


def test_a_hidden_name_is_read_when_it_is_spelled_out(server, folder):
    put(folder / "_a/.b", 1)
    assert found(server, f"{folder.name}/_a/.b") == found(server, f"{folder.name}/_*/.*") == [1]


def test_a_shard_set(server, folder):
    put(folder / "d-00000-of-00002", 0)
    error = server.error(404, file_pattern=f"{folder.name}/d@2")
    assert error["file"] == f"{folder.name}/d-00001-of-00002"
    assert found(server, f"{folder.name}/d-*", allow="missing_shards") == [0]
    put(folder / "d-00001-of-00002", 1)
    put(folder / "e-00000-of-00001.gz", 2)
    assert found(server, f"{folder.name}/d@2,{folder.name}/e@1.gz") == [0, 1, 2]


def test_lists_commas_and_overlaps_give_each_file_once(server, folder):
    write_ids(folder, [1, 1, 1])
    a, b = f"{folder.name}/part-00002", f"{folder.name}/part-0000[02]"
    for pattern in (
        [a, b],
        f"{a},{b}",
        f"{a}, {b},",
        f" {b}\r\n",
        {"list": {"s": [b, a]}},
        str(server.root / b),
    ):
        assert found(server, pattern) == [0, 2]
    listing = server.http.get("/v1/files", params={"file_pattern": json.dumps([a, b])}).json()
    assert [file["path"] for file in listing["files"]] == [f"{folder.name}/part-00000", a]
    assert listing["records"] is None


@pytest.mark.parametrize(
    "name",
    ["a b", "[1]", "a,b", "a@2", "größe/数据", "a%20b#?", "a*", "a\nb", "a\\b", "<b>'\"", "\udcff"],
)
def test_any_characters_in_a_path(server, folder, name):
    put(folder / name / "x", 1)
    put(folder / "1" / "x", 2)
    for pattern in (
        f"{folder.name}/{name}",
        f"{folder.name}/{name}/*",
        [f"{folder.name}/{name}/x"],
    ):
        body = json.dumps({"file_pattern": pattern, "count": True})
        listing = server.http.post("/v1/files", content=body).json()
        assert listing["files"] == [{"path": f"{folder.name}/{name}/x", "size": 31, "records": 1}]
    assert sorted(found(server, folder.name)) == [1, 2]


@pytest.mark.parametrize("pattern", ["nothing-*", "a/b/c", "x" * 5000, "a@0", "[", ","])
def test_a_pattern_that_matches_nothing_is_quoted(server, pattern):
    assert pattern[:50] in server.error(404, file_pattern=pattern)["message"]


def test_one_part_that_matches_nothing_is_an_error_too(server, folder):
    put(folder / "a", 1)
    assert "typo" in server.error(404, file_pattern=f"{folder.name}/a,typo")["message"]


def test_only_empty_files(server, folder):
    write_ids(folder, [0, 0])
    assert "hold none" in server.error(400, file_pattern=folder.name)["message"]
    [end] = server.messages(file_pattern=folder.name, num_epochs=10**12)
    assert (end["type"], end["records"]) == ("end", 0)


@pytest.mark.parametrize(
    "text",
    [
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        b"x^2 + y",
        b"hi",
        b"\xef\xbb\xbf<html>404</html>",
        gzip.compress(b"some,csv\n" * 9),
        bytes(64),
    ],
)
def test_something_else_in_place_of_a_shard(server, folder, text):
    (folder / "part-0").write_bytes(text)
    error = server.error(422, file_pattern=folder.name)
    assert "not TFRecord" in error["message"] and error["file"] == f"{folder.name}/part-0"


def test_counts_are_remembered_until_a_file_changes(server, folder):
    def count():
        return server.http.get("/v1/files", params={"file_pattern": folder.name, "count": "true"})

    path = put(folder / "a", 1, 2)
    assert count().json()["records"] == 2
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count().json()["records"] == 2  # not read again
    os.utime(path, ns=(0, 0))
    error_of(count(), 422)


def test_many_small_files(server, folder):
    write_ids(folder, [2] * 1500)
    assert sorted(server.ids(file_pattern=folder.name, file_parallelism=256)) == list(range(3000))


def test_a_folder_listing_marks_side_files_and_tfds_folders(server, folder):
    def listing(path=""):
        return server.http.get("/v1/folder", params={"path": f"{folder.name}/{path}"}).json()

    for name in ("_0.tfrecord", "_1", "_temporary/a", "plain/1.0.0/a", "set/1.0.0/a"):
        put(folder / name, 0)
    for name in ("README", "_notes", "_SUCCESS", "set/1.0.0/dataset_info.json"):
        (folder / name).write_text("there are no records here")
    top = listing()
    assert {os.path.basename(file["path"]): file.get("side") for file in top["files"]} == {
        "README": True,
        "_0.tfrecord": None,
        "_1": None,
    }
    dataset, version = f"{folder.name}/set", f"{folder.name}/set/1.0.0"
    assert (top["folders"], top["tfds"]) == ([f"{folder.name}/plain", dataset], [dataset])
    assert listing("set")["tfds"] == [dataset, version]
    assert listing("set/1.0.0")["tfds"] == [version]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("seed", "file_random_seed"),
        ("limit", "max_batches"),
        ("columns", "features"),
        ("Drop-Last", "drop_remainder"),
        ("batchsize", "batch_size"),
    ],
)
def test_an_option_under_another_loaders_name(server, name, hint):
    assert server.error(400, file_pattern=".", **{name: 1})["message"].endswith(f"is '{hint}'")
