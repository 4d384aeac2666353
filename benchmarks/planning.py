"""`python -m benchmarks.planning [PART...]`: how long large streams take to give a first batch.

The parts are `sources`, `conditions`, `sampling` and `small_files`. All but the last use a mock
store that adds 30 ms to each request, and shares this machine's cores with the server and the
client. It writes its own data, and needs root, for a network namespace.
"""

import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import recordfeed
from benchmarks.network import private_network
from benchmarks.server import ServerProcess
from benchmarks.slow_store import SlowStore
from benchmarks.workloads import entry, field, frame, ints

GLOBAL = {"shuffle": "global", "features": ["id", "tokens"], "max_batches": 1}


def records(count, tokens):
    return b"".join(
        frame(field(1, entry("id", ints([n])) + entry("tokens", ints([n % 100] * tokens))))
        for n in range(count)
    )


def write_shards(folder, count, data):
    folder.mkdir(parents=True)
    for shard in range(count):
        (folder / f"part-{shard:05d}-of-{count:05d}").write_bytes(data)


def cpu_seconds(server):
    user, system = (
        Path(f"/proc/{server.process.pid}/stat").read_text().split(")")[-1].split()[11:13]
    )
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def served(root):
    """A new server, with no indexes, over the folder as a slow bucket."""
    with (
        SlowStore(root / "data") as store,
        ServerProcess("s3://bucket", "--state-dir", root / "state", env=store.env()) as server,
    ):
        yield server, store


def first_batch(label, goal, server, store, **options):
    before, cpu, start = store.counts.copy(), cpu_seconds(server), time.perf_counter()
    with recordfeed.Client(server.url).stream(**options) as stream:
        next(iter(stream))
    seconds, used = time.perf_counter() - start, store.counts - before
    requests = used["list"] + used["head"] + used["get"]
    print(
        f"| {label} | {seconds:.1f} | {cpu_seconds(server) - cpu:.1f} | {requests:,} | "
        f"{used['bytes'] / 1e6:,.0f} | {goal} |",
        flush=True,
    )


def sources(root):
    data = records(200, 100)
    for number in range(1100):
        write_shards(root / f"data/{number:04d}", 2, data)
    with served(root) as (server, store):
        for numbers, goal in (range(100), "10 s"), (range(100, 1100), "60 s"):
            mix = {f"{number}": f"{number:04d}/part-*" for number in numbers}
            first_batch(f"{len(mix):,} global sources", goal, server, store, sources=mix, **GLOBAL)


def conditions(root):
    data = records(25_000, 1000)
    write_shards(root / "data/all", 8, data)
    mix = {f"{n}": {"file_pattern": "all", "where": f"id % 30 == {n}"} for n in range(30)}
    label = f"30 conditions on {8 * len(data) / 1e6:.0f} MB"
    for when, goal in ("", "about one reading"), (", after a restart", "a few MB"):
        with served(root) as (server, store):
            first_batch(label + when, goal, server, store, sources=mix, **GLOBAL)


def sampling(root):
    """The sources are links to one file, of which the mock store gives no sign."""
    (root / "shard").write_bytes(records(10_000, 1000) * 10)
    for number in range(8):
        (root / f"data/{number}").mkdir(parents=True)
        for shard in range(4):
            (root / f"data/{number}/{shard}").hardlink_to(root / "shard")
    mix = {f"{number}": f"{number}" for number in range(8)}
    with served(root) as (server, store):
        start, client = time.perf_counter(), recordfeed.Client(server.url)
        client.schema(sources=mix, features=["tokens"])
        seconds, size = time.perf_counter() - start, store.counts["bytes"] / 1e6
        print(
            f"| A spec for 8 sources of 420 MB | {seconds:.1f} | | | {size:,.0f} | a few MB each |"
        )


def small_files(root):
    write_shards(root / "data", 50_000, records(10, 100))
    with ServerProcess(root / "data", "--state-dir", root / "state") as server:
        cpu, start = cpu_seconds(server), time.perf_counter()
        options = GLOBAL | {"features": {"id": "int64"}}
        next(iter(recordfeed.Client(server.url).stream(".", **options)))
        seconds, cpu = time.perf_counter() - start, cpu_seconds(server) - cpu
        print(f"| 50,000 small local files | {seconds:.1f} | {cpu:.1f} | | | 20 s of CPU |")


if __name__ == "__main__":
    print("| To a first batch | Seconds | The server's CPU seconds | Requests | MB read | Goal |")
    print("| --- | --- | --- | --- | --- | --- |")
    with private_network():
        for part in sources, conditions, sampling, small_files:
            if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                with tempfile.TemporaryDirectory() as folder:
                    part(Path(folder))
