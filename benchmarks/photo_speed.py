"""Photographs a second over HTTP, beside tf.data and DALI; and large ones with and without `draft`.

The rows `real-photos` and `real-photos-eval` repeat the JPEGs of an object detection file,
`test.record` in the folder that RECORDFEED_PHOTOS names.
"""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import recordfeed
from benchmarks import measure, photos
from benchmarks.datasets import options_of, write_missing
from benchmarks.network import private_network
from benchmarks.server import ServerProcess

ROWS = [
    f"{name}{kind}" for name in ("photos", "real-photos", "large-photos") for kind in ("", "-eval")
]


def write_workload(root, row):
    if (root / row / "stream.json").exists():
        return
    if row.startswith("large"):
        photos.write_large(root)
    elif row.startswith("real"):
        with recordfeed.local(os.environ["RECORDFEED_PHOTOS"]) as client:
            batches = client.stream("test.record", features=["image/encoded"], num_epochs=1)
            jpegs = [jpeg for batch in batches for jpeg in batch["image/encoded"]]
        photos.write_workloads(root, "real-photos", jpegs, 100)
    else:
        write_missing(root, [row])


def dali(python, root, row, seconds):
    command = [python, Path(__file__).with_name("dali_peer.py"), root, row, str(seconds)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def contenders(server, row, arguments):
    """Return a function that measures each. The first is compared with the others."""
    root, seconds, options = arguments.data, arguments.seconds, options_of(arguments.data, row)
    ours = partial(measure.ours, server.url, options, seconds)
    if row.startswith("large"):
        drafts = options_of(root, row)
        drafts["features"]["image"]["decode"]["draft"] = True
        return {"draft": partial(measure.ours, server.url, drafts, seconds), "without": ours}
    found = {
        "recordfeed": ours,
        "tf.data": partial(measure.tensorflow, root, row, "tf.data", seconds),
    }
    if arguments.dali_python:
        found["DALI"] = partial(dali, arguments.dali_python, root, row, seconds)
    return found


def main():
    has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photo_speed", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for the datasets, about 1 GB")
    rows = [row for row in ROWS if "RECORDFEED_PHOTOS" in os.environ or "real" not in row]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument(
        "--dali-python", default=has_dali and sys.executable, help="a Python that has DALI"
    )
    arguments = parser.parse_args()
    for row in arguments.rows:
        write_workload(arguments.data, row)
    with private_network(), ServerProcess(arguments.data) as server:
        for row in arguments.rows:
            runs = defaultdict(list)
            for _ in range(arguments.runs):
                for name, rate in contenders(server, row, arguments).items():
                    runs[name].append(rate())
            (first, ours), *others = ((name, median(rates)) for name, rates in runs.items())
            against = [f"{name} {rate:,.0f} ({ours / rate:.2f}x)" for name, rate in others]
            print(f"{row}: {first} {ours:,.0f} a second; {'; '.join(against)}", flush=True)


if __name__ == "__main__":
    main()
