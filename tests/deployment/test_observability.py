import asyncio
import json
import threading
import time
from contextlib import contextmanager

import pytest

import recordfeed
from app.server import Server as ServerInProcess
from app.settings import Settings
from pipeline.streaming import stream as stream_module
from tests.support.http import Server, eventually
from tests.support.metrics import scrape
from tests.support.records import flip_bit, write_ids

CAUSES = ("storage", "parsing", "client")
IDS = {"features": {"id": "int64"}}


@pytest.fixture
def local(tmp_path):
    """On a thread, so that a test can slow its parts down."""
    write_ids(tmp_path, [100] * 2, padding=10_000)
    server = ServerInProcess(Settings(root=str(tmp_path), port=0))
    thread = threading.Thread(target=server.run)
    thread.start()
    assert server.ready.wait(60)
    yield server
    server.should_exit = True
    thread.join()


@contextmanager
def naming_the_bottleneck(url, expected):
    before = scrape(url)
    yield
    after = scrape(url)
    names = {cause: f"wait_seconds_total:{cause}" for cause in CAUSES}
    waits = {cause: after[name] - before[name] for cause, name in names.items()}
    assert waits[expected] > sum(waits.values()) / 2, waits
    eventually(lambda: scrape(url)["open_streams"] == 0)


def test_the_waits_name_slow_storage_then_slow_parsing_then_a_slow_client(local, monkeypatch):
    client, storage = recordfeed.Client(local.url), local.engine.catalog.storage
    options = {"file_pattern": ".", "file_buffer_size": 10, "prefetch": 1}

    async def slow_read(*arguments, read=storage.read):
        await asyncio.sleep(0.4)
        return await read(*arguments)

    with naming_the_bottleneck(local.url, "storage"), monkeypatch.context() as patch:
        patch.setattr(storage, "read", slow_read)
        patch.setattr(storage, "read_if_cached", lambda *_: None)
        list(client.stream(num_epochs=2, **options))

    def slow_job(*arguments, run_job=stream_module.run_job):
        time.sleep(0.4)
        run_job(*arguments)

    with naming_the_bottleneck(local.url, "parsing"), monkeypatch.context() as patch:
        patch.setattr(stream_module, "run_job", slow_job)
        list(client.stream(num_epochs=2, **options))

    with client.stream(**options) as slow:
        batches = iter(slow)
        next(batches)
        with naming_the_bottleneck(local.url, "client"):
            for _ in range(5):
                next(batches)
                time.sleep(0.4)
            assert scrape(local.url)["open_streams"] == 1
            slow.close()


def test_counts_gauges_and_json_log_lines(tmp_path):
    write_ids(tmp_path / "a\nb", [50, 50], padding=1000)
    flip_bit(tmp_path / "a\nb/part-00000", 14)
    stored = sum(path.stat().st_size for path in tmp_path.glob("*/part-*"))
    with Server(tmp_path, "--log-format", "json", "--memory-limit", "1GiB") as server:
        fresh = scrape(server.url)
        options = IDS | {"file_pattern": "a\nb", "num_epochs": 1, "on_error": "skip"}
        body = server.http.post("/v1/batches", json=options).content
        server.error(404, file_pattern="absent")
        after = scrape(server.url)
        assert after.keys() == fresh.keys()  # no label comes from a request
        expected = {"records": 99, "batches": 4, "skipped_records": 1, "read_bytes": stored}
        assert {name: after[f"{name}_total"] for name in expected} == expected
        assert after["sent_bytes_total"] == sum(map(len, body.splitlines()[:-1]))
        assert (after["errors_total:not_found"], after["errors_total:internal"]) == (1, 0)
        assert (after["open_streams"], after["memory_reserved_bytes"]) == (0, 0)

        with recordfeed.Client(server.url).stream("a\nb/part-00001") as stream:
            batches = iter(stream)
            next(batches)
            busy = scrape(server.url)
        assert (busy["open_streams"], busy["shuffle_buffers"]) == (1, 1)
        assert 0 < busy["shuffle_buffer_bytes"] < busy["memory_reserved_bytes"]
        assert busy["memory_limit_bytes"] == 1 << 30
        eventually(lambda: server.log().count('"ended"') == 2)
        events = [line for line in map(json.loads, server.log().splitlines()) if "event" in line]
    assert [(line["stream"], line["event"], line.get("reason")) for line in events] == [
        (1, "started", None),
        (1, "ended", "exhausted"),
        (2, "started", None),
        (2, "ended", "left"),
    ]
    assert (events[0]["files"], events[1]["records"], events[1]["skipped"]) == (2, 99, 1)


def test_a_read_that_hangs_counts_as_storage_while_it_lasts(local, monkeypatch):
    storage, released = local.engine.catalog.storage, threading.Event()

    async def hanging_read(*arguments, read=storage.read):
        await asyncio.to_thread(released.wait, 5)
        return await read(*arguments)

    monkeypatch.setattr(storage, "read", hanging_read)
    monkeypatch.setattr(storage, "read_if_cached", lambda *_: None)
    stream = recordfeed.Client(local.url).stream(".", num_epochs=1)
    threading.Thread(target=lambda: [None for _ in stream]).start()
    eventually(lambda: scrape(local.url)["open_streams"])
    time.sleep(1)
    during = scrape(local.url)
    released.set()
    eventually(lambda: not scrape(local.url)["open_streams"])
    assert during["wait_seconds_total:storage"] > during["wait_seconds_total:parsing"]
