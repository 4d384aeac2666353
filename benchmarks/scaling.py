"""How the server behaves as things grow: `python -m benchmarks.scaling DATA [PART ...]`."""

import http.client
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median

import psutil

import recordfeed
from benchmarks import datasets, measure
from benchmarks.datasets import options_of
from benchmarks.server import ServerProcess
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.order import cursor_body
from recordfeed_engine.order.cursor import Cursors, unwrap
from recordfeed_engine.order.global_order import Permuted

MB = 1_000_000
_SAMPLES_PER_SECOND = 200


def memory_of(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / MB


def bytes_per_record(root, workload):
    size = sum(file.stat().st_size for file in Path(root, workload).glob("part-*"))
    return size / datasets.workloads.WORKLOADS[workload][2]


def consume(url, **options):
    return sum(batch.size for batch in recordfeed.Client(url).stream(**options))


def keys(root):
    rates = {"tabular": [], "long-keys": []}
    with ServerProcess(root) as server:
        for _ in range(3):
            for name, runs in rates.items():
                runs.append(measure.ours(server.url, options_of(root, name), 2))
    for name, runs in rates.items():
        print(f"{name}: {median(runs) * bytes_per_record(root, name) / MB:.0f} MB/s of records")


def _probe(port, seconds):
    connection, delays = http.client.HTTPConnection("127.0.0.1", port), []
    end = time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        delays.append(time.monotonic() - start)
        time.sleep(0.02)
    return delays


def _print_delays(what, seconds):
    delays = sorted(1000 * delay for delay in seconds)
    print(
        f"{what}, of {len(delays)}: median {median(delays):.0f} ms, "
        f"99% {delays[len(delays) * 99 // 100]:.0f} ms, longest {delays[-1]:.0f} ms"
    )


def many_streams(root):
    options = options_of(root, "tabular")
    counts, one, many, meanwhile, afterwards = [0] * 32, [], [], [], []

    def follow(url, index, until):
        for batch in recordfeed.Client(url).stream(file_random_seed=index, **options):
            counts[index] += batch.size
            if time.monotonic() > until:
                break

    # The probe has a process of its own, or it would time the followers' hold on the GIL.
    with ServerProcess(root) as server, ProcessPoolExecutor(1) as prober:
        for _ in range(3):
            one.append(measure.ours(server.url, options, 2))
            probing = prober.submit(_probe, server.port, 9)
            with ThreadPoolExecutor(32) as pool:
                until = time.monotonic() + 9
                followers = [pool.submit(follow, server.url, index, until) for index in range(32)]
                time.sleep(4)
                before, start = sum(counts), time.monotonic()
                time.sleep(4.5)
                many.append((sum(counts) - before) / (time.monotonic() - start))
                for follower in followers:
                    follower.result()
            meanwhile += probing.result()
            afterwards += _probe(server.port, 6)
    print(f"1 stream: {median(one):,.0f} records/s; 32 streams: {median(many):,.0f}")
    _print_delays("/healthz meanwhile", meanwhile)
    _print_delays("/healthz while their memory is given back", afterwards)


def memory(root):
    tenfold = {"file_pattern": datasets.link_copies(root, "tabular", 10), "num_epochs": 1}
    tenfold["allow"] = ["duplicate_files"]
    for label, workload, changes in (
        ("tabular, 1 epoch", "tabular", {"num_epochs": 1}),
        ("tabular, 2 epochs", "tabular", {"num_epochs": 2}),
        ("tabular, 20 epochs", "tabular", {"num_epochs": 20}),
        ("tabular, ten times the data", "tabular", tenfold),
        ("tabular, buffer of 400,000", "tabular", {"num_epochs": 2, "file_buffer_size": 400_000}),
        ("images, 2 epochs", "images", {"num_epochs": 2}),
        ("images, 20 epochs", "images", {"num_epochs": 20}),
        ("images, buffer of 5,000", "images", {"num_epochs": 2, "file_buffer_size": 5000}),
    ):
        options = options_of(root, workload, **changes)
        buffer = options.get("file_buffer_size", 10_000) * bytes_per_record(root, workload) / MB
        with ServerProcess(root) as server:
            idle, start = memory_of(server, "VmRSS"), time.perf_counter()
            consume(server.url, **options)
            seconds, added = time.perf_counter() - start, memory_of(server, "VmHWM") - idle
        print(
            f"{label}: idle {idle:.0f} MB, buffer {buffer:.0f} MB, "
            f"peak adds {added:.0f} MB, {seconds:.1f} s"
        )


def small_files(root):
    with ServerProcess(root) as server:
        for count in datasets.SMALL_FILES:
            pattern, runs = datasets.write_small_files(root, count), []
            for _ in range(3):
                start = time.perf_counter()
                consume(
                    server.url, **options_of(root, "tabular", file_pattern=pattern, num_epochs=1)
                )
                runs.append(time.perf_counter() - start)
            print(f"{count:,} small files: {median(runs):.2f} s an epoch")


def first_batch(root, options):
    """Seconds from the process's start, and from the request, on a fresh server."""
    start = time.perf_counter()
    with ServerProcess(root) as server:
        asked = time.perf_counter()
        next(iter(recordfeed.Client(server.url).stream(**options)))
        return time.perf_counter() - start, time.perf_counter() - asked


def start_and_resume(root):
    options = options_of(root, "tabular", num_epochs=1)
    with ServerProcess(root) as server:
        cursors = [batch.cursor for batch in recordfeed.Client(server.url).stream(**options)]
    cases = {"the start": None} | {f"{n}%": cursors[len(cursors) * n // 100] for n in (10, 90)}
    runs = {label: [] for label in cases}
    for _ in range(5):
        for label, cursor in cases.items():
            runs[label].append(first_batch(root, options | {"cursor": cursor}))
    for label, times in runs.items():
        whole, asked = map(median, zip(*times, strict=True))
        print(
            f"first batch from {label}: {whole:.2f} s after process start, "
            f"{1000 * asked:.0f} ms after the request"
        )


def ranks(root):
    """Ranks start a tenth of a second apart, then move in step, as in data-parallel training."""
    options = options_of(root, "tabular", num_epochs=3)
    with ServerProcess(root) as server:
        process, client = psutil.Process(server.process.pid), recordfeed.Client(server.url)
        for world_size in (1, 8):
            before, streams = process.io_counters().read_chars, []
            for rank in range(world_size):
                streams.append(iter(client.stream(rank=rank, world_size=world_size, **options)))
                next(streams[-1])
                time.sleep(0.1)
            steps = 1 + sum(1 for _ in zip(*streams, strict=True))
            print(
                f"{world_size} ranks, {steps} steps: "
                f"{(process.io_counters().read_chars - before) / MB:,.0f} MB read"
            )


def cost(root):
    for workload in ("tabular", "tabular-gzip", "sequences", "tokens", "images"):
        with ServerProcess(root) as server:
            process = psutil.Process(server.process.pid)
            before = sum(process.cpu_times()[:2])
            records = consume(server.url, **options_of(root, workload, num_epochs=3))
            print(
                f"{workload}: {records / (sum(process.cpu_times()[:2]) - before):,.0f} "
                "records a second of the server's CPU time"
            )


def light_request(root):
    """One small batch of a stream of its own, while four other processes stream flat out."""
    light = options_of(root, "tabular", batch_size=32, max_batches=1, shuffle=False)

    def delays(url):
        for _ in range(40):
            start = time.perf_counter()
            consume(url, **light)
            yield time.perf_counter() - start
            time.sleep(0.05)

    with ServerProcess(root) as server, ProcessPoolExecutor(4) as pool:
        _print_delays("a light request alone", list(delays(server.url)))
        for workload in ("tabular", "photos"):
            options = [options_of(root, workload, file_random_seed=seed) for seed in range(4)]
            heavy = [pool.submit(measure.ours, server.url, each, 7) for each in options]
            time.sleep(2)
            seconds = [delay for delay in delays(server.url) if not any(map(Future.done, heavy))]
            _print_delays(f"a light request beside four streams of {workload}", seconds)
            wait(heavy)


def large_index(root):
    """A hundred million records: a thousand links to one file of empty ones."""
    (folder := Path(root, "hundred-million")).mkdir(exist_ok=True)
    if not (folder / "0999").exists():
        (folder / "0000").write_bytes(datasets.frame(b"") * 100_000)
        for copy in range(1, 1000):
            (folder / f"{copy:04d}").hardlink_to(folder / "0000")
    options = {"file_pattern": folder.name, "shuffle": "global", "max_batches": 1}
    options["allow"] = ["duplicate_files"]
    with (
        tempfile.TemporaryDirectory() as state,
        ServerProcess(root, "--state-dir", state) as server,
    ):
        idle, start = memory_of(server, "VmRSS"), time.perf_counter()
        consume(server.url, **options)
        stored = sum(file.stat().st_size for file in Path(state).rglob("*.index")) / MB
        print(
            f"100 million records: indexed in {time.perf_counter() - start:.1f} s, {stored:.0f} MB "
            f"on disk, a peak of {memory_of(server, 'VmHWM') - idle:.0f} MB"
        )
        server.kill()
        idle = memory_of(server.start(), "VmRSS")
        first = next(iter(recordfeed.Client(server.url).stream(**options)))
        print(f"loaded by another server: a peak of {memory_of(server, 'VmHWM') - idle:.0f} MB")
        # Streaming that far would take minutes, and a cursor is only its place.
        body = cursor_body.read(unwrap(first.cursor)[1])
        digests = Source(None, _listed(folder), None).digests
        settings = {"shard_index": 0, "num_shards": 1, "file_random_seed": 301, "shuffle": "global"}
        settings |= zip(("files", "names", "sizes"), digests, strict=True)
        for percent in (10, 90):
            place = Permuted(0, percent * 1_000_000, body.numbers[-1])
            resumed, runs = options | {"cursor": Cursors(settings, {}, {}).write(place, 0)}, []
            for _ in range(9):
                start = time.perf_counter()
                consume(server.url, **resumed)
                runs.append(time.perf_counter() - start)
            print(f"a resume at {percent}%: {1000 * median(runs):.0f} ms")


def _listed(folder):
    return [
        File(f"{folder.name}/{each.name}", each.stat().st_size, "")
        for each in sorted(folder.iterdir())
    ]


def serial_shares(root):
    """Of the server's CPU time. It needs py-spy, and the right to trace a process."""
    for workload in ("tabular", "sequences", "tokens", "images", "photos"):
        with ServerProcess(root) as server, tempfile.NamedTemporaryFile("r") as samples:
            process = psutil.Process(server.process.pid)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(measure.ours, server.url, options_of(root, workload), 7)
                time.sleep(2)
                before = sum(process.cpu_times()[:2]), sum(process.threads()[0][1:])
                flags = f"--gil --nonblocking -r {_SAMPLES_PER_SECOND} -d 5 -f raw -p {process.pid}"
                command = [
                    Path(sys.executable).with_name("py-spy"),
                    "record",
                    *flags.split(),
                    "-o",
                    samples.name,
                ]
                subprocess.run(command, check=True, capture_output=True)
                cpu = sum(process.cpu_times()[:2]) - before[0]
                loop = sum(process.threads()[0][1:]) - before[1]
            held = sum(int(line.rpartition(" ")[2]) for line in samples) / _SAMPLES_PER_SECOND
        print(f"{workload}: GIL held {held / cpu:.0%}, event loop {loop / cpu:.0%}")


PARTS = [
    keys,
    many_streams,
    light_request,
    memory,
    small_files,
    start_and_resume,
    large_index,
    ranks,
    cost,
    serial_shares,
]

if __name__ == "__main__":
    datasets.write_missing(sys.argv[1])
    for part in PARTS:
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            part(sys.argv[1])
