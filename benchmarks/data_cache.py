"""`python -m benchmarks.data_cache DATA_DIR`: the data cache, on a mock store that adds 30 ms.

It needs root, for a network namespace, and about 5 GB in the temporary folder.
"""

import gzip
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import recordfeed
from benchmarks import measure
from benchmarks.datasets import options_of, write_missing
from benchmarks.network import private_network
from benchmarks.server import ServerProcess
from benchmarks.slow_store import SlowStore

RUNS = 3


@contextmanager
def bucket_server(folder, scratch, *flags):
    flags = "--state-dir", scratch / "state", "--data-cache", scratch / "cache", *flags
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    with (
        SlowStore(folder) as store,
        ServerProcess("s3://bucket", *flags, env=store.env()) as server,
    ):
        yield server, store


def fetched_by_epochs(server, store, options, first, count):
    before = store.counts["bytes"]
    for _ in recordfeed.Client(server.url).stream(**options, start_epoch=first, num_epochs=count):
        pass
    return store.counts["bytes"] - before


def epochs(data, scratch):
    """Both forms hold the same records, so that their rates can be compared."""
    options = options_of(data, "tabular") | {"file_pattern": "part-*"}
    for name in ("plain", "gzip"):
        (scratch / name).mkdir()
    for path in Path(data, "tabular-gzip").glob("part-*"):
        shutil.copyfile(path, scratch / "gzip" / path.name)
        (scratch / "plain" / path.name).write_bytes(gzip.decompress(path.read_bytes()))
    sizes = {
        name: sum(f.stat().st_size for f in (scratch / name).iterdir())
        for name in ("plain", "gzip")
    }
    with ServerProcess(scratch / "plain", "--state-dir", scratch / "state") as local:
        for name, size in sizes.items():
            with bucket_server(scratch / name, scratch) as (server, store):
                fetched = fetched_by_epochs(server, store, options, 0, 5)
                print(f"{name}: five epochs fetch {fetched / 1e6:,.0f} MB of {size / 1e6:,.0f}")
                for shuffle in (True, "global"):
                    own = options | {"shuffle": shuffle}
                    runs = [
                        [measure.ours(each.url, own, 1.5) for each in (server, local)]
                        for _ in range(RUNS)
                    ]
                    cached, plain = map(median, zip(*runs, strict=True))
                    print(f"{name}, {shuffle=}: {cached / plain:.2f} of local")
    half = "--data-cache-bytes", sizes["plain"] // 2
    with bucket_server(scratch / "plain", scratch, *half) as (server, store):
        later = [fetched_by_epochs(server, store, options, epoch, 1) for epoch in range(4)][1:]
        print(f"half the size: at least {1 - max(later) / sizes['plain']:.0%} of an epoch cached")


def resume(data, scratch):
    """One gzip shard that inflates to 2 GB, made of the same member again and again."""
    options = options_of(data, "tabular") | {"file_pattern": "shard", "num_epochs": 1}
    member = next(Path(data, "tabular-gzip").glob("part-*")).read_bytes()
    (scratch / "large").mkdir()
    (scratch / "large/shard").write_bytes(
        member * -(-2_000_000_000 // len(gzip.decompress(member)))
    )
    with bucket_server(scratch / "large", scratch) as (server, _):
        client = recordfeed.Client(server.url)
        cursors = [batch.cursor for batch in client.stream(**options)]
        for share in (0.03, 0.97):
            seconds = []
            for _ in range(9):
                start = time.perf_counter()
                list(
                    client.stream(
                        **options, cursor=cursors[int(share * len(cursors))], max_batches=1
                    )
                )
                seconds.append(time.perf_counter() - start)
            print(f"a 2 GB gzip shard resumes at {share:.0%} in {1000 * median(seconds):.0f} ms")


if __name__ == "__main__":
    write_missing(sys.argv[1], ["tabular", "tabular-gzip"])
    with private_network(), tempfile.TemporaryDirectory() as folder:
        epochs(sys.argv[1], Path(folder))
        resume(sys.argv[1], Path(folder))
