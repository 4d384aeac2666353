"""Seconds from `recordfeed serve` to a first plain batch, with the kernel cache empty and full.

python -m benchmarks.first_start
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recordfeed
from benchmarks.server import ServerProcess
from benchmarks.workloads import entry, field, floats, frame, ints


def write_sample(root):
    def record(number):
        features = {
            "label": ints([number % 10]),
            "weight": floats([0.5]),
            "tokens": ints(range(number % 200 + 1)),
        }
        return field(1, b"".join(entry(name, value) for name, value in features.items()))

    (root / "train").write_bytes(b"".join(frame(record(number)) for number in range(2000)))


def seconds_to_first_batch(root, cache):
    start = time.perf_counter()
    with ServerProcess(root, env={"RECORDFEED_CACHE_DIR": cache}) as server:
        [_] = recordfeed.Client(server.url).stream("train", features="auto", max_batches=1)
        seconds = time.perf_counter() - start
        server.process.terminate()
        server.process.wait()
    return seconds


def main():
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
        write_sample(Path(root))
        first = seconds_to_first_batch(root, cache)
        print(f"first start:  {first:5.1f} s", flush=True)
        subprocess.run([sys.executable, "-m", "recordfeed_engine.core.warmup"], check=True)
        cached = statistics.median(seconds_to_first_batch(root, "") for _ in range(5))
        print(f"cached start: {cached:5.1f} s (the first took {first / cached:.1f} times that)")


if __name__ == "__main__":
    main()
