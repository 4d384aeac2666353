import json
import random
import resource
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from subprocess import PIPE
from types import SimpleNamespace

import pytest

import recordfeed
from recordfeed_engine.core.errors import DataLoss, Unavailable
from recordfeed_engine.stream.stream import Stream
from tests.support.asgi import in_process
from tests.support.http import Server, error_of, eventually, ids_in
from tests.support.records import example, flip_bit, write_ids, write_records

QUEUE = {
    "name": "q",
    "file_pattern": ".",
    "features": {"id": "int64"},
    "batch_size": 2,
    "num_epochs": 1,
    "shuffle": False,
}


@pytest.fixture
def make(server, folder):
    def make(records=6, **more):
        write_ids(folder, [records])
        options = QUEUE | {"name": uuid.uuid4().hex, "file_pattern": folder.name} | more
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


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for what a test adds to `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("recordfeed_engine.stream.named.monotonic", lambda: clock.now)
    monkeypatch.setattr("recordfeed_server.routes.streams._PATIENCE_SECONDS", 0)
    return clock


@asynccontextmanager
async def queue_of(root, **more):
    """The named stream `q` in this process, and a function that asks it for a batch."""
    async with in_process(root) as http:
        assert (await http.post("/v1/streams", json=QUEUE | more)).status_code == 201
        yield http, lambda **query: http.post("/v1/streams/q/next", params=query)


async def test_leases(tmp_path, clock):
    write_ids(tmp_path, [6])
    async with queue_of(tmp_path) as (http, ask):

        async def status_and_ids_after_its_cursor():
            status = (await http.get("/v1/streams/q")).json()
            options = QUEUE | {"name": None, "cursor": status["cursor"]}
            lines = (await http.post("/v1/batches", json=options)).iter_lines()
            return status["outstanding"], ids_in(list(map(json.loads, lines)))

        assert [(await ask(consumer=who)).json()["index"] for who in "aab"] == [0, 0, 1]
        error_of(await ask(consumer="b", ack=7), 400)
        assert [(await ask(consumer="b", ack=1)).json()["index"] for _ in range(2)] == [2, 2]
        clock.now = 299
        waiting = await ask(consumer="b", ack=2)
        assert error_of(waiting, 503)["leased"] and waiting.headers["retry-after"]
        assert await status_and_ids_after_its_cursor() == (1, [0, 1, 2, 3, 4, 5])
        clock.now = 300
        assert [(await ask(consumer="b")).json()["index"] for _ in range(2)] == [0, 0]
        assert (await ask(consumer="b", ack=0)).status_code == 204
        assert await status_and_ids_after_its_cursor() == (0, [])


async def test_only_a_stream_that_is_not_used_expires(tmp_path, clock):
    write_ids(tmp_path, [6])
    async with queue_of(tmp_path) as (http, ask):
        for idle, status in ((3600, 200), (3600, 200), (3601, 404)):
            clock.now += idle
            http.engine.named.expire_idle()
            assert (await ask()).status_code == status


def fail_after_each_fetch(monkeypatch, error):
    """So every stream that is opened gives batches once, and then fails."""
    real = Stream.next

    async def next_or_failure(stream):
        if stream.batches and not stream.reason:
            raise error.copy()
        return await real(stream)

    monkeypatch.setattr(Stream, "next", next_or_failure)


@pytest.mark.parametrize("error", [Unavailable("the store is down"), DataLoss("it is damaged")])
async def test_after_a_failure_it_goes_on_with_its_counts(tmp_path, monkeypatch, error):
    records = [example(id=[n] if n % 5 else None) for n in range(100)]
    write_records(tmp_path / "data", records)
    options = {"shuffle": True, "on_error": "skip", "max_batches": 12, "batch_size": 4}
    async with queue_of(tmp_path, **options) as (http, ask):
        lines = (await http.post("/v1/batches", json=QUEUE | options | {"name": None})).iter_lines()
        *expected, end = map(json.loads, lines)
        fail_after_each_fetch(monkeypatch, error)
        batches, failures = [], 0
        while (response := await ask()).status_code != 204:
            if response.status_code == 200:
                batches.append(response.json())
                continue
            failures += 1
            assert response.json()["error"] == error.as_json()
            if isinstance(error, DataLoss):  # that one stays until the stream is created again
                error_of(await ask(), 422)
                again = await http.post("/v1/streams", json=QUEUE | options)
                assert (again.status_code, again.json()["state"]) == (200, "running")
        status = (await http.get("/v1/streams/q")).json()
    assert failures and batches == expected and end["skipped"]
    assert (status["state"], status["skipped"]) == ("finished", end["skipped"])


async def test_it_does_not_go_on_over_a_file_that_was_rewritten(tmp_path, monkeypatch):
    write_ids(tmp_path, [100])
    async with queue_of(tmp_path) as (_, ask):
        fail_after_each_fetch(monkeypatch, Unavailable("the store is down"))
        while (await ask()).status_code == 200:
            pass
        write_records(tmp_path / "part-00000", [example(id=[7], pad=[b""])] * 100)
        assert "changed" in error_of(await ask(), 422)["message"]


def test_each_consumer_is_warned_once(server, make, folder):
    write_records(folder / "more-00000-of-00002", [example(id=[n]) for n in range(20)])
    # A file that is named in full is not refused.
    path, options = make(file_pattern=f"{folder.name}/more-00000-of-00002")

    def codes(**query):
        batch = server.http.post(f"{path}/next", params=query).json()
        return [warning["code"] for warning in batch.get("warnings", [])]

    missing = ["missing_shards"]
    assert codes(consumer="a") == codes(consumer="a") == codes(consumer="b") == missing
    assert codes(consumer="a", ack=0) == [] and codes() == codes() == missing
    with server.socket() as connection:
        connection.send(json.dumps({"stream": options["name"], "format": "safetensors"}))
        first, second = (connection.recv(10) for _ in range(2))
    header = json.loads(first[8 : 8 + int.from_bytes(first[:8], "little")])["__metadata__"]
    assert json.loads(header["warnings"]) == server.http.get(path).json()["warnings"]
    assert b"warnings" not in second


def test_a_snapshot_keeps_its_streams_warnings(server, folder):
    write_records(folder / "data-00000-of-00002", [example(id=[1])])
    options = {
        "file_pattern": f"{folder.name}/data-00000-of-00002",
        "features": ["id"],
        "num_epochs": 1,
    }
    server.http.post("/v1/snapshots", json={"name": folder.name, "options": options})
    path = f"/v1/snapshots/{folder.name}"
    eventually(lambda: server.http.get(path).json()["state"] == "ready")
    assert [each["code"] for each in server.http.get(path).json()["warnings"]] == ["missing_shards"]


@pytest.mark.parametrize(
    ("given", "respelled", "other"),
    [
        ({"where": "id>1"}, {"where": "(id > 1)"}, {"where": "id > 2"}),
        ({"split": "[:50%]"}, {"split": {"s": "[:50%]"}}, {"split": "[:3]"}),
        (
            {"batch_by_length": {"by": "id", "max_tokens": 4}},
            {"batch_by_length": {"max_tokens": 4, "by": "id", "multiple": 1}},
            {"batch_by_length": {"by": "id", "max_tokens": 5}},
        ),
    ],
)
def test_options_that_choose_and_group_count_by_their_meaning(
    server, make, given, respelled, other
):
    _, options = make(features={"id": {"dtype": "int64", "kind": "ragged"}}, **given)
    assert server.http.post("/v1/streams", json=options | respelled).status_code == 200
    server.error(409, "/v1/streams", **options | other)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_it_outlasts_a_lack_of_descriptors(server, make, folder):
    for index in range(1, 400):
        write_records(folder / f"part-{index:05d}", [example(id=[index], pad=[bytes(200_000)])])
    path, _ = make(1, batch_size=8)
    pid, responses = server.process.pid, []
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        while (response := server.http.post(f"{path}/next")).status_code == 200:
            responses.append(response)
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
    error_of(response, 503)
    while (response := server.http.post(f"{path}/next")).status_code == 200:
        responses.append(response)
    assert ids_in([each.json() for each in responses]) == list(range(400))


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
import sys, recordfeed
url, name, transport = sys.argv[1:]
for batch in recordfeed.Client(url).queue(name, transport=transport):
    print(*batch["id"], flush=True)
    input()
"""


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_consumers_that_are_killed_at_random_lose_no_batch(server, make, transport):
    """Each says which batch it holds, and is then killed or told that its work is done."""
    _, options = make(600, lease_seconds=0.2)
    command = [sys.executable, "-c", CONSUMER, server.url, options["name"], transport]
    chance, done = random.Random(0), set()
    fatal = set(chance.sample(range(10, 280), 8))
    with ExitStack() as stack:

        def start():
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        consumers, turns = [start() for _ in range(3)], count()
        while consumers:
            consumer = consumers.pop(chance.randrange(len(consumers)))
            if not (ids := consumer.stdout.readline().split()):
                assert consumer.wait(60) == 0
            elif next(turns) in fatal:
                consumer.kill()
                consumers.append(start())
            else:
                done.update(map(int, ids))
                consumer.stdin.write(b"\n")
                consumers.append(consumer)
    assert done == set(range(600))


def test_an_idle_stream_expires_and_a_client_does_not_make_it_again(tmp_path):
    write_ids(tmp_path, [100])
    with Server(tmp_path, "--stream-idle-seconds", 1) as server:
        batches = iter(recordfeed.Client(server.url).queue("q", file_pattern=".", batch_size=1))
        next(batches)
        eventually(lambda: not server.http.get("/v1/streams").json()["streams"])
        assert not server.open_streams()
        with pytest.raises(recordfeed.Error, match="not_found"):
            next(batches)
