"""A snapshot of `tabular` against parsing it again, and against `Dataset.load` in this process.

`python -m benchmarks.snapshots DATA_DIR`, where DATA_DIR comes from benchmarks/workloads.py.
All three deliver the same batches as numpy arrays, unshuffled, from the page cache.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import recordfeed
from benchmarks.server import ServerProcess

RUNS = 5


def rate(batches, records):
    start = time.perf_counter()
    seen = sum(len(batch["id"]) for batch in batches())
    seconds = time.perf_counter() - start
    if seen != records:
        raise RuntimeError(f"{seen:,} of {records:,} records arrived")
    return records / seconds


def main(data):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    once = {"num_epochs": 1, "shuffle": False}
    options = json.loads((data / "tabular/stream.json").read_text()) | once
    with (
        tempfile.TemporaryDirectory() as state,
        ServerProcess(data, "--state-dir", state) as server,
    ):
        client = recordfeed.Client(server.url)
        status = client.snapshot("tabular", **options)
        loaded = tf.data.Dataset.load(f"{state}/{status['path']}").prefetch(tf.data.AUTOTUNE)
        ways = {
            "snapshot": lambda: client.stream(snapshot="tabular", **once),
            "parsing again": lambda: client.stream(**options),
            "Dataset.load": loaded.as_numpy_iterator,
        }
        # The first round only warms up.
        rounds = [[rate(way, status["records"]) for way in ways.values()] for _ in range(RUNS + 1)]
    for name, rates in zip(ways, zip(*rounds[1:], strict=True), strict=True):
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{name:14}{statistics.median(rates):>12,.0f} records/s  ({spread})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
