"""Each limit from both sides, on servers whose memory is capped by the operating system."""

import gzip
import json
import resource
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

import recordfeed
from recordfeed_engine.core.limits import Limits
from tests.support.http import Server, error_of, eventually
from tests.support.records import example, frame, header_declaring, write_ids, write_records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

SMALL = {
    "max_body_bytes": 5000,
    "max_header_bytes": 2000,
    "max_json_depth": 8,
    "max_record_bytes": 100_000,
    "max_batch_size": 100,
    "max_batch_bytes": 400_000,
    "max_tensor_bytes": 80_000,
    "max_features": 5,
    "max_files": 4,
    "max_inflation": 50,
    "max_streams": 3,
    "max_open_files": 2,
}


def cap_memory(server, more=400 << 20):
    """A refusal that came after its allocation would now be a MemoryError instead."""
    most = psutil.Process(server.process.pid).memory_info().data + more
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, most))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with Server(tmp_path_factory.mktemp("small"), *flags) as server:
        cap_memory(server)
        write_ids(server.root / "ids", [200])
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("default"), "--max-open-files", 2) as server:
        cap_memory(server)
        write_ids(server.root / "ids", [200])
        yield server


def refused(response, limit):
    error = error_of(response, 413)
    assert error["limit"] == limit and "--" + limit.replace("_", "-") in error["message"]
    return True


def both_sides(send, limit, most=None):
    most = most or SMALL[limit]
    assert send(most).status_code == 200
    assert refused(send(most + 1), limit)


def stream(server, **options):
    return server.http.post("/v1/batches", json={"file_pattern": "ids", "max_batches": 1} | options)


def test_every_limit_is_tested_here_or_named():
    elsewhere = {"memory_limit", "stream_idle_seconds", "max_image_pixels"}
    elsewhere |= {"data_cache", "data_cache_bytes"}
    assert Limits.model_fields.keys() - SMALL.keys() == elsewhere


def test_body(small):
    def body(size):
        return b'{"value": [1]}'.ljust(size)

    both_sides(lambda size: small.http.post("/v1/shuffle", content=body(size)), "max_body_bytes")
    both_sides(
        lambda size: small.http.post("/v1/shuffle", content=iter([body(size)])), "max_body_bytes"
    )
    for transport in ("http", "ws"):
        with pytest.raises(recordfeed.Error, match="too_large"):
            next(iter(recordfeed.Client(small.url).stream("x" * 6000, transport=transport)))


def raw_exchange(server, request):
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.sendall(request)
        return connection.recv(10_000)


def test_a_declared_or_unfinished_excess_is_refused_without_waiting_for_it(small):
    declared = b"POST /v1/parse HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
    for request in (declared, b"GET / HTTP/1.1\r\nX: " + b"x" * 9000):
        assert raw_exchange(small, request).startswith(b"HTTP/1.1 413")
    assert b'"invalid_argument"' in raw_exchange(small, b"\0junk\r\n\r\n")


def test_headers(small):
    for size, status in ((2000, b"200"), (2001, b"413")):
        filler = b"x" * (size - len("/healthzx"))
        assert (
            raw_exchange(small, b"GET /healthz HTTP/1.1\r\nx: %b\r\n\r\n" % filler)[9:12] == status
        )


def test_json_depth(small):
    def nested(depth):
        return small.http.post(
            "/v1/shuffle", content='{"value": %s}' % ("[" * (depth - 1) + "]" * (depth - 1))
        )

    both_sides(nested, "max_json_depth")
    assert refused(nested(2400), "max_json_depth")


@pytest.mark.parametrize("compression", ["", "ZLIB"])
def test_record_size(small, compression):
    def of_size(size):
        write_records(small.root / "large", [bytes(size)], compression)
        return stream(small, file_pattern="large", batch_size=1, on_error="skip")

    both_sides(of_size, "max_record_bytes")


def test_batch_size(small):
    both_sides(lambda size: stream(small, batch_size=size), "max_batch_size")
    options = {"features": {"a": {"dtype": "int64", "default": 0}}}
    both_sides(
        lambda n: small.http.post("/v1/parse", json={"serialized": [""] * n, "options": options}),
        "max_batch_size",
    )


def test_batch_bytes_before_and_after_parsing(small):
    write_records(small.root / "wide", [bytes(50_000)] * 20)
    both_sides(
        lambda size: stream(small, file_pattern="wide", batch_size=size), "max_batch_bytes", 8
    )
    padded = {"id": {"dtype": "int64", "kind": "padded", "length": 4999}}
    both_sides(lambda size: stream(small, features=padded, batch_size=size), "max_batch_bytes", 10)


