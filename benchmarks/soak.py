"""Fifty clients, good and bad, against one server: `python -m benchmarks.soak [SECONDS]`.

Exits with 1 unless every well-behaved client got its exact sequence and the server came back to
its idle level. It sends only to the server that it starts, on loopback.
"""

import json
import random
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

import numpy as np
import psutil

import recordfeed
from tests.support.order import epoch_order
from tests.support.records import write_ids

# The real server, which also says how many asyncio tasks it has whenever it is sent a line.
SERVER = """
import asyncio, sys, threading
from app.server import Server
from app.settings import Settings

class Counting(Server):
    async def startup(self, sockets=None):
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        def answer():
            for _ in sys.stdin:
                loop.call_soon_threadsafe(lambda: print(len(asyncio.all_tasks()), flush=True))
        threading.Thread(target=answer, daemon=True).start()

server = Counting(Settings(root=sys.argv[1], port=0))
print(server.url, flush=True)
server.run()
"""
FEATURES = {"id": "int64", "pad": "string"}
EPOCHS, BUFFER, BATCH = 2, 2000, 100


class Soak:
    def __init__(self, url, files, seconds):
        self.url, self.address = url, ("127.0.0.1", int(url.rpartition(":")[2]))
        self.end = time.monotonic() + seconds
        self.counts, self.lock = Counter(), threading.Lock()
        self.orders = [
            np.concatenate([epoch_order(files, epoch, seed, BUFFER) for epoch in range(EPOCHS)])
            for seed in range(4)
        ]

    def repeat(self, behaviour, number):
        chance = random.Random(number)
        while time.monotonic() < self.end:
            outcome = behaviour(self, chance)
            with self.lock:
                self.counts[outcome or behaviour.__name__] += 1

    def _follow(self, chance, stall, reconnect):
        seed, world_size = chance.randrange(4), chance.choice([1, 4])
        rank = chance.randrange(world_size)
        # No retries: a cut connection must show up here, not be mended silently.
        stream = recordfeed.Client(self.url, retry_seconds=0).stream(
            ".",
            features=FEATURES,
            batch_size=BATCH,
            file_buffer_size=BUFFER,
            file_random_seed=seed,
            num_epochs=EPOCHS,
            rank=rank,
            world_size=world_size,
            transport=chance.choice(["http", "ws"]),
        )
        received = []
        while stream.end is None:
            for batch in stream:
                received.append(batch["id"].copy())
                if chance.random() < stall and time.monotonic() < self.end:
                    time.sleep(chance.uniform(0, 60))
                if chance.random() < reconnect:
                    break
        expected = self.orders[seed].reshape(-1, world_size, BATCH)[:, rank]
        return None if np.array_equal(received, expected) else "WRONG"

    def steady(self, chance):
        return self._follow(chance, 0, 0)

    def stalling(self, chance):
        return self._follow(chance, 0.003, 0)

    def reconnecting(self, chance):
        return self._follow(chance, 0, 0.02)

    def _send(self, data, chance):
        with suppress(OSError), socket.create_connection(self.address, 30) as connection:
            connection.sendall(data)
            time.sleep(chance.uniform(0, 2))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def vanishing(self, chance):
        self._send(_post(json.dumps({"file_pattern": ".", "features": FEATURES}).encode()), chance)

    def junk(self, chance):
        valid = json.dumps({"file_pattern": ".", "batch_size": 9, "features": FEATURES}).encode()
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
    process = psutil.Process(server.pid)
    return {
        "MB": process.memory_info().rss // 1_000_000,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "tasks": int(server.stdout.readline()),
    }


def resting_level_of(server, seconds):
    """The lowest of a few readings, since the kernel adds huge pages between the server's trims."""
    time.sleep(seconds)
    levels = [time.sleep(1) or level_of(server) for _ in range(5)]
    return min(levels, key=lambda level: level["MB"])


def run(server, files, seconds):
    client = recordfeed.Client(url := server.stdout.readline().strip())
    list(client.stream(".", max_batches=1, features=FEATURES))
    print("idle:", idle := resting_level_of(server, 15))
    with client.stream(".", features=FEATURES, batch_size=1000) as stream:
        next(stalled := iter(stream))
        time.sleep(3)
        print("one stalled reader adds", added := level_of(server)["MB"] - idle["MB"], "MB")
        stalled.close()
    soak, peak = Soak(url, files, seconds), idle
    behaviours = [Soak.steady, Soak.stalling, Soak.reconnecting, Soak.vanishing, Soak.junk] * 10
    with ThreadPoolExecutor(len(behaviours)) as pool:
        clients = [pool.submit(soak.repeat, each, n) for n, each in enumerate(behaviours)]
        while not all(each.done() for each in clients):
            peak = {name: max(value, peak[name]) for name, value in level_of(server).items()}
            time.sleep(1)
        for each in clients:
            each.result()
    after = resting_level_of(server, 60)  # long enough to see memory creep back
    print("peak:", peak, "\nafter:", after, "\nrounds:", dict(soak.counts))
    settled = after.pop("MB") <= 1.2 * idle.pop("MB") and after == idle
    return settled and added < 200 and not soak.counts["WRONG"]


def main(seconds=600):
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryFile("w+") as log:
        files = write_ids(Path(root, "plain"), [4000] * 16, padding=500)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen([sys.executable, "-c", SERVER, root], **pipes) as server:
            try:
                passed = run(server, files, float(seconds))
            finally:
                server.kill()
        log.seek(0)
        _, crashed, rest = log.read().partition("Traceback")
    print(crashed + rest[:3000] if crashed else "no traceback in the server's log")
    sys.exit(not passed or bool(crashed))


if __name__ == "__main__":
    main(*sys.argv[1:])
