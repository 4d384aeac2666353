"""`size`, `rows` and the refusals of a misleading `len`, through a server."""

import pytest

import recordfeed
from tests.support.records import example, write_records

FEATURES = {"id": "int64", "action": {"dtype": "float32", "kind": "ragged", "shape": [7]}}


@pytest.fixture
def options(folder):
    """Episode n has n steps of 7 values, and a text of 100 n bytes."""
    records = [example(id=[n], action=[0.5] * 7 * n, text=[b"x" * 100 * n]) for n in range(1, 7)]
    write_records(folder / "data", records)
    return {"file_pattern": folder.name, "features": FEATURES, "shuffle": False, "num_epochs": 1}


@pytest.mark.parametrize(
    ("misleading", "meant", "ids"),
    [("len(text) < 200", "size(text) < 200", [1]), ("len(action) > 4", "rows(action) > 4", [5, 6])],
)
def test_a_misleading_len_is_refused_and_its_advice_works(
    server, client, options, misleading, meant, ids
):
    error = server.error(400, **options, where=misleading)
    assert error["option"] == "where" and meant.split()[0] in error["message"]
    for shuffle in False, "global":
        assert sorted(server.ids(**options | {"shuffle": shuffle}, where=meant)) == ids
    assert len(client.stream(**options, where=meant, batch_size=1)) == len(ids)


def test_a_cursor_goes_on_with_a_warning(server, client, options):
    options |= {"where": "len(action) > 7", "batch_size": 2}
    flat = {"id": "int64", "action": {"dtype": "float32", "kind": "ragged"}}
    cursor = server.messages(**options | {"features": flat})[0]["cursor"]
    with pytest.warns(recordfeed.Warning, match="misleading_where.*rows"):
        assert [n for batch in client.stream(**options, cursor=cursor) for n in batch["id"]] == [
            4,
            5,
            6,
        ]


def test_counting_and_looking_only_warn(server, options):
    asked = {"file_pattern": options["file_pattern"], "where": "len(text) < 200"}
    for route, more in ("files", {"count": True}), ("records", {"limit": 1}):
        [warning] = server.http.post(f"/v1/{route}", json=asked | more).json()["warnings"]
        assert warning["code"] == "misleading_where"
