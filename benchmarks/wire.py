"""The compact form beside the plain one: bytes on the wire, and speed on loopback and on a link of
1 Gbit/s. The link is the loopback of a network namespace, shaped by `tc`, so this needs root.

python -m benchmarks.wire [SECONDS_PER_RUN]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx
import psutil

import recordfeed
from benchmarks import workloads
from benchmarks.network import private_network
from benchmarks.server import ServerProcess
from recordfeed._core import attempts

RUNS = 5
FORMS = {"plain": {"Recordfeed-Compact": "0"}, "compact": {"Recordfeed-Compact": "1"}}
SHAPING = "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 20ms"


def write_streams(root):
    streams = {}
    for name in ("tokens", "tabular", "sequences", "images"):
        workloads.write(root, name, 0.1)
        streams[name] = json.loads((root / name / "stream.json").read_text())
    packing = {"batch_size": 64, "features": ["tokens"], "pack": {"length": 2048, "eos": 0}}
    return streams | {"packed": streams["tokens"] | packing}


def bytes_per_token(url, options, form):
    """Everything in the response counts, and so do its other features."""
    options = options | {"max_batches": 20}
    batches = [batch["tokens"] for batch in recordfeed.Client(url).stream(**options)]
    tokens = sum(getattr(each, "values", each).size for each in batches)
    body = options | {"format": "safetensors"}
    response = httpx.post(f"{url}/v1/batches", json=body, headers=FORMS[form], trust_env=False)
    return len(response.content) / tokens


def measure(server, options, form, seconds):
    """Rows a second, and the microseconds of CPU that a row takes on both sides together."""
    process = psutil.Process(server.process.pid)

    def cpu_seconds():
        return time.process_time() + sum(process.cpu_times()[:2])

    with mock.patch.dict(attempts._HEADERS, FORMS[form]):
        batches = iter(recordfeed.Client(server.url).stream(**options))
        for span in (seconds / 4, seconds):  # the first is to warm up
            next(batches)
            rows, start, cpu = 0, time.perf_counter(), cpu_seconds()
            while (elapsed := time.perf_counter() - start) < span:
                rows += next(batches).size
        cpu = cpu_seconds() - cpu
        batches.close()
    return rows / elapsed, 1e6 * cpu / rows


def compare(server, streams, seconds, runs):
    print(f"{'':10}{'plain rows/s':>14}{'compact':>12}{'gain':>7}{'CPU us/row':>12}{'compact':>9}")
    for name, options in streams.items():
        results = [
            [figure for form in FORMS for figure in measure(server, options, form, seconds)]
            for _ in range(runs)
        ]
        plain, plain_cpu, compact, compact_cpu = map(statistics.median, zip(*results, strict=True))
        print(
            f"{name:10}{plain:14,.0f}{compact:12,.0f}{compact / plain:7.2f}"
            f"{plain_cpu:12.2f}{compact_cpu:9.2f}",
            flush=True,
        )


def main(seconds):
    with tempfile.TemporaryDirectory() as root, private_network():
        streams = write_streams(Path(root))
        with ServerProcess(root) as server:
            for name in ("tokens", "packed"):
                plain, compact = (bytes_per_token(server.url, streams[name], f) for f in FORMS)
                print(f"{name}: {plain:.2f} bytes a token, and {compact:.2f} compact")
            print("\nOn loopback")
            compare(server, streams, seconds, RUNS)
            subprocess.run(SHAPING.split(), check=True)
            print("\nAt 1 Gbit/s")
            compare(server, streams, 2 * seconds, 1)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
