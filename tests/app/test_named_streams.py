import json
import random
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import recordfeed
from tests.support.http import Server, error_of, eventually, ids_in
from tests.support.records import flip_bit, write_ids


@pytest.fixture
def make(server, folder):
    def make(records=6, **more):
        write_ids(folder, [records])
        options = {
            "name": uuid.uuid4().hex,
            "file_pattern": folder.name,
            "features": {"id": "int64"},
        }
        options |= {"batch_size": 2, "num_epochs": 1, "shuffle": False} | more
        assert server.http.post("/v1/streams", json=options).status_code == 201
        return f"/v1/streams/{options['name']}", options

    return make


def test_making_one_again(server, make):
    path, options = make()
    respelled = options | {"batch_size": {"i": "2"}, "features": {"id": {"dtype": "DT_INT64"}}}
    respelled |= {"lease_seconds": 300, "file_shuffle_shift_ratio": 0}
    assert server.http.post("/v1/streams", json=respelled).status_code == 200
    server.error(409, "/v1/streams", **options | {"batch_size": 3})
    assert "takes no rank" in server.error(400, "/v1/streams", **options | {"rank": 0})["message"]
    server.error(400, "/v1/streams", **options | {"name": "../x"})
    assert options["name"] in [s["name"] for s in server.http.get("/v1/streams").json()["streams"]]
    assert server.http.delete(path).status_code == 204
    error_of(server.http.post(f"{path}/next"), 404)
    assert (
        server.http.post("/v1/streams", json=options | {"name": None}).json()["state"] == "running"
    )


def test_each_batch_goes_to_one_caller(server, make):
    path, _ = make(400)

    def consume(_):
        batches = []
        while (response := server.http.post(f"{path}/next")).status_code == 200:
            batches.append(response.json())
        assert response.status_code == 204
        return ids_in(batches)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for ids in pool.map(consume, range(4)) for n in ids) == list(range(400))
    status = server.http.get(path).json()
    assert (status["state"], status["batches"], status["records"]) == ("finished", 200, 400)


def test_leases(server, make):
    path, options = make(lease_seconds=4)

    def ask(consumer, **ack):
        return server.http.post(f"{path}/next", params={"consumer": consumer, **ack})

    assert [ask(who).json()["index"] for who in "aab"] == [0, 0, 1]
    error_of(ask("b", ack=7), 400)
    assert [ask("b", ack=1).json()["index"] for _ in range(2)] == [2, 2]
    waiting = ask("b", ack=2)
    assert error_of(waiting, 503)["code"] == "unavailable" and waiting.headers["retry-after"]
    status = server.http.get(path).json()
    assert status["outstanding"] == 1
    del options["name"], options["lease_seconds"]
    assert ids_in(server.messages(cursor=status["cursor"], **options))[0] == 0
    assert eventually(lambda: ask("b").json().get("type")) and ask("b").json()["index"] == 0
    assert ask("b", ack=0).status_code == 204
    assert ids_in(server.messages(cursor=server.http.get(path).json()["cursor"], **options)) == []


def test_what_a_websocket_leaves_unacknowledged_is_handed_out_again(server, client, make):
    path, options = make(10)
    with server.socket() as connection:
        connection.send(json.dumps({"stream": options["name"], "window": 3}))
        assert [json.loads(connection.recv(10))["index"] for _ in range(3)] == [0, 1, 2]
        connection.send('{"ack": 1}')
        assert [json.loads(connection.recv(10))["index"] for _ in range(2)] == [3, 4]
    eventually(lambda: server.http.get(path).json()["outstanding"] == 0)
    assert [batch.index for batch in client.queue(options["name"], transport="ws")] == [2, 3, 4]


def test_a_failure_reaches_every_consumer_after_the_sound_batches(server, client, folder):
    write_ids(folder, [10])
    flip_bit(folder / "part-00000", -6)
    options = {"file_pattern": folder.name, "batch_size": 4, "shuffle": False}
    queue, indexes = client.queue(folder.name, **options), []
    for consumer in (queue, client.queue(folder.name, transport="ws")):
        with pytest.raises(recordfeed.Error, match="data_loss"):
            indexes.extend(batch.index for batch in consumer)
    assert indexes == [0, 1] and queue.status()["state"] == "failed"


CONSUMER = """
import os, sys, time, recordfeed
url, name, transport, output = sys.argv[1:]
descriptor = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for batch in recordfeed.Client(url).queue(name, transport=transport):
    time.sleep(0.02)
    os.write(descriptor, b"%d %d\\n" % tuple(batch["id"]))
"""


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_consumers_that_are_killed_at_random_lose_no_batch(server, make, tmp_path, transport):
    _, options = make(600, lease_seconds=1)
    output, moments = tmp_path / "done", random.Random(0)
    output.touch()
    command = [sys.executable, "-c", CONSUMER, server.url, options["name"], transport, output]
    consumers, kills = [subprocess.Popen(command) for _ in range(3)], 0
    for target in sorted(moments.sample(range(20, 400), 8)):
        eventually(lambda target=target: len(output.read_text().split()) >= target, 60)
        victim = consumers.pop(0)
        kills += victim.poll() is None
        victim.kill()
        victim.wait()
        consumers.append(subprocess.Popen(command))
    assert [consumer.wait(60) for consumer in consumers] == [0, 0, 0] and kills == 8
    assert set(map(int, output.read_text().split())) == set(range(600))


def test_an_idle_stream_expires_and_a_client_does_not_make_it_again(tmp_path):
    write_ids(tmp_path, [100])
    with Server(tmp_path, "--stream-idle-seconds", 1) as server:
        batches = iter(recordfeed.Client(server.url).queue("q", file_pattern=".", batch_size=1))
        for _ in range(6):
            next(batches)
            time.sleep(0.25)
        eventually(lambda: server.http.get("/v1/streams").json() == {"streams": [], "open": []})
        with pytest.raises(recordfeed.Error, match="not_found"):
            next(batches)
