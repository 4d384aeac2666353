"""Fifty clients, good and bad, against one server: `python -m benchmarks.soak [SECONDS]`.

Exits with 1 unless every well-behaved client got its exact sequence, and the server kept within its
memory and came back to its earlier level. It sends only to the server that it starts, on loopback.
"""

import json
import os
import random
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

import recordfeed
from benchmarks.soak_streams import digests_of, write_kinds
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_server.settings import Settings
from tests.support.order import epoch_order, global_order

# The real server, which also says how many tasks and objects it has whenever it is sent a line.
SERVER = """
import asyncio, sys, threading
from recordfeed_engine.catalog import catalog, indexer
from recordfeed_server import pace
from recordfeed_server.server import Server
from recordfeed_server.settings import Settings

# The server remembers thousands of recent datasets and streams, and each cut file is a new dataset.
# With lower bounds those tables are full after the warm-up, and are not taken for a leak.
catalog._SOURCES_KEPT, indexer._IDLE_INDEXES, pace._MOST_KEPT = 16, 16, 256

class Counting(Server):
    async def startup(self, sockets=None):
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        def report():
            print(len(asyncio.all_tasks()), sys.getallocatedblocks(), flush=True)
        def answer():
            for _ in sys.stdin:
                loop.call_soon_threadsafe(report)
        threading.Thread(target=answer, daemon=True).start()

server = Counting(Settings(root=sys.argv[1], state_dir=sys.argv[2], port=0))
print(server.url, flush=True)
server.run()
"""
FEATURES = {"id": "int64", "pad": "string"}
MEMORY_BEYOND_THE_LIMIT = 500 * 1_000_000
WARM_UP_SECONDS = 30
SECONDS_TO_FINISH = 600  # for the streams that are under way when the time is up


