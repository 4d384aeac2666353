"""What only the async client has: cancellation, and loops that run side by side.

The other modules here run their tests against both clients, through the fixture `connect`.
"""

import asyncio
import shutil
import socket
import subprocess
from itertools import count

import anyio
import pytest

import recordfeed
from tests.support.awaited import connections_to
from tests.support.http import Server, eventually
from tests.support.order import epoch_order
from tests.support.records import write_ids

FEATURES = {"id": "int64", "pad": "string"}
both_transports = pytest.mark.parametrize("transport", ["http", "ws"])


@pytest.fixture(autouse=True)
async def nothing_is_left(server):
    before = connections_to(server)
    yield
    assert asyncio.all_tasks() == {asyncio.current_task()}
    server.http.get("/healthz", headers={"Connection": "close"})  # the test's own
    assert connections_to(server) <= before


async def cancelled_after(turns, batches):
    """The next batch, or None if it took more than so many turns of the loop."""
    waiting = asyncio.ensure_future(anext(batches))
    for _ in range(turns):
        await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    return None if waiting.cancelled() else waiting.result()


@both_transports
async def test_a_wait_cancelled_at_any_point_loses_nothing(server, folder, transport):
    files = write_ids(folder, [1000], padding=10_000)
    options = {"features": FEATURES, "batch_size": 10, "num_epochs": 1, "transport": transport}
    ids, cancellations = [], 0
    async with recordfeed.AsyncClient(server.url) as client:
        batches = aiter(client.stream(folder.name, **options))
        for turns in range(40):
            for _ in range(2):  # in the middle of a connection, and while making one
                batch = await cancelled_after(turns, batches)
                ids += [] if batch is None else batch["id"].tolist()
                cancellations += batch is None
            if len(ids) > 900:
                break
            ids += (await anext(batches))["id"].tolist()
        ids += [n async for batch in batches for n in batch["id"].tolist()]
    assert ids == epoch_order(files, 0) and cancellations > 10
    eventually(lambda: not server.open_streams(folder.name))


@both_transports
async def test_leaving_a_block_or_a_cancel_scope_frees_the_stream(server, folder, transport):
    write_ids(folder, [100], padding=1000)
    client = recordfeed.AsyncClient(server.url)
    async with client.stream(folder.name, transport=transport) as stream:
        async for _ in stream:
            break
    with anyio.CancelScope() as scope:
        async with stream:
            async for batch in stream:
                assert batch.index >= 1
                scope.cancel()
    assert scope.cancelled_caught
    eventually(lambda: not server.open_streams(folder.name))


async def test_closing_the_client_wakes_a_loop_that_waits_on_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = recordfeed.AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}")
        waiting = asyncio.ensure_future(anext(aiter(client.stream("data"))))
        silent.setblocking(False)
        accepted, _ = await asyncio.get_running_loop().sock_accept(silent)
        with accepted:
            assert await asyncio.get_running_loop().sock_recv(accepted, 4) == b"POST"
            await client.aclose()
            with pytest.raises(recordfeed.Error, match="closed"):
                await waiting


@both_transports
async def test_tasks_that_share_a_queue_get_each_batch_once(server, folder, transport):
    write_ids(folder, [400])
    options = {"file_pattern": folder.name, "batch_size": 10, "num_epochs": 1}
    taken, takers = [], count()

    async def work(queue):
        taker = next(takers)
        async for batch in queue:
            taken.append((batch.index, taker))
            await asyncio.sleep(0.001)

    async with recordfeed.AsyncClient(server.url) as client:
        queue = client.queue(folder.name, transport=transport, **options)
        await asyncio.gather(*(work(queue) for _ in range(3)))
        await queue.delete()
    assert sorted(index for index, _ in taken) == list(range(40))
    assert len({taker for _, taker in taken}) > 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_tls_and_a_token(tmp_path):
    write_ids(tmp_path / "data", [500], padding=3000)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    flags = ["--tls-cert", cert, "--tls-key", key]
    with Server(tmp_path / "data", *flags, env={"RECORDFEED_TOKEN": "secret"}) as server:
        async with recordfeed.AsyncClient(server.url, "secret", ca_file=str(cert)) as client:
            for transport in ("http", "ws"):
                stream = client.stream(".", num_epochs=3, transport=transport)
                assert sum([batch.size async for batch in stream]) == 1500
                await anext(aiter(stream))  # left open
        with pytest.raises(recordfeed.Error, match="unauthenticated"):
            await recordfeed.AsyncClient(server.url, "wrong", ca_file=str(cert)).files(".")
        with pytest.raises(recordfeed.Error, match="CERTIFICATE_VERIFY_FAILED"):
            await recordfeed.AsyncClient(server.url).files(".")
        eventually(lambda: not connections_to(server))
