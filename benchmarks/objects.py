"""`python -m benchmarks.objects DATA_DIR`: `images` from SeaweedFS, near and 50 ms away.

DATA_DIR is a folder that workloads.py wrote. Needs root, for a network namespace, and `weed`.
The store, the server and the client share this machine's cores.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import recordfeed
from benchmarks.network import Proxy, private_network
from benchmarks.seaweed import Seaweed
from benchmarks.server import ServerProcess

ROUNDS, SECONDS = 3, 4
DELAY = 0.05


def speed(server, options):
    """Records a second in an endless stream, from when its shuffle buffer is full."""
    with recordfeed.Client(server.url, retry_seconds=0).stream(**options) as stream:
        batches = iter(stream)
        next(batches)
        started, records = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < SECONDS:
            records += next(batches).size
    return records / seconds


def main(data):
    options = json.loads((data / "images/stream.json").read_text())
    with private_network(), Seaweed() as store, Proxy(store.port) as proxy:
        store.upload(data / "images", "images")
        proxy.delay = DELAY
        with (
            ServerProcess("s3://bucket", env=store.env()) as near,
            ServerProcess("s3://bucket", env=store.env(proxy.url)) as far,
        ):
            listed = recordfeed.Client(near.url).files(options["file_pattern"], count=True)
            rounds = [(speed(near, options), speed(far, options)) for _ in range(ROUNDS)]
    megabytes_per_record = sum(file["size"] for file in listed["files"]) / listed["records"] / 1e6
    columns = list(zip(*rounds, strict=True))
    print(f"| `images` from SeaweedFS | Records/s, median of {ROUNDS} | Range | MB/s |")
    print("| --- | --- | --- | --- |")
    for name, speeds in zip(("Direct", "50 ms added to each request"), columns, strict=True):
        median, spread = statistics.median(speeds), f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        print(f"| {name} | {median:,.0f} | {spread} | {median * megabytes_per_record:,.0f} |")
    direct, delayed = map(statistics.median, columns)
    print(f"\nWith the delay it keeps {delayed / direct:.0%} of its speed. The goal is 50%.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