class Soak:
    def __init__(self, url, root, kinds, seconds):
        self.root = root
        self.url, self.address = url, ("127.0.0.1", int(url.rpartition(":")[2]))
        self.end = time.monotonic() + seconds
        self.counts, self.lock = Counter(), threading.Lock()
        self.kinds = kinds

    def repeat(self, behaviour, number):
        chance = random.Random(number)
        while time.monotonic() < self.end:
            outcome = behaviour(self, chance)
            with self.lock:
                self.counts[outcome or behaviour.__name__] += 1

    def _follow(self, chance, stall, reconnect):
        kind, world_size = chance.choice(self.kinds), chance.choice([1, 4])
        rank, transport = chance.randrange(world_size), chance.choice(["http", "ws"])
        # No retries: a cut connection must show up here, not be mended silently.
        client = recordfeed.Client(self.url, retry_seconds=0)
        stream = client.stream(
            **kind.options, rank=rank, world_size=world_size, transport=transport
        )
        received = []
        while stream.end is None:
            try:
                for batch in stream:
                    received.append(digests_of(batch))
                    if time.monotonic() < self.end and chance.random() < stall:
                        time.sleep(chance.uniform(0, 60))
                    if chance.random() < reconnect:
                        break
            except recordfeed.Error as error:
                if error.code != "resource_exhausted":
                    raise
                with self.lock:
                    self.counts["refused for memory, and resumed"] += 1
                time.sleep(1)
        return f"exact {kind.name}" if received == kind.slices(rank, world_size) else "WRONG"

    def steady(self, chance):
        return self._follow(chance, 0, 0)

    def stalling(self, chance):
        return self._follow(chance, 0.003, 0)

    def reconnecting(self, chance):
        return self._follow(chance, 0, 0.02)

    def cutting(self, chance):
        """Its file is cut short under it. It must get true records, and then the right error."""
        path = self.root / f"cut-{threading.get_ident()}"
        shutil.copyfile(self.root / "plain/part-00000", path)
        shuffle, on_error = chance.choice([True, "global"]), chance.choice(["fail", "skip"])
        options = {"shuffle": shuffle, "on_error": on_error, "file_buffer_size": 500}
        client, ids = recordfeed.Client(self.url, retry_seconds=0), []
        cut_at, size = chance.randrange(1, 60), chance.randrange(path.stat().st_size)
        try:
            for batch in client.stream(path.name, features=FEATURES, batch_size=100, **options):
                ids += batch["id"].tolist()
                if batch.index == cut_at:
                    os.truncate(path, size)
        except recordfeed.Error as error:
            if error.code == "resource_exhausted":
                return "refused for memory, and not cut"
            is_named = error.code == "data_loss" and "shortened" in error.message
        epochs = range(len(ids) // 4000 + 1)
        orders = (
            global_order(range(4000), epoch)
            if shuffle == "global"
            else epoch_order([range(4000)], epoch, 301, 500)
            for epoch in epochs
        )
        time.sleep(chance.uniform(0, 5))
        is_exact = ids == [n for order in orders for n in order][: len(ids)]
        return "exact until cut" if is_named and is_exact else "WRONG"

    def _send(self, data, chance):
        with suppress(OSError), socket.create_connection(self.address, 30) as connection:
            connection.sendall(data)
            time.sleep(chance.uniform(0, 2))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def vanishing(self, chance):
        self._send(
            _post(json.dumps({"file_pattern": "plain", "features": FEATURES}).encode()), chance
        )

    def junk(self, chance):
        valid = json.dumps(
            {"file_pattern": "plain", "batch_size": 9, "features": FEATURES}
        ).encode()
        mangled = bytes(byte if chance.random() < 0.97 else chance.randrange(256) for byte in valid)
        upgrade = (
            b"GET /v1/batches HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        choices = [
            chance.randbytes(500),
            _post(mangled),
            _post(valid)[: chance.randrange(150)],
            _post(b"[" * 100_000),
            b"GET / HTTP/1.1\r\nX: " + b"x" * 300_000,
            upgrade + chance.randbytes(chance.choice([0, 100])),
        ]
        self._send(chance.choice(choices), chance)


def _post(body):
    head = b"POST /v1/batches HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def level_of(server):
    server.stdin.write("\n")
    server.stdin.flush()
    tasks, objects = map(int, server.stdout.readline().split())
    process, status = psutil.Process(server.pid), Path(f"/proc/{server.pid}/status").read_text()
    return {
        # Mapped files are the system's to reclaim, so only anonymous memory counts.
        "MB": int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024 // 1_000_000,
        "mappings": Path(f"/proc/{server.pid}/maps").read_text().count("/data/"),
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "tasks": tasks,
        "Python objects": objects,
    }


def resting_level_of(server, seconds):
    """The lowest of a few readings, since the kernel adds huge pages between the server's trims."""
    time.sleep(seconds)
    levels = [time.sleep(1) or level_of(server) for _ in range(5)]
    return min(levels, key=lambda level: level["MB"])


def abuse(server, soak):
    """Runs the fifty clients until their time is up. Gives the peak level, or None on a hang."""
    behaviours = [Soak.steady, Soak.stalling, Soak.reconnecting, Soak.vanishing, Soak.junk] * 9
    behaviours += [Soak.cutting] * 5
    peak = level_of(server)
    with ThreadPoolExecutor(len(behaviours)) as pool:
        clients = [pool.submit(soak.repeat, each, n) for n, each in enumerate(behaviours)]
        while not all(each.done() for each in clients):
            peak = {name: max(value, peak[name]) for name, value in level_of(server).items()}
            time.sleep(1)
            if time.monotonic() > soak.end + SECONDS_TO_FINISH:
                print("these streams hang:", httpx.get(f"{soak.url}/v1/streams").text)
                server.kill()  # which frees the clients' threads
                return None
        for each in clients:
            each.result()
    print("rounds:", dict(soak.counts), "\npeak:", peak)
    return peak


def run(server, root, seconds):
    client = recordfeed.Client(url := server.stdout.readline().strip())
    kinds = write_kinds(root, client)
    print("fresh:", fresh := resting_level_of(server, 15))
    with client.stream("plain", features=FEATURES, batch_size=1000) as stream:
        next(stalled := iter(stream))
        time.sleep(3)
        print("one stalled reader adds", added := level_of(server)["MB"] - fresh["MB"], "MB")
        stalled.close()
    # The first clients make the server load the rest of its code, and leave its allocators' pages
    # partly used. That happens once, so a leak is whatever the long run adds to the short one.
    levels = []
    for duration, rest in ((WARM_UP_SECONDS, 15), (seconds, 60)):
        peak = abuse(server, soak := Soak(url, root, kinds, duration))
        most = Settings().memory_limit + MEMORY_BEYOND_THE_LIMIT
        if peak is None or peak["MB"] * 1_000_000 > most or soak.counts["WRONG"]:
            return False
        levels.append(resting_level_of(server, rest))  # long enough to see memory creep back
        print(f"after {duration:.0f} s:", levels[-1], flush=True)
    warm, after = levels
    return (
        added < 200
        and after["MB"] <= 1.2 * warm["MB"]
        and after["Python objects"] <= 1.05 * warm["Python objects"]
        # anyio ends its idle threads only when it next needs one. Requests' limiters bound them.
        and after["threads"] <= fresh["threads"] + usable_cpus() + 2
        and all(after[name] <= fresh[name] for name in ("mappings", "descriptors", "tasks"))
    )


def main(seconds=1800):
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryFile("w+") as log:
        (data := Path(root, "data")).mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", SERVER, data, Path(root, "state")], **pipes
        ) as server:
            try:
                passed = run(server, data, float(seconds))
            finally:
                server.kill()
        log.seek(0)
        _, crashed, rest = log.read().partition("Traceback")
    print(crashed + rest[:3000] if crashed else "no traceback in the server's log")
    sys.exit(not passed or bool(crashed))


if __name__ == "__main__":
    main(*sys.argv[1:])
