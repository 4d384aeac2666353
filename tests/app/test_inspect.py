import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_server.inspection.report import Request, report_on
from recordfeed_server.inspection.snippet import snippet
from recordfeed_server.inspection.tables import sections
from recordfeed_server.offline import _root_of
from tests.support.engine import with_engine
from tests.support.forked import Fork, run_command
from tests.support.http import Server
from tests.support.records import example, flip_bit, write_ids, write_records

PROJECT = Path(__file__).parents[2]
FIXTURES = PROJECT / "tests" / "fixtures"
SNAPSHOTS = sorted(path.name for path in (FIXTURES / "snapshots").iterdir() if path.is_dir())


def inspect(folder, *arguments, status=0):
    done = run_command("inspect", *arguments, cwd=folder)
    assert done.returncode == status, done.stderr
    return done


def rows(text):
    return [re.split(r"\s{2,}", line) for line in text.splitlines()]


def run_snippet(text, server, capsys):
    exec(text[text.index("# To stream") :].replace("http://127.0.0.1:8000", server.url), {})
    return capsys.readouterr().out


def test_the_tables_and_the_snippet(server, folder, capsys):
    rare = example({"id": [8], "rare": [0.5, 1.5], "mixed": [0.5]}, {"words": [[b"a"], [b"b"]]})
    write_records(folder / "a", [example(id=[7], mixed=[1], png=[b"\x89PNG\r\n\x1a\n"])], "GZIP")
    write_records(folder / "b", [rare])
    done = inspect(server.root, folder.name)
    table = rows(done.stdout)
    assert [(row[1], row[3]) for row in table[1:4]] == [
        ("GZIP", "1"),
        ("none", "1"),
        ("GZIP, none", "2"),
    ]
    assert table[6:11] == [
        ["id", "int64", "dense", "1", "100%", "7"],
        ["mixed", "float32 or int64", "no spec", "1", "100%", "1"],
        ["png", "string", "ragged", "1", "50.0%", "<PNG, 8 bytes>"],
        ["rare", "float32", "ragged", "2", "50.0%", "0.5, 1.5"],
        ["words", "string", "ragged list", "2 steps x 1", "50.0%", "'a'"],
    ]
    assert run_snippet(done.stdout, server, capsys) in ("[7 8]\n", "[8 7]\n")
    assert done.stderr == ""


def test_users_bytes_cannot_drive_the_terminal(server, folder, capsys):
    wild = "\x1b]0;title\x07\x9b2J\r\n\u202e[bold]'\",\\"
    name = wild + os.fsdecode(b"\xff")
    write_records(folder / name, [example({wild: [5], "z": [wild.encode()]})])
    text = inspect(server.root, f"{folder.name}/{name}").stdout
    assert text.replace("\n", "").isprintable()
    assert text.count(r"\x1b]0;title\x07\x9b2J\r\n\u202e[bold]") == 5
    assert run_snippet(text, server, capsys) == "[5]\n"


def test_json_with_a_glob_that_the_shell_expanded(tmp_path):
    write_ids(tmp_path, [2, 0, 3], "ZLIB")
    report = json.loads(inspect(tmp_path, *sorted(os.listdir(tmp_path)), "--json").stdout)
    assert (report["file_pattern"], report["records"]) == ("part-*", 5)
    files = [(file["compression"], file["records"]) for file in report["files"]]
    assert files == [("ZLIB", 2), ("ZLIB", 0), ("ZLIB", 3)]
    assert report["features"]["id"] == {"dtype": "int64", "kind": "dense", "shape": []}


def test_damage_and_other_messages_are_named(tmp_path):
    write_ids(tmp_path, [3, 3])
    flip_bit(tmp_path / "part-00001", 14)
    text = inspect(tmp_path, ".", status=1).stdout
    assert "Damaged: 'part-00001', record 0" in text and "sample of 5 records" in text
    write_records(tmp_path / "text", [b"plain text"])
    text = inspect(tmp_path, "text", "--no-count").stdout
    assert "not Examples" in text and "features=" not in text


def shown(root, pattern, **request):
    """The report and its text, without the cost of a process."""
    report = with_engine(root, partial(report_on, Request(**request), pattern=[pattern]))
    lines = [line for section in [*sections(report), snippet(report)] for line in section]
    return report, "\n".join(lines)


def test_values_and_warnings(server, folder, capsys):
    for label in range(64):
        record = example(
            label=[label], x=[0.5, float("nan")], name=[b"cat" if label % 4 else b"dog"]
        )
        write_records(folder / f"a-{label:05d}-of-00065", [record] * 400)
    _, text = shown(server.root, folder.name)
    assert ["label", "0", "63", "31.5", "0"] in rows(text)
    assert ["x", "0.5", "0.5", "0.5", "25,600"] in rows(text)
    assert ["name", "2", "'cat' 75.0%, 'dog' 25.0%"] in rows(text)
    assert re.findall(r"^Warning \((\w+)\)", text, re.MULTILINE) == [
        "missing_shards",
        "weak_shuffle",
    ]
    assert "allow=" in text  # or the snippet would be refused
    first_batch = run_snippet(text, server, capsys).partition("]")[0]
    assert len(set(re.findall(r"\d+", first_batch))) > 56


def test_split_and_where_narrow_the_counts_and_the_snippet(server, folder, capsys):
    write_ids(folder, [5, 5])
    text = inspect(server.root, folder.name, "--split", "[3:8]", "--where", "id % 2").stdout
    assert [row[3] for row in rows(text)[1:4]] == ["1", "2", "3"]
    assert sorted(re.findall(r"\d", run_snippet(text, server, capsys))) == ["3", "5", "7"]
    with pytest.raises(InvalidArgument, match="nearest name is 'id'"):
        shown(server.root, folder.name, where="di > 1", count=False)


