import base64
import json
import os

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
