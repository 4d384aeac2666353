import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import recordfeed
from recordfeed_engine.stream.job import Job
from recordfeed_server.server import Server as ServerInProcess
from recordfeed_server.settings import Settings
from tests.support.http import Server, eventually
from tests.support.metrics import scrape
from tests.support.records import flip_bit, write_ids

CAUSES = ("storage", "parsing", "client")
IDS = {"features": {"id": "int64"}}


@pytest.fixture
def local(tmp_path):
    """On a thread, so that a test can hold its parts up."""
    write_ids(tmp_path, [100] * 2, padding=10_000)
    server = ServerInProcess(Settings(root=str(tmp_path), port=0))
    thread = threading.Thread(target=server.run)
    thread.start()
    assert server.ready.wait(60)
    yield server
    server.should_exit = True
    thread.join()


def wait_until_blamed(url, cause):
    """While the stream is held up, its time goes to this cause and to no other."""

    def waits():
        now = scrape(url)
        return {each: now[f"wait_seconds_total:{each}"] for each in CAUSES}

    def grows_alone():
        before = waits()
        after = eventually(lambda: (now := waits()) != before and now)
        return [each for each in CAUSES if after[each] > before[each]] == [cause]

    eventually(grows_alone)


@contextmanager
def held_up_until(released, url):
    stream = recordfeed.Client(url).stream(".", num_epochs=1)
    with ThreadPoolExecutor(1) as thread:
        records = thread.submit(sum, (batch.size for batch in stream))
        try:
            yield
        finally:
            released.set()
    assert records.result() == 200


def test_a_read_that_hangs_counts_as_storage_while_it_lasts(local, monkeypatch):
    storage, released = local.engine.catalog.storage, threading.Event()

    async def hanging_read(*arguments, read=storage.read):
        if local.engine.streams:  # the reads that plan a stream are not yet its own
            await asyncio.to_thread(released.wait)
        return await read(*arguments)

    monkeypatch.setattr(storage, "read", hanging_read)
    monkeypatch.setattr(storage, "is_local", False)
    with held_up_until(released, local.url):
        wait_until_blamed(local.url, "storage")


def test_a_job_that_hangs_counts_as_parsing(local, monkeypatch):
    released = threading.Event()

    def hanging_job(job, run=Job.run):
        released.wait()
        return run(job)

    monkeypatch.setattr(Job, "run", hanging_job)
    with held_up_until(released, local.url):
        wait_until_blamed(local.url, "parsing")


def test_a_trainer_that_takes_nothing_counts_as_the_client(local):
    with recordfeed.Client(local.url).stream(".", prefetch=1) as stream:
        batches = iter(stream)
        next(batches)
        wait_until_blamed(local.url, "client")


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
        expected = {"records": 99, "batches": 4, "skipped_records": 1}
        assert {name: after[f"{name}_total"] for name in expected} == expected
        assert stored <= after["read_bytes_total"] < 2 * stored  # planning reads a sample too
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