def test_a_tfds_folder(server, folder, capsys):
    version = shutil.copytree(FIXTURES / "tfds/pictures", folder / "pictures") / "1.2.0"
    report, text = shown(server.root, f"{folder.name}/pictures", count=False)
    assert (report["records"], report["warnings"]) == (43, [])
    assert ["test", "8"] in rows(text) and ["depth", "uint16", "dense", "[6, 7, 1]"] in rows(text)
    assert "label has 3 classes: 'cat', 'dog', 'fox'" in text
    assert run_snippet(text, server, capsys).count("caf") == 35
    report, _ = shown(server.root, f"{folder.name}/pictures", tfds=False)
    assert [warning["code"] for warning in report["warnings"]] == ["mixed_splits"]
    write_ids(folder, [1])
    assert shown(server.root, folder.name)[0]["tfds"] is None
    (version / "pictures-test.tfrecord-00001-of-00003").unlink()
    report, text = shown(server.root, f"{folder.name}/pictures")
    assert report["records"] == 41 and "Warning (missing_shards): the shard" in text
    (version / "pictures-train.tfrecord-00002-of-00003").unlink()
    _, text = shown(server.root, f"{folder.name}/pictures")
    assert 'split="train[:2shard]"' in text and run_snippet(text, server, capsys).count("caf") == 23
    (version / "dataset_info.json").write_text("{}")
    assert "not as a TFDS dataset" in shown(server.root, f"{folder.name}/pictures")[1]


def test_the_lines_for_data_that_a_stream_refuses_allow_it(server, folder, capsys):
    for shard in range(3):
        write_records(folder / f"a-0000{shard}-of-00004", [example(id=[shard])])
    write_records(folder / "a-00000-of-00004.gz", [example(id=[0])], "GZIP")
    _, text = shown(server.root, folder.name)
    assert "Warning (missing_shards)" in text and "Warning (duplicate_files)" in text
    assert 'allow=["duplicate_files", "missing_shards"]' in text
    assert sorted(re.findall(r"\d", run_snippet(text, server, capsys))) == ["0", "0", "1", "2"]
    for route in "files", "records", "schema":
        answer = server.http.post(f"/v1/{route}", json={"file_pattern": folder.name}).text
        assert '"missing_shards"' in answer and '"error"' not in answer


def test_the_suggested_batch_size_fits_what_the_records_decode_to(tmp_path):
    def suggested(path):
        return int(re.search(r"batch_size=(\d+)", shown(tmp_path, path)[1])[1])

    write_records(tmp_path / "tokens", [example(tokens=[1] * 500_000)])  # 4 MB as int64
    assert suggested("tokens") == 16
    features = shutil.copytree(FIXTURES / "tfds/episodes", tmp_path / "set") / "1.2.0/features.json"
    assert suggested("set") == 256
    features.write_text(re.sub(r'"6",(\s+)"7"', '"2048", "2048"', features.read_text()))
    assert suggested("set") == 1


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshots_elements_tensors_and_lines(server, folder, capsys, name):
    shutil.copytree(FIXTURES / "snapshots" / name, folder / name)
    report, text = shown(server.root, path := f"{folder.name}/{name}")
    messages = server.messages(snapshot_path=path, batched=True, num_epochs=1)[:-1]
    assert (report["records"], report["damage"]) == (len(messages), None)
    assert rows(text)[0][-1] == "elements" and ["tensor", "type", "kind", "shape"] in rows(text)
    for message in messages[:1]:
        assert sorted(report["outputs"]) == sorted(message["features"])
        assert run_snippet(text, server, capsys)


def test_the_lines_for_a_download_cache_give_each_record_once(tmp_path, capsys):
    revision = tmp_path / "cache/snapshots/r"
    revision.mkdir(parents=True)
    for number, name in enumerate("abc"):
        write_records(tmp_path / f"cache/blobs/{number}", [example(id=[number])])
        (revision / f"{name}.tfrecord").symlink_to(f"../../blobs/{number}")
    report, text = shown(tmp_path, "cache")
    assert "Warning (duplicate_files)" in text and "`recordfeed serve" in text
    assert (report["file_pattern"], report["links_out"]) == ("cache/snapshots/r/*", False)
    text = inspect(revision, ".").stdout
    assert "`recordfeed serve . --follow-symlinks`" in text
    with Server(revision, "--follow-symlinks") as server:
        assert sorted(re.findall(r"\d", run_snippet(text, server, capsys))) == ["0", "1", "2"]


def test_a_terminal_gets_a_progress_bar(tmp_path):
    write_ids(tmp_path, [3])
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        (out := tmp_path / ".out").touch()
        env = os.environ | {"TERM": "xterm"}
        assert Fork(["inspect", "."], env, os.ttyname(stderr.fileno()), out, tmp_path).wait() == 0
        assert "records" in out.read_text() and "Counting" not in out.read_text()
        assert b"Counting" in shown.read(4096)


def test_the_root_that_patterns_get(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert _root_of(["a/*, b,"]) == (str(tmp_path / "here"), ["a/*", "b"])
    assert _root_of(["../s*/x"]) == (str(tmp_path), ["s*/x"])
    assert _root_of(["s3://data/a/*", "s3://data"]) == ("s3://data", ["a/*", "."])
    for patterns in ([""], [","], ["s3://data/a", "a"]):
        with pytest.raises(InvalidArgument):
            _root_of(patterns)
