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
    command = [sys.executable, "-P", "-c", _TRAINER, request]
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for the datasets")
    parser.add_argument("checkout", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache")
    arguments = parser.parse_args()
    data, checkout = arguments.data.resolve(), arguments.checkout.resolve()
    write_missing(data, [ROWS[row][0] for row in arguments.rows])
    released = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'client'}"}
    print("| Workload | Thousand records a second | 0.1.0 | Ratio | Anonymous MB | 0.1.0 |")
    with private_network():
        for row in arguments.rows:
            workload, changes, _ = ROWS[row]
            options = options_of(data, workload, **changes)
            files = list(data.glob(options["file_pattern"]))
            timing = arguments.seconds, arguments.cold
            # Each row has new servers, so that its memory is not what earlier rows left behind.
            with ServerProcess(data) as new, ReleasedServer(data, env=released) as old:
                runs = [
                    [
                        run_once(new, os.environ, options, files, *timing),
                        run_once(old, released, options, files, *timing),
                    ]
                    for _ in range(arguments.runs)
                ]
            (ours, our_memory), (theirs, their_memory) = (
                map(median, zip(*own, strict=True)) for own in zip(*runs, strict=True)
            )
            rates = f"{ours / 1000:,.1f} | {theirs / 1000:,.1f} | {ours / theirs:.2f}x"
            print(f"| {row} | {rates} | {our_memory:.0f} | {their_memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
