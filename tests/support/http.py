"""Talks to a server as a program without our client would."""

import json
import time
import weakref

import httpx
from websockets.sync.client import connect

from benchmarks.server import ServerProcess
from tests.support.forked import Fork, can_fork


class Server(ServerProcess):
    def _launch(self, arguments):
        if self._prefix or not can_fork():
            return super()._launch(arguments)
        return Fork(arguments, self._env, self._log.name)

    def start(self):
        super().start()
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        weakref.finalize(self, self.http.close)
        return self

    def messages(self, **options):
        response = self.http.post("/v1/batches", json=options)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.content.splitlines()]

    def ids(self, **options):
        """All ids of a stream that must end well. One epoch, unless the options say otherwise."""
        messages = self.messages(**{"num_epochs": 1, "features": {"id": "int64"}} | options)
        assert messages[-1]["type"] == "end", messages[-1]
        return ids_in(messages)

    def error(self, status, path="/v1/batches", **body):
        return error_of(self.http.post(path, json=body), status)

    def socket(self, **options):
        url = self.url.replace("http", "ws", 1) + "/v1/batches"
        return connect(url, max_size=None, ping_interval=None, proxy=None, **options)

    def open_streams(self, source=None):
        """On the shared server give a `source`, since other tests leave named streams there."""
        streams = self.http.get("/v1/streams").json()["open"]
        return [stream for stream in streams if source in (None, stream["source"])]


class FreshServer(Server):
    """In a new interpreter, for tests of the process itself: its memory, or how it exits."""

    _launch = ServerProcess._launch


def safetensors_messages(server, **options):
    body = server.http.post("/v1/batches", json=options | {"format": "safetensors"}).content
    while body:
        end = 8 + int.from_bytes(body[:8], "little")
        yield body[8:end]
        body = body[end:]


def ids_in(messages):
    batches = [message for message in messages if message["type"] == "batch"]
    return [n for batch in batches for n in batch["features"]["id"]["values"]]


def error_of(response, status):
    assert response.status_code == status, response.text[:1000]
    error = response.json()["error"]
    assert error["code"] and error["message"]
    return error


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def stalled(open_streams):
    """Waits until these streams have sent something and then nothing; gives their batch counts."""

    def counts_if_still():
        before = [stream["batches"] for stream in open_streams()]
        time.sleep(0.2)
        return any(before) and before == [stream["batches"] for stream in open_streams()] and before

    return eventually(counts_if_still)