def test_declared_tensors_and_shapes(small):
    def tensor(size):
        proto = {"dtype": "DT_INT64", "tensorShape": {"dim": [{"size": size}]}}
        return small.http.post("/v1/shuffle", json={"value": {"tensor": proto}})

    def shape(size):
        return stream(
            small,
            batch_size=1,
            features={"a": {"dtype": "int64", "kind": "ragged", "shape": [size]}},
        )

    both_sides(tensor, "max_tensor_bytes", 10_000)
    both_sides(shape, "max_tensor_bytes", 10_000)


def test_feature_count(small):
    spec = {"dtype": "int64", "key": "id"}
    both_sides(lambda n: stream(small, features={str(i): spec for i in range(n)}), "max_features")


def test_files_matched(small):
    def of_count(count):
        write_ids(small.root / "many", [20] * count)
        return stream(small, file_pattern="many")

    both_sides(of_count, "max_files")
    assert refused(stream(small, file_pattern="d@999999999"), "max_files")


def test_inflation(small):
    def of_ratio(ratio):
        plain = frame(bytes(80_000 - 16)) * ratio
        (small.root / "bomb").write_bytes(gzip.compress(plain).ljust(80_000, b"\0"))
        return small.http.get("/v1/files?file_pattern=bomb&count=true")

    both_sides(of_ratio, "max_inflation")


def test_open_streams(small):
    eventually(lambda: not small.open_streams())
    with ExitStack() as held:
        for _ in range(3):
            endless = held.enter_context(small.http.stream("GET", "/v1/batches?file_pattern=ids"))
            assert endless.status_code == 200
        assert "--max-streams" in error_of(stream(small), 429)["message"]
    eventually(lambda: stream(small).status_code == 200)


def test_open_files_are_waited_for(default):
    write_ids(default.root / "many", [3] * 600)
    process = psutil.Process(default.process.pid)
    before = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (process.num_fds() + 5, before[1]))
    assert len(default.ids(file_pattern="many", file_parallelism=256)) == 1800
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, before)


HUGE = {"dim": [{"size": 1 << 40}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/shuffle", {"value": {"tensor": {"dtype": "DT_STRING", "tensorShape": HUGE}}}),
        ("/v1/shuffle", {"value": {"dtype": "int64", "tensor_shape": [1 << 40, 0], "values": []}}),
        (
            "/v1/shuffle",
            {
                "value": {
                    "tensor": {
                        "dtype": "DT_STRING",
                        "tensorShape": {"dim": [{"size": 1 << 20}]},
                        "stringVal": ["QUFB" * 9999],
                    }
                }
            },
        ),
        ("/v1/batches", {"batch_size": 1 << 40}),
        ("/v1/batches", {"features": {"a": {"dtype": "int64", "shape": [1 << 20, 1 << 20]}}}),
        (
            "/v1/batches",
            {"features": {"a": {"dtype": "int64", "kind": "padded", "length": 1 << 40}}},
        ),
        (
            "/v1/batches",
            {
                "features": {
                    str(n): {"dtype": "int64", "shape": [1 << 22], "default": 1} for n in range(99)
                }
            },
        ),
        (
            "/v1/batches",
            {"batch_size": 200, "features": {"a": {"dtype": "int64", "shape": [1 << 22]}}},
        ),
        (
            "/v1/batches",
            {"batch_size": 200, "features": {"a": {"dtype": "string", "default": "x" * 9_000_000}}},
        ),
        ("/v1/batches", {"file_pattern": "declared"}),
    ],
)
def test_the_default_limits_refuse_before_allocating(default, path, body):
    with (default.root / "declared").open("wb") as sparse:
        sparse.write(header_declaring(3 << 30))
        sparse.truncate(4 << 30)
    source = {"file_pattern": "ids", "max_batches": 1} if path == "/v1/batches" else {}
    error_of(default.http.post(path, content=json.dumps(source | body)), 413)


def test_a_stream_that_does_not_fit_is_refused_and_the_others_go_on(tmp_path):
    records = [example(id=[n], pad=[bytes(100_000)]) for n in range(1200)]
    write_records(tmp_path / "large", records, "GZIP")  # so that the buffer must hold their bytes
    with Server(tmp_path, "--memory-limit", "100MiB") as server:
        cap_memory(server, 300 << 20)
        options = {"features": {"id": "int64"}, "batch_size": 8}
        neighbour = iter(
            recordfeed.Client(server.url).stream("large", file_buffer_size=50, **options)
        )
        next(neighbour)
        error = server.error(429, file_pattern="large", **options)
        assert error["code"] == "resource_exhausted" and "file_buffer_size" in error["message"]
        assert [next(neighbour).index for _ in range(400)] == list(range(1, 401))
        assert len(server.ids(file_pattern="large", file_buffer_size=100, batch_size=8)) == 1200
