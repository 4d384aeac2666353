"""Whatever is asked, the server's peak stays within --memory-limit and the stated 500 MB."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.machine import IS_FREE_THREADED
from tests.support.http import FreshServer, error_of, eventually, stalled
from tests.support.metrics import scrape
from tests.support.records import example, write_records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LIMIT = 512 * MIB
FILLED = {"features": {"a": {"dtype": "float32", "shape": [1_000_000], "default": 0.123456}}}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    root = tmp_path_factory.mktemp("limited")
    write_records(root / "empty", [b""] * 100)
    with FreshServer(root, "--memory-limit", LIMIT, "--max-batch-bytes", "450MiB") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def capped(limited):
    """Checks the peak of resident memory during the test, and that all is given back after it."""
    process = Path(f"/proc/{limited.process.pid}")
    (process / "clear_refs").write_text("5")
    yield limited
    peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024
    room = 2**30 if IS_FREE_THREADED else 500_000_000  # as documented
    assert peak < LIMIT + room
    eventually(lambda: reserved(limited) == 0)


def reserved(server):
    return scrape(server.url)["memory_reserved_bytes"]


def stall(server, stack, path, body):
    """Sends a request and reads no more than its status."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.sendall((head + text).encode())
    return int(connection.recv(12)[9:])


def test_stalled_readers_of_large_batches(capped):
    options = FILLED | {"file_pattern": "empty", "batch_size": 57, "format": "safetensors"}
    with ExitStack() as stack:
        statuses = [stall(capped, stack, "/v1/batches", options) for _ in range(4)]
        assert (statuses[0], statuses[-1]) == (200, 429)
        stalled(capped.open_streams)
        assert reserved(capped) >= statuses.count(200) * 228_000_000


def test_stalled_readers_of_an_op(capped):
    with ExitStack() as stack:
        body = {"serialized": [""] * 12, "options": FILLED}
        assert [stall(capped, stack, "/v1/parse", body) for _ in range(4)] == [200, 200, 200, 429]


def test_parsing_that_defaults_fill(capped):
    error = capped.error(429, "/v1/parse", serialized=[""] * 100, options=FILLED)
    assert "--memory-limit" in error["message"] and "file_buffer_size" not in error["message"]


def test_shuffling_millions_of_small_values(capped):
    def shuffle(item):
        body = b'{"value": [%b%b]}' % ((item + b",") * (30_000_000 // (len(item) + 1)), item)
        return capped.http.post("/v1/shuffle", content=body)

    assert "lists and objects" in error_of(shuffle(b"[]"), 413)["message"]
    error_of(shuffle(b"1"), 429)
    error_of(shuffle(b'"ab"'), 429)


def test_many_large_bodies_at_once(capped):
    body = b'{"value": [1]}'.ljust(30_000_000)

    def send(_):
        return capped.http.post("/v1/shuffle", content=body).status_code

    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(send, range(32))) <= {200, 429}
    assert send(0) == 200


def test_millions_of_float16_values_as_json(capped):
    values = np.random.default_rng(0).standard_normal((4, 1_000_000)).astype(np.float16)
    write_records(capped.root / "half", [example(x=[row.tobytes()]) for row in values])
    features = {"x": {"dtype": "string", "decode": {"raw": "float16"}}}
    batch, _ = capped.messages(file_pattern="half", features=features, num_epochs=1, shuffle=False)
    assert np.array_equal(np.array(batch["features"]["x"]["values"], np.float16), values)


def test_a_named_streams_batch_that_cannot_be_rendered_is_not_lost(capped):
    options = FILLED | {"name": "q", "file_pattern": "empty", "batch_size": 35, "max_batches": 1}
    assert capped.http.post("/v1/streams", json=options).status_code == 201
    error_of(capped.http.post("/v1/streams/q/next"), 429)
    with capped.socket() as connection:
        connection.send('{"stream": "q"}')
        assert json.loads(connection.recv(60))["error"]["code"] == "resource_exhausted"
    assert len(capped.http.post("/v1/streams/q/next?format=safetensors").content) > 140_000_000
    capped.http.delete("/v1/streams/q")


def test_a_snapshot_of_large_batches(capped):
    options = FILLED | {"file_pattern": "empty", "batch_size": 70, "max_batches": 1}
    capped.http.post("/v1/snapshots", json={"name": "s", "options": options})
    error = eventually(lambda: capped.http.get("/v1/snapshots/s").json().get("error"))
    assert error["code"] == "resource_exhausted"


def test_unfinished_websocket_messages(capped):
    header = b"\x82\xff" + (30_000_000).to_bytes(8) + bytes(4)
    with ExitStack() as stack:
        sockets = [stack.enter_context(capped.socket(close_timeout=0)) for _ in range(6)]
        for connection in sockets:
            with suppress(OSError):
                connection.socket.sendall(header + bytes(29_000_000))
        eventually(lambda: any(connection.close_code for connection in sockets))
        assert sockets[0].close_code is None
