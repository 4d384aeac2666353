import json
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.support.http import FreshServer, error_of, eventually, stalled
from tests.support.network import require
from tests.support.records import write_ids

ENDLESS = {"file_pattern": ".", "file_buffer_size": 10}


@pytest.fixture
def root(tmp_path):
    write_ids(tmp_path, [200], padding=1000)
    return tmp_path


def http_messages(server, stack):
    response = stack.enter_context(server.http.stream("POST", "/v1/batches", json=ENDLESS))
    return map(json.loads, response.iter_lines())


def socket_messages(server, stack, **options):
    socket = stack.enter_context(server.socket(close_timeout=0))
    socket.send(json.dumps(ENDLESS | options))
    return map(json.loads, socket)


def last_of(messages):
    return next(message for message in messages if message["type"] != "batch")


def stall_two_readers(server, stack):
    for messages in (http_messages(server, stack), socket_messages(server, stack)):
        stack.callback(lambda kept: None, messages)  # or collecting it would hang up
        next(messages)
    stalled(server.open_streams)


def assert_an_orderly_exit(server, streams):
    assert server.process.wait(10) == 0
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    reasons = [line["reason"] for line in lines if line.get("event") == "ended"]
    assert reasons == ["unavailable"] * streams


def test_streams_are_told_to_resume_and_stalled_readers_do_not_keep_it_from_exiting(root):
    with FreshServer(root, "--log-format", "json") as server, ExitStack() as stack:
        streams = [http_messages(server, stack), socket_messages(server, stack)]
        streams.append(socket_messages(server, stack, window=1))
        for messages in streams:
            assert next(messages)["type"] == "batch"
        stall_two_readers(server, stack)
        server.process.terminate()
        eventually(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.get("/healthz").status_code == 200
        assert error_of(server.http.post("/v1/batches", json=ENDLESS), 503)["code"] == "unavailable"
        for messages in streams[:2]:
            assert last_of(messages)["error"]["code"] == "unavailable"
        assert_an_orderly_exit(server, 5)


def test_a_second_ctrl_c_hurries_the_shutdown_quietly(root):
    with FreshServer(root) as server, ExitStack() as stack:
        stall_two_readers(server, stack)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "shutting down" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 130
        assert all(" INFO " in line for line in server.log().splitlines())


def test_the_same_as_process_one(root):
    require("unshare")
    prefix = ["unshare", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("a PID namespace needs root")
    with FreshServer(root, "--log-format", "json", prefix=prefix) as server, ExitStack() as stack:
        stall_two_readers(server, stack)
        psutil.Process(server.process.pid).children()[0].terminate()
        assert_an_orderly_exit(server, 2)
