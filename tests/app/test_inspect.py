import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from app.offline import _root_of
from pipeline.runtime.errors import InvalidArgument
from tests.support.records import example, flip_bit, write_ids, write_records

PROJECT = Path(__file__).parents[2]


def inspect(folder, *arguments, status=0, **streams):
    done = subprocess.run(
        [sys.executable, "-m", "app", "inspect", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": f"{PROJECT}:{PROJECT / 'client'}", "TERM": "xterm"},
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )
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


def test_a_terminal_gets_a_progress_bar(tmp_path):
    write_ids(tmp_path, [3])
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        assert "Counting" not in inspect(tmp_path, ".", stderr=stderr).stdout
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
