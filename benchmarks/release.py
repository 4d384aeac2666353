"""This code beside the last release, each with its own client, in alternating runs."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.__main__ import ROWS
from benchmarks.datasets import options_of, write_missing
from benchmarks.network import private_network
from benchmarks.server import ServerProcess
from benchmarks.workloads import WORKLOADS

# It prints records a second, and the server's anonymous memory while it streams. A cold run is
# timed from its first batch, and stops before it would come to data that it has read already.
_TRAINER = """
import json, re, sys, time
import recordfeed
url, pid, options, warm_up, seconds, most = json.loads(sys.argv[1])
with recordfeed.Client(url).stream(**options) as stream:
    batches = iter(stream)
    next(batches)
    for span in (warm_up, seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span and count < most:
            count += next(batches).size
    status = open(f"/proc/{pid}/status").read()
print(json.dumps([count / elapsed, int(re.search(r"RssAnon:\\s*(\\d+)", status)[1]) / 1024]))
"""


class ReleasedServer(ServerProcess):
    def _launch(self, arguments):
        command = [sys.executable, "-m", "app", *arguments]
        folder = self._env["PYTHONPATH"].split(os.pathsep)[0]
        return subprocess.Popen(command, env=self._env, stderr=self._log, cwd=folder)


def drop_from_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_once(server, env, options, files, seconds, is_cold):
    timing = [0.5, seconds, 1 << 62]
    if is_cold:
        drop_from_cache(files)
        timing = [0, seconds, WORKLOADS[files[0].parent.name][2] // 2]
    else:
        for path in files:
            path.read_bytes()
    request = json.dumps([server.url, server.process.pid, options, *timing])
    command = [sys.executable, "-P", "-W", "ignore", "-c", _TRAINER, request]
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def compare(name, root, released, options, runs, timing):
    """Each row has new servers, so that its memory is not what earlier rows left behind."""
    files = list(root.glob(options["file_pattern"]))
    our_options = options | {"allow": ["missing_shards", "mixed_splits"]}
    with ServerProcess(root) as new, ReleasedServer(root, env=released) as old:
        results = [
            [
                run_once(new, os.environ, our_options, files, *timing),
                run_once(old, released, options, files, *timing),
            ]
            for _ in range(runs)
        ]
    (ours, our_memory), (theirs, their_memory) = (
        map(median, zip(*own, strict=True)) for own in zip(*results, strict=True)
    )
    rates = f"{ours / 1000:,.1f} | {theirs / 1000:,.1f} | {ours / theirs:.2f}x"
    print(f"| {name} | {rates} | {our_memory:.0f} | {their_memory:.0f} |", flush=True)


def real_datasets(root):
    """Those of the tests' folder of real data that hold Examples, with inferred features."""
    return {
        entry["name"]: {
            "file_pattern": entry["file_pattern"],
            "features": "auto",
            "batch_size": 256 if entry["records"] >= 256 else 8,
        }
        for entry in json.loads((root / "manifest.json").read_text())
        if "features" in entry and entry["records"] >= 8
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for the datasets")
    parser.add_argument("checkout", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache")
    parser.add_argument("--real", action="store_true", help="the folder is RECORDFEED_REAL_DATA")
    arguments = parser.parse_args()
    if arguments.real and arguments.cold:
        parser.error("the real datasets are too small to be read cold")
    data, checkout = arguments.data.resolve(), arguments.checkout.resolve()
    if arguments.real:
        rows = real_datasets(data)
    else:
        write_missing(data, [ROWS[row][0] for row in arguments.rows])
        rows = {row: options_of(data, ROWS[row][0], **ROWS[row][1]) for row in arguments.rows}
    released = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'client'}"}
    timing = arguments.seconds, arguments.cold
    print("| Workload | Thousand records a second | 0.1.0 | Ratio | Anonymous MB | 0.1.0 |")
    with private_network():
        for name, options in rows.items():
            compare(name, data, released, options, arguments.runs, timing)


if __name__ == "__main__":
    main()
