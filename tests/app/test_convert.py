"""`recordfeed convert`, on files as people really have them."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import recordfeed
from recordfeed_engine.core.tensors.protobuf_messages import SequenceExample
from recordfeed_server.cli import main
from tests.support.forked import Fork
from tests.support.http import eventually
from tests.support.records import example, frame, write_ids, write_records
from tests.support.reference import PROJECT


def records_in(*paths):
    data, records = b"".join(path.read_bytes() for path in paths), []
    at = 0
    while at < len(data):
        size = int.from_bytes(data[at : at + 8], "little")
        records.append(data[at + 12 : at + 12 + size])
        at += 16 + size
    return records


def as_dict(record):
    return {
        entry.key.decode(): list(
            getattr(entry.value, entry.value.WhichOneof("kind") or "bytes_list").value
        )
        for entry in SequenceExample.FromString(record).features.entries
    }


class Workplace:
    """A working folder, in which the command runs within this process: that saves its imports."""

    def __init__(self, path, monkeypatch, capsys):
        self.path, self._patch, self._output = path, monkeypatch, capsys
        monkeypatch.chdir(path)

    def run(self, *arguments):
        """Return the exit status, standard output and standard error."""
        self._output.readouterr()
        with self._patch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr("sys.argv", ["recordfeed", "convert", *map(str, arguments)])
            for name in ("logging.basicConfig", "logging.captureWarnings", "signal.signal"):
                patch.setattr(name, lambda *_, **__: None)
            main()
        return ended.value.code, *self._output.readouterr()

    def put(self, name, contents):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, pa.Table):
            pq.write_table(contents, path)
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return name

    def raw(self, *arguments):
        status, self.said, errors = self.run(*arguments, "out/train", "--overwrite")
        assert status == 0, errors
        return records_in(*sorted(self.path.glob("out/train-*")))

    def rows(self, *arguments):
        return list(map(as_dict, self.raw(*arguments)))

    def error(self, *arguments):
        status, _, errors = self.run(*arguments, "none/train")
        assert status == 2 and not list(self.path.glob("none/*"))
        return errors

    def run_its_lines(self, client, monkeypatch):
        """On the shared server, which is quicker to have than a local one."""
        stream = client.stream
        monkeypatch.setattr(recordfeed, "local", lambda folder: client)
        monkeypatch.setattr(
            client, "stream", lambda name, **more: stream(f"{self.path.name}/out/{name}", **more)
        )
        assert 'recordfeed.local("out")' in self.said
        exec(self.said[self.said.index("# To stream") :], names := {})
        return names["batch"]


@pytest.fixture
def here(folder, monkeypatch, capsys):
    return Workplace(folder, monkeypatch, capsys)


def picture(seed, format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 255, (40, 30, 3), np.uint8)
    Image.fromarray(pixels).save(saved := io.BytesIO(), format)
    return saved.getvalue()


def test_a_folder_of_images_with_all_that_real_ones_hold(here, client, monkeypatch):
    images = {f"{name}/{n}.jpg": picture(n) for name in ("dog", "cat") for n in range(20)}
    images |= {"cat/A.JPG": picture(1), "cat/old/é.png": picture(2, "PNG"), "dog/bare": picture(3)}
    for name, image in images.items():
        here.put(f"pets/{name}", image)
    (here.path / "pets/bird").mkdir()
    clean = here.raw("pets")
    junk = {
        ".DS_Store": b"\0",
        "cat/Thumbs.db": b"\xd0\xcf",
        "cat/._1.jpg": b"\0\5",
        "dog/empty.jpg": b"",
        "dog/page.jpg": b"<html>",
        "dog/cut.jpg": picture(0)[:-300],
        "loose.jpg": picture(0),
        "metadata.jsonl": b'{"a": 1}',
    }
    for name, contents in junk.items():
        here.put(f"pets/{name}", contents)
    here.put("pets/__MACOSX/cat/1.jpg", picture(0))
    here.put("pets/.ipynb_checkpoints/1.jpg", picture(0))
    assert here.raw("pets/") == clean
    assert "Wrote 43 records" in here.said and "Passed over 10:" in here.said
    assert all(f"pets/{name}'" in here.said for name in junk)
    assert "no images: ['bird']" in here.said

    rows = list(map(as_dict, clean))
    assert {row["path"][0].decode(): row["image"][0] for row in rows} == images
    assert {(row["path"][0][:3], *row["class_name"], *row["label"]) for row in rows} == {
        (b"cat", b"cat", 1),
        (b"dog", b"dog", 2),
    }
    assert np.count_nonzero(np.diff([row["label"][0] for row in rows])) > 10
    assert here.run_its_lines(client, monkeypatch)["image"].shape == (11, 224, 224, 3)


def test_a_damaged_image_that_still_decodes_is_kept_and_named(here):
    sound = picture(0)
    here.put("pets/cat/scratched.jpg", sound[:-400] + sound[-200:])
    assert len(here.raw("pets")) == 1
    assert "Kept 'pets/cat/scratched.jpg'" in here.said


def test_folders_that_would_get_wrong_labels_are_refused(here):
    for split in ("train", "val"):
        here.put(f"pets/{split}/cat/1.jpg", picture(0))
    assert "look like splits" in here.error("pets")
    assert "in no class folder" in here.error("pets/train/cat")
    here.put("pets/val/cat/1.jpg", b"")
    assert "no records to write" in here.error("pets/val")


ROWS = [
    {"id": 1, "x": 1, "day": "2020-01-01", "meta": {"tags": ["é"]}},
    {"id": 2**62 + 1, "x": 2.5, "day": None, "late": True},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
STORED = [
    {"id": [1], "x": [1.0], "day": [b"2020-01-01"], "meta/tags": ["é".encode()]},
    {"id": [2**62 + 1], "x": [2.5], "late": [1]},
]


@pytest.mark.parametrize(
    "name, contents",
    [
        ("a.jsonl", LINES),
        ("a.json", b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n \r\n").rstrip()),
        ("a.txt", LINES.replace(b"\n", b"\r")),
        ("a.jsonl.gz", b"".join(map(gzip.compress, LINES.splitlines(True)))),
        ("a.JSONL.bz2", bz2.compress(LINES)),
        ("a.ndjson.xz", lzma.compress(LINES)),
        ("part-0", pa.compress(LINES, "zstd", asbytes=True)),
    ],
)
def test_json_lines_as_they_are_saved(here, name, contents):
    assert here.rows(here.put(name, contents)) == STORED


def test_types_that_show_only_after_megabytes(here, client, monkeypatch):
    early = json.dumps({"x": 2**24 + 1, "list": [], "pad": "p" * 1000}) + "\n"
    late = '{"x": 0.5, "list": [1], "new": "a"}\n'
    rows = here.rows(here.put("a.jsonl", early * 5000 + late))
    assert rows[-1] == {"x": [0.5], "list": [1], "new": [b"a"]}
    assert len(rows) == 5001 and rows[0]["x"] == [2.0**24] and type(rows[0]["x"][0]) is float
    assert here.run_its_lines(client, monkeypatch).size == 5001 % 32
    here.put("a.jsonl", early * 5000 + '\n{"x": "many"}\n')
    assert "'a.jsonl', line 5002: Column(/x) changed from number to string" in here.error("a.jsonl")
    assert here.rows("a.jsonl", "--features", "list")[-2:] == [{"list": []}, {}]


@pytest.mark.parametrize(
    "line, reason",
    [
        (b'{"a": 1,}', "it is not JSON"),
        (b'{"a": 1', "it is not JSON"),
        (b'{"a": 1} {"a": 2}', "it is not JSON"),
        (b"null", "one whole object on each line"),
        (b'{"b": "caf\xe9"}', "not UTF-8"),
        (b'{"a": [1]}', "changed from number to array"),
        (b'{"a": 18446744073709551615}', "'a' is 18446744073709551615, which is past"),
        (b'{"a": 16777217.0}', "would make 16777217 into 16777216"),
        (b'{"a": 1e39}', "past the range of float32"),
        (b'{"b": [1, null]}', "null inside a list"),
    ],
)
def test_a_bad_line_is_named(here, line, reason):
    here.put("a.jsonl", b'{"a": 1}\n\n{"a": 2}\n' + line + b'\n{"a": 3}\n')
    assert "'a.jsonl', line 4: " in (message := here.error("a.jsonl")) and reason in message


def test_a_column_that_is_not_chosen_may_be_anything(here):
    here.put("a.jsonl", '{"text": "a", "meta": 1}\n{"text": "b", "meta": {"x": [1, "y"]}}\n')
    assert here.rows("a.jsonl", "--features", "text") == [{"text": [b"a"]}, {"text": [b"b"]}]


def test_parquet_with_partitions_and_chosen_types(here):
    day = datetime.datetime(2020, 1, 2)
    table = pa.table({"id": [2.0**24 + 1], "s": [{"a": [1], "when": day}], "big": [2**24 + 1]})
    for name in ("year=2023/kind=a%20b/part-0.parquet", "year=2024/kind=c/0", "_temporary/0.pq"):
        here.put(f"t/{name}", table)
    here.put("t/_SUCCESS", "")
    assert "row 0: the feature 's/when' is of the type timestamp" in here.error("t")
    assert "holds whole numbers" in here.error("t", "--features", "id")
    assert "no 'ib' among" in here.error("t", "--features", "ib")
    types = {"id": "int64", "s/a": "float32", "s/when": "string", "big": "float32"}
    rows = here.rows("t", "--features", json.dumps(types | {"year": None, "kind": None}))
    same = {
        "id": [2**24 + 1],
        "s/a": [1.0],
        "s/when": [b"2020-01-02 00:00:00.000000"],
        "big": [2.0**24],
    }
    assert rows == [
        same | {"year": [2023], "kind": [b"a b"]},
        same | {"year": [2024], "kind": [b"c"]},
    ]
    assert "Passed over 2:" in here.said
    assert here.rows("t", "--features", "year") == [{"year": [2023]}, {"year": [2024]}]


def test_parquet_gives_what_the_writer_gives_its_table(here):
    ids = np.arange(30_000)
    table = pa.table({"id": ids, "x": pa.array(ids / 7, mask=ids % 3 == 0), "s": ids.astype(str)})
    with recordfeed.Writer(here.path / "direct") as writer:
        writer.write_batch(table)
    assert here.raw(here.put("a.parquet", table), "--shard-bytes", "1MB") == records_in(
        *writer.paths
    )
    assert "2 shards" in here.said


def test_tfrecords_are_filtered_resharded_and_unpacked_as_they_are(here):
    write_ids(here.path / "in", [3000, 0, 3000], "GZIP", padding=3)
    here.put("in/README.md", "words")
    records = here.raw("in")
    assert records == [example(id=[n], pad=[bytes(3 * (n % 7))]) for n in range(6000)]
    assert "Passed over 1:\n  'in/README.md'" in here.said
    assert here.raw("in/part-*", "--split", "[50%:]", "--where", "id % 2 == 0") == records[3000::2]
    assert here.rows("out/train-*", "--features", "id") == [
        {"id": [n]} for n in range(3000, 6000, 2)
    ]
    assert "no 'di' among ['id', 'pad']" in here.error("in", "--features", "di")
    damaged = bytearray((path := next(here.path.glob("out/train-*"))).read_bytes())
    damaged[-6] ^= 1
    path.write_bytes(damaged)
    assert "checksum is wrong" in here.error("out")


def test_a_set_with_a_missing_shard_is_converted_only_if_allowed(here):
    write_records(here.path / "in/a-00000-of-00002", [b"\xff"])
    assert "--allow missing_shards" in here.error("in")
    assert here.raw("in", "--allow", "missing_shards") == [b"\xff"]
    assert "features=" not in here.said


def test_training_and_held_out_files_are_merged_only_if_that_is_meant(here):
    files = [here.put(f"d/{split}.jsonl", LINES) for split in ("train", "test")]
    write_ids(here.path / "r/train", [1])
    write_ids(here.path / "r/eval", [1])
    for source in ("d", "d/*.jsonl", "r"):
        assert "--allow mixed_splits" in here.error(source)
    assert here.rows(*files) == here.rows("d", "--allow", "mixed_splits") == STORED * 2


def test_a_tfds_split_keeps_its_records(here):
    dataset = PROJECT / "tests/fixtures/tfds/pictures"
    stored = records_in(*sorted(dataset.glob("*/pictures-train.*")))
    assert here.raw(dataset, "--split", "train[2:]") == stored[2:]


@pytest.mark.parametrize("source", ["a.jsonl", "a.parquet", "a.tfrecord"])
def test_tokenize_stores_the_ids_that_a_stream_would_give(here, client, source):
    tokenizers = pytest.importorskip("tokenizers")
    if not (folder := os.environ.get("RECORDFEED_TOKENIZERS")):
        pytest.skip("RECORDFEED_TOKENIZERS does not name a folder of tokenizers")
    here.put("t.json", Path(folder, "bert-base-uncased.json").read_bytes())
    texts = [["Hello, wörld"], [""], None, ["日本語", "two"], ["long " * 2000]]
    rows = [{"text": text, "n": n} for n, text in enumerate(texts)]
    here.put("a.jsonl", "\n".join(map(json.dumps, rows)))
    here.put("a.parquet", pa.Table.from_pylist(rows))
    here.put("a.tfrecord", b"".join(map(frame, here.raw("a.jsonl"))))

    stored = here.rows(source, "--tokenize", "text=t.json")
    assert [row["n"] for row in stored] == [[n] for n in range(5)] and "text" not in stored[2]
    library = tokenizers.Tokenizer.from_file(str(here.path / "t.json"))
    assert stored[0]["text"] == library.encode("Hello, wörld").ids
    decode = {"tokenizer": f"{here.path.name}/t.json"}
    features = {"text": {"dtype": "string", "kind": "ragged", "decode": decode}}
    options = {"features": features, "shuffle": False, "num_epochs": 1}
    [batch] = client.stream(f"{here.path.name}/a.tfrecord", **options)
    assert [row.get("text", []) for row in stored] == [row.tolist() for row in batch["text"]]

    assert "'n' is" in here.error(source, "--tokenize", "n=t.json")
    assert "no 'txt' among" in here.error(source, "--tokenize", "txt=t.json")
    assert "'no.json'" in here.error(source, "--tokenize", "text=no.json")


def test_other_inputs_are_told_what_to_do(here):
    with tarfile.open(here.path / "a.tar.gz", "w:gz") as archive:
        archive.add(here.path / here.put("tables/a.csv", "a,b\n1,2\n"))
    for source in ("tables", "tables/a.csv", "a.tar.gz"):
        assert "recordfeed.Writer" in here.error(source)
    assert "does not exist" in here.error("absent")
    assert "line 1: it begins an array" in here.error(
        here.put("a.json", json.dumps(ROWS, indent=1))
    )
    assert "'b.jsonl.gz'" in here.error(here.put("b.jsonl.gz", gzip.compress(LINES)[:-9]))
    assert "cannot read 'b.parquet'" in here.error(here.put("b.parquet", "PAR1 cut short"))
    assert "one kind at a time" in here.error("b.jsonl.gz", "b.parquet")
    assert "is for TFRecords" in here.error("b.parquet", "--where", "a > 0")
    assert "is a file" in here.run("b.jsonl.gz", "a.json")[2]  # DEST was forgotten


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_conversion_that_is_stopped_leaves_the_old_set(here, stop):
    old = here.raw(here.put("a.jsonl", LINES))
    here.put("b.parquet", pa.table({"id": np.zeros(20_000_000, np.int8)}))
    arguments = ["convert", "b.parquet", "out/train", "--overwrite", "--shard-bytes=1MB"]
    running = Fork(arguments, os.environ, os.devnull, cwd=here.path)
    eventually(lambda: list(here.path.glob("out/.*/2")), 120)
    os.kill(running.pid, stop)
    assert running.wait(60)
    assert records_in(*here.path.glob("out/[!.]*")) == old
    assert bool(list(here.path.glob("out/.*"))) == (stop == signal.SIGKILL)


def test_two_files_in_a_process_that_has_not_imported_pandas(tmp_path):
    lines = ['{"t":"a","m":{"s":0.5}}\n', '{"t":null,"m":{"s":null}}\n']
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("".join(lines))
    (tmp_path / "in/b.jsonl").write_text(lines[0])
    command = [sys.executable, "-m", "recordfeed_server", "convert", "in", "out/x"]
    subprocess.run(command, cwd=tmp_path, check=True)
    stored = [as_dict(each) for each in records_in(*(tmp_path / "out").glob("x-*"))]
    assert stored == [{"t": [b"a"], "m/s": [0.5]}, {}, {"t": [b"a"], "m/s": [0.5]}]
