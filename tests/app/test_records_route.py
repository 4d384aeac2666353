import base64
import json
import os
from itertools import pairwise

import pytest

from tests.support.http import error_of
from tests.support.records import example, flip_bit, ints, write_ids, write_records


def lines(server, pattern, **options):
    response = server.http.post(
        "/v1/records", content=json.dumps({"file_pattern": pattern, **options})
    )
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.content.splitlines()]


def ids(records):
    return [record["features"]["id"][0] for record in records]


def test_values_are_spelled_as_in_a_batch(server, folder):
    features = {
        "big": [2**63 - 1, -(2**63)],
        "floats": [0.1, float("nan"), float("-inf")],
        "strings": [b'a\n"values":"', b"\xff"],
        "empty": ints([]),
        "no_kind": None,
    }
    stored = [example(features), example(lists={"steps": [[1, 2], None]}), b"\xff\x00", b"text"]
    write_records(folder / "data", stored, "GZIP")
    first, second, third, fourth = lines(server, folder.name)
    assert first == {
        "file": f"{folder.name}/data",
        "record": 0,
        "offset": 0,
        "size": len(stored[0]),
        "features": {
            "big": [2**63 - 1, -(2**63)],
            "floats": [0.1, "NaN", "-Infinity"],
            "strings": ['a\n"values":"', {"b64": "/w=="}],
            "empty": [],
            "no_kind": None,
        },
    }
    assert (second["record"], second["offset"]) == (1, len(stored[0]) + 16)
    assert second["sequence_features"] == {"steps": [[1, 2], None]}
    assert base64.b64decode(third["bytes"]["b64"]) == stored[2]
    assert fourth["bytes"] == "text"


@pytest.mark.parametrize("counted", [False, True])
def test_skip_and_limit_run_across_files(server, folder, client, counted):
    write_ids(folder, [5, 0, 900, 7], padding=300)
    client.files(folder.name, count=counted)
    for skip, limit in [(0, 1), (4, 2), (5, 900), (3, 10**9), (905, 3), (912, 1), (10**15, 1)]:
        found = lines(server, folder.name, skip=skip, limit=limit)
        assert ids(found) == list(range(912)[skip : skip + limit])
    by_default = server.http.get("/v1/records", params={"file_pattern": folder.name})
    assert ids(map(json.loads, by_default.text.splitlines())) == list(range(10))


def test_damage_is_the_status_or_the_last_line(server, folder):
    write_ids(folder, [3, 3])
    flip_bit(folder / "part-00001", 14)
    assert ids(lines(server, folder.name, limit=3)) == [0, 1, 2]
    *sound, last = lines(server, folder.name)
    assert ids(sound) == [0, 1, 2]
    assert (last["error"]["code"], last["error"]["offset"]) == ("data_loss", 0)
    server.error(422, "/v1/records", file_pattern=folder.name, skip=3)


def test_split_and_where_page_through_the_chosen_records(server, client, folder):
    write_ids(folder, [5, 0, 900, 95], "GZIP", padding=300)
    options = {"split": "[90%:]+[3:600]+[700:702]"}
    chosen = [*range(900, 1000), *range(3, 600), 700, 701]
    for more, expected in (
        ({}, chosen),
        ({"where": "id % 3 == 1"}, [n for n in chosen if n % 3 == 1]),
    ):
        for skip, limit in [(0, 1), (99, 5), (30, 10**9), (698, 3), (699, 1)]:
            found = lines(server, folder.name, skip=skip, limit=limit, **options, **more)
            assert ids(found) == expected[skip : skip + limit]
        listing = client.files(folder.name, count=True, **options, **more)
        ends = [0, 5, 5, 905, 1000]
        assert [file["records"] for file in listing["files"]] == [
            sum(start <= n < stop for n in expected) for start, stop in pairwise(ends)
        ]
    for path, more in ("/v1/records", {}), ("/v1/files", {"count": True}):
        for option, nothing in ("split", "[5:5]"), ("where", "id < 0"):
            error = server.error(400, path, file_pattern=folder.name, **more, **{option: nothing})
            assert error["option"] == option


