"""The application under hosts other than `recordfeed serve`, which offer it nothing but ASGI."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

import recordfeed
from tests.support.asgi import in_process
from tests.support.http import error_of, eventually, ids_in, stalled
from tests.support.records import flip_bit, write_ids

OPTIONS = {"features": {"id": "int64", "pad": "string"}, "batch_size": 50, "num_epochs": 1}
TOKEN = "a-secret-for-this-test"


@pytest.fixture(scope="module")
def data(server):
    """Its batches are larger than the slices in which they are handed to a host."""
    write_ids(server.root / "hosted", [120, 80], padding=3000)
    return "hosted"


@pytest.fixture(scope="module")
def stock(server, tmp_path_factory):
    """As behind a proxy that takes the prefix /feed off."""
    log = tmp_path_factory.mktemp("stock") / "log"
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "recordfeed_server.application:Application",
    ]
    env = os.environ | {"RECORDFEED_ROOT": str(server.root), "RECORDFEED_TOKEN": TOKEN}
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        command += ["--fd", str(listener.fileno()), "--root-path", "/feed", "--no-access-log"]
        process = subprocess.Popen(command, env=env, stderr=output, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
            yield SimpleNamespace(url=url, http=http, client=recordfeed.Client(url, TOKEN))
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text()


def requests_for(data):
    options = OPTIONS | {"file_pattern": data}
    return [
        ("/v1/batches", options),
        ("/v1/batches", options | {"format": "safetensors"}),
        ("/v1/batches", options | {"features": {"absent": "int64"}}),
        ("/v1/records", {"file_pattern": data, "limit": 3}),
        ("/v1/shuffle", {"value": list(range(100_000)), "options": {"seed": 1}}),
    ]


def answer_of(response):
    return response.status_code, response.headers["content-type"], response.content


async def test_without_a_lifespan_the_answers_are_the_same(server, data):
    async with in_process(server.root) as http:
        for path, body in requests_for(data):
            expected = answer_of(server.http.post(path, json=body))
            assert answer_of(await http.post(path, json=body)) == expected
        assert (await http.get("/readyz")).status_code == 200


async def test_without_a_lifespan_a_snapshot_is_written(tmp_path):
    write_ids(tmp_path / "root", [5])
    options = {"file_pattern": ".", "features": ["id"], "num_epochs": 1, "shuffle": False}
    async with in_process(tmp_path / "root", state_dir=str(tmp_path / "state")) as http:
        await http.post("/v1/snapshots", json={"name": "s", "options": options})
        while (await http.get("/v1/snapshots/s")).json()["state"] == "writing":
            pass
        answer = await http.get("/v1/batches?snapshot=s&num_epochs=1")
    assert ids_in(list(map(json.loads, answer.iter_lines()))) == [0, 1, 2, 3, 4]


async def test_a_host_that_listens_beyond_loopback_needs_a_token_or_no_auth(server, data):
    path, forged = f"/v1/files?file_pattern={data}", {"Host": "localhost"}
    async with in_process(server.root, "http://192.0.2.1:8000") as http:
        assert "RECORDFEED_TOKEN" in error_of(await http.get(path, headers=forged), 403)["message"]
    async with in_process(server.root, "http://192.0.2.1:8000", no_auth=True) as http:
        assert (await http.get(path)).status_code == 200


def test_under_stock_uvicorn_the_answers_are_the_same(server, stock, data):
    for path, body in requests_for(data):
        expected = answer_of(server.http.post(path, json=body))
        assert answer_of(stock.http.post(path, json=body)) == expected


def test_under_a_prefix_the_same_routes_are_public(stock):
    for path, status in (("/readyz", 200), ("/docs", 200), ("/v1/streams", 401)):
        eventually(
            lambda p=path, s=status: httpx.get(stock.url + p, trust_env=False).status_code == s
        )


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_under_stock_uvicorn_streams_stall_fail_and_are_shared(stock, data, folder, transport):
    def open_streams():
        return stock.http.get("/v1/streams").json()["open"]

    batches = iter(stock.client.stream(data, batch_size=200, transport=transport))
    next(batches)
    assert stalled(open_streams)[0] < 100
    batches.close()
    eventually(lambda: not open_streams())

    queue = stock.client.queue(transport, file_pattern=data, transport=transport, **OPTIONS)
    assert sorted(n for batch in queue for n in batch["id"]) == list(range(200))

    write_ids(folder, [100])
    flip_bit(folder / "part-00000", -6)
    batches = iter(stock.client.stream(folder.name, shuffle=False, transport=transport))
    assert next(batches).size == 32
    with pytest.raises(recordfeed.Error, match="data_loss"):
        list(batches)
