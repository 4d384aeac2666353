"""However a stream ends, its memory is free at once.

The cycle collector counts objects, not bytes, so it may come gigabytes too late. Here it is off.
"""

import gc
import json
import socket
import struct
import threading
import tracemalloc
from contextlib import closing
from gc import collect
from http.client import HTTPConnection
from itertools import islice

import httpx
import pytest
from websockets.frames import Frame, Opcode

import recordfeed
from recordfeed_server.server import Server
from recordfeed_server.settings import Settings
from tests.support.http import eventually, stalled
from tests.support.records import flip_bit, write_ids

OPTIONS = {"file_pattern": "good", "batch_size": 100, "features": {"id": "int64", "pad": "string"}}
LESS_THAN_A_BATCH = 1_000_000


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    root = tmp_path_factory.mktemp("freed")
    for name in ("good", "damaged"):
        write_ids(root / name, [300] * 4, padding=8000)
    flip_bit(root / "damaged" / "part-00003", 7_000_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "collect", lambda: 0)
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr("recordfeed_server.server.keep_freed_memory", lambda: None)
        server = Server(Settings(root=str(root), port=0))
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            eventually(server.ready.is_set, 120)
            yield server.url
        finally:
            server.should_exit = True
            thread.join()


def assert_all_is_freed(work):
    work()  # for imports and caches
    gc.disable()
    tracemalloc.start()
    try:
        work()
        assert tracemalloc.get_traced_memory()[1] > 4 * LESS_THAN_A_BATCH
        eventually(lambda: tracemalloc.get_traced_memory()[0] < LESS_THAN_A_BATCH)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("transport", ["http", "ws"])
@pytest.mark.parametrize("options", [{}, {"max_batches": 2}, {"world_size": 2}], ids=json.dumps)
def test_a_stream_that_ends_early(url, transport, options):
    def work():
        stream = recordfeed.Client(url).stream(**OPTIONS, **options, transport=transport)
        with closing(iter(stream)) as batches:
            assert len(list(islice(batches, 3))) == options.get("max_batches", 3)

    assert_all_is_freed(work)


@pytest.mark.parametrize("transport", ["http", "ws"])
@pytest.mark.parametrize(
    "options",
    [{"file_pattern": "damaged", "shuffle": False}, {"features": {"absent": "int64"}}],
    ids=["damaged", "unparsable"],
)
def test_a_stream_that_fails(url, transport, options):
    def work():
        stream = recordfeed.Client(url).stream(**OPTIONS | options, transport=transport)
        with pytest.raises(recordfeed.Error, match="record"):
            sum(1 for _ in stream)

    assert_all_is_freed(work)


def test_a_named_stream_that_is_deleted(url):
    def work():
        with httpx.Client(base_url=url, trust_env=False) as http:
            http.post("/v1/streams", json=OPTIONS | {"name": "queue"}).raise_for_status()
            with http.stream("POST", "/v1/streams/queue/next") as response:
                assert sum(map(len, response.iter_raw())) > LESS_THAN_A_BATCH
            http.delete("/v1/streams/queue").raise_for_status()

    assert_all_is_freed(work)


@pytest.mark.parametrize("tail", [b"{", b'{"no_such_option": 1}'])
def test_a_large_request_that_is_refused(url, tail):
    def work():
        pieces = (piece for piece in [b" " * 100_000] * 50 + [tail])
        assert httpx.post(f"{url}/v1/batches", content=pieces, trust_env=False).status_code == 400

    assert_all_is_freed(work)


def test_a_connection_that_is_reset_between_requests(url):
    def connections():
        collect()  # they are small, so cycles do no harm
        return [each for each in gc.get_objects() if type(each).__name__ == "BoundedProtocol"]

    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/healthz")
        assert connection.getresponse().read() and connections()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    eventually(lambda: not connections())


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_a_client_that_hangs_up_while_its_socket_is_full(url, transport):
    def open_streams():
        return httpx.get(f"{url}/v1/streams", trust_env=False).json()["open"]

    body = json.dumps(OPTIONS | {"format": "safetensors"})
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        if transport == "http":
            connection.request("POST", "/v1/batches", body)
        else:
            upgrade = {
                "Connection": "Upgrade",
                "Upgrade": "websocket",
                "Sec-WebSocket-Version": "13",
                "Sec-WebSocket-Key": "A" * 22 + "==",
            }
            connection.request("GET", "/v1/batches", headers=upgrade)
            assert connection.getresponse().status == 101
            connection.send(Frame(Opcode.TEXT, body.encode()).serialize(mask=True))
        stalled(open_streams)
        connection.sock.shutdown(socket.SHUT_WR)
        eventually(lambda: not open_streams())
