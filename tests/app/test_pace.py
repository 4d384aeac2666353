"""A client's reports of how fast its loop takes a stream."""

import time

import pytest

from tests.support.http import eventually
from tests.support.records import write_ids


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_a_loop_reports_what_it_has_taken_and_not_what_was_sent(server, client, folder, transport):
    def described():
        streams = server.http.get("/v1/streams").json()
        return [
            each for each in streams["open"] + streams["ended"] if each["source"] == folder.name
        ]

    write_ids(folder, [100])
    options = {"features": ["id"], "batch_size": 10, "num_epochs": 1, "transport": transport}
    with client.stream(folder.name, **options) as stream:
        batches, began = iter(stream), time.monotonic()
        next(batches)
        assert eventually(described)[0]["taken"] is None
        time.sleep(1.05)
        next(batches)
        seconds = time.monotonic() - began
        taken = eventually(lambda: described()[0]["taken"])
    assert taken["records"] == 20 and 10 / seconds <= taken["rate"] <= 10 / 1.05


def test_a_report_with_an_unknown_key_is_ignored_and_a_wrong_one_refused(server):
    report = {"key": "elsewhere", "records": 1, "rate": 1}
    assert server.http.post("/v1/pace", json=report).json()["pause_seconds"] >= 1
    assert server.error(400, "/v1/pace", **report | {"rate": "NaN"})["option"] == "rate"