def test_skipping_gives_each_fault_a_line_and_a_place(server, folder):
    write_ids(folder, [3, 3, 3])
    flip_bit(folder / "part-00000", 14)  # one record
    (cut := folder / "part-00001").write_bytes(cut.read_bytes()[:-3])
    write_records(folder / "part-00003", [example(id=[9, 9]), example(id=[10])])

    def shown(**options):
        return [
            (line["file"][-1], line["record"]) if "error" in line else line["features"]["id"][0]
            for line in lines(server, folder.name, on_error="skip", **{"limit": 20} | options)
        ]

    everything = [("0", 0), 1, 2, 3, 4, ("1", 2), 6, 7, 8, 9, 10]
    assert shown() == everything
    for skip in range(12):
        assert shown(skip=skip, limit=2) == everything[skip : skip + 2]
    assert shown(split="[1:5]+[6:7]") == [1, 2, 3, 4, 6]
    assert shown(where="id % 2 == 0") == [("0", 0), 2, 4, ("1", 2), 6, 8, ("3", 0), 10]
    sound, last = lines(server, folder.name, split="[8:]", where="id % 2 == 0")
    assert (ids([sound]), last.keys(), last["error"]["feature"]) == ([8], {"error"}, "id")


def test_warnings_are_in_every_answer(server, folder):
    write_records(folder / "a-00000-of-00002", [example(id=[0]), example(id=[1])])
    first, second = lines(server, folder.name)
    assert (ids([first, second]), "warnings" in second) == ([0, 1], False)
    assert [warning["code"] for warning in first["warnings"]] == ["missing_shards"]
    for path in "/v1/files", "/v1/schema":
        answer = server.http.get(path, params={"file_pattern": folder.name}).json()
        assert answer["warnings"] == first["warnings"]


def test_bad_requests(server, folder):
    assert server.error(400, "/v1/records", file_pattern=".", limit=0)["option"] == "limit"
    server.error(404, "/v1/records", file_pattern=folder.name)
    server.error(403, "/v1/records", file_pattern="../*")


def test_a_folder_lists_names_that_open_as_they_are(server, folder):
    names = ["a,b", "c[0]*", os.fsdecode(b"d\xff")]
    for index, name in enumerate([*names, "sub/inner", "_SUCCESS", ".hidden"]):
        write_records(folder / name, [example(id=[index])])
    (folder / "broken").symlink_to("nowhere")
    try:
        listing = server.http.get("/v1/folder", params={"path": f"{folder.name}/"}).json()
    finally:
        (folder / "broken").unlink()
    assert (listing["folders"], listing["complete"]) == ([f"{folder.name}/sub"], True)
    assert listing["unreadable"] == [f"'{folder.name}/broken' is a broken symbolic link"]
    assert [file["path"] for file in listing["files"]] == [f"{folder.name}/{n}" for n in names]
    for index, file in enumerate(listing["files"]):
        [record] = lines(server, [file["path"]])
        assert (record["file"], record["features"]["id"]) == (file["path"], [index])


def test_a_long_listing_says_that_it_is_cut(server, folder):
    for index in range(10_000):
        (folder / str(index)).touch()
    listing = server.http.get("/v1/folder", params={"path": folder.name}).json()
    assert (len(listing["files"]), listing["complete"]) == (10_000, True)
    (folder / "one more").touch()
    listing = server.http.get("/v1/folder", params={"path": folder.name}).json()
    assert (len(listing["files"]), listing["complete"]) == (10_000, False)


@pytest.mark.parametrize(("path", "status"), [("..", 403), ("absent", 404), ("a\0", 400), (7, 400)])
def test_a_folder_must_be_one_under_root(server, path, status):
    error_of(server.http.post("/v1/folder", json={"path": path}), status)
