"""The compact form from a real server, and this release's parts beside the last one's."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import recordfeed
from benchmarks.server import ServerProcess
from recordfeed_engine.core.kernel_cache import CACHE_FOLDER
from tests.support.metrics import scrape
from tests.support.records import example, write_records
from tests.support.reference import PROJECT

RELEASE = "3068dd9"
DOCUMENTS = [np.random.default_rng(n).integers(65_536, size=50 + n).tolist() for n in range(256)]
TOKENS = [token for document in DOCUMENTS for token in document]
RAGGED = {
    "features": {"t": {"dtype": "int64", "kind": "ragged"}},
    "shuffle": False,
    "num_epochs": 1,
}
PACKED = RAGGED | {"pack": {"length": 1024}}
both_shapes = pytest.mark.parametrize("options", [RAGGED, PACKED], ids=["ragged", "packed"])
both_transports = pytest.mark.parametrize("transport", ["http", "ws"])


@pytest.fixture(scope="module")
def data(server):
    write_records(server.root / "wire/part", [example(t=document) for document in DOCUMENTS])
    return "wire"


def tokens_in(batches):
    found = []
    for batch in batches:
        values = batch["t"][batch["segment_ids"] > 0] if "positions" in batch else batch["t"].values
        assert values.dtype == np.int64
        found += values.tolist()
    return found


@both_shapes
@both_transports
async def test_a_token_takes_under_2_3_bytes_for_every_client(server, data, options, transport):
    options = options | {"file_pattern": data, "transport": transport}
    client, before = recordfeed.Client(server.url), scrape(server.url)["sent_bytes_total"]
    assert tokens_in(client.stream(**options)) == TOKENS
    queue = client.queue(f"wire-{transport}", **options)
    assert tokens_in(queue) == TOKENS
    queue.delete()
    async with recordfeed.AsyncClient(server.url) as client:
        assert tokens_in([batch async for batch in client.stream(**options)]) == TOKENS
    sent = scrape(server.url)["sent_bytes_total"] - before
    assert 2 < sent / (3 * len(TOKENS)) < 2.3


@pytest.fixture(scope="module")
def release():
    archive = subprocess.run(
        ["git", "archive", RELEASE, "app", "client", "pipeline"], cwd=PROJECT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("the last release is not in this checkout's history")
    # That server's compiled kernels are found again only if its source is in the same place.
    folder = CACHE_FOLDER.parent / f"release-{RELEASE}"
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


RELEASED_CLIENT = """
import json, os, sys, recordfeed
assert recordfeed.__file__.startswith(os.getcwd())
client, options = recordfeed.Client(sys.argv[1]), json.loads(sys.argv[2])
for batches in client.stream(**options), client.queue(sys.argv[3], **options):
    print(json.dumps([token for batch in batches for token in batch["t"].values.tolist()]))
"""


@both_transports
def test_the_released_client_reads_from_this_server(release, server, data, transport):
    options = json.dumps(RAGGED | {"file_pattern": data, "transport": transport})
    command = [sys.executable, "-c", RELEASED_CLIENT, server.url, options, f"released-{transport}"]
    output = subprocess.check_output(command, cwd=release / "client")
    assert list(map(json.loads, output.splitlines())) == [TOKENS, TOKENS]


@pytest.fixture(scope="module")
def released_server(release, server):
    pytest.importorskip("orjson", reason="the last release's server needs orjson")

    class Released(ServerProcess):
        def start(self):
            return super().start(timeout=280)  # the first time, it compiles all of its kernels

        def _launch(self, arguments):
            command = [sys.executable, "-m", "app", *arguments]
            env = os.environ | {"PYTHONPATH": str(release / "client")}
            return subprocess.Popen(command, cwd=release, env=env, stderr=self._log)

    with Released(server.root) as running:
        yield running


@both_shapes
@both_transports
def test_this_client_reads_from_the_released_server(released_server, data, options, transport):
    client = recordfeed.Client(released_server.url)
    options = options | {"file_pattern": data, "transport": transport}
    assert tokens_in(client.stream(**options)) == TOKENS
    queue = client.queue("wire", **options)
    assert tokens_in(queue) == TOKENS
    queue.delete()


@both_shapes
def test_a_caller_that_does_not_ask_gets_the_released_tensors(
    released_server, server, data, options
):
    def first_message_from_its_layout_on(url):
        body = options | {"file_pattern": data, "format": "safetensors"}
        content = server.http.post(f"{url}/v1/batches", json=body).content
        message = content[8 : 8 + int.from_bytes(content[:8], "little")]
        end = 8 + int.from_bytes(message[:8], "little")
        return message[message.index(b'"layout"') : end].rstrip(), message[end:]

    ours, released = map(first_message_from_its_layout_on, (server.url, released_server.url))
    assert ours == released
