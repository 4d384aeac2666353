"""Writing against TensorFlow, the memory of `convert`, and how soon `local` gives a batch.

python -m benchmarks.writing [rates] [memory] [start]
"""

import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import recordfeed

ROUNDS = 3
FIRST_BATCH = """
import sys, time
start = time.perf_counter()
import recordfeed
client = recordfeed.local(sys.argv[1])
next(iter(client.stream("train-*", features={"id": "int64"}, batch_size=1024)))
print(time.perf_counter() - start)
"""


def tabular(count):
    """The workload of that name: a label, 13 floats, 26 ids, and one value in ten missing."""
    random = np.random.default_rng(0)
    columns = {f"f{n}": random.normal(size=count) for n in range(13)}
    columns |= {f"c{n}": random.integers(10 ** (1 + n % 7), size=count) for n in range(26)}
    columns = {key: pa.array(v, mask=random.random(count) < 0.1) for key, v in columns.items()}
    return pa.table({"id": np.arange(count), "label": random.integers(2, size=count), **columns})


def rows_of(table):
    return [{k: v for k, v in row.items() if v is not None} for row in table.to_pylist()]


def rates(folder):
    import tensorflow as tf

    table = tabular(200_000)
    rows = rows_of(table.slice(0, 10_000))

    def feature(value):
        if type(value) is float:
            return tf.train.Feature(float_list=tf.train.FloatList(value=[value]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))

    def with_tensorflow():
        with tf.io.TFRecordWriter(str(folder / "tensorflow")) as writer:
            for row in rows:
                features = tf.train.Features(feature={k: feature(v) for k, v in row.items()})
                writer.write(tf.train.Example(features=features).SerializeToString())
        return len(rows)

    def with_write():
        with recordfeed.Writer(folder / "rows", overwrite=True) as writer:
            for row in rows:
                writer.write(row)
        return writer.records

    def with_write_batch():
        with recordfeed.Writer(folder / "batches", overwrite=True) as writer:
            for batch in table.to_batches(8192):
                writer.write_batch(batch)
        return writer.records

    ways = {"TFRecordWriter": with_tensorflow, "write": with_write, "write_batch": with_write_batch}
    measured = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):  # the first warms up
        for name, way in ways.items():
            start = time.perf_counter()
            measured[name].append(way() / (time.perf_counter() - start))
    medians = {name: statistics.median(each[1:]) for name, each in measured.items()}
    for name, rate in medians.items():
        print(f"{name:15}{rate:10,.0f} records a second {rate / medians['TFRecordWriter']:6.1f}x")


def memory(folder):
    """The peak of what is not mapped from files, since the system can take those pages back."""
    table = tabular(150_000)
    lines = "".join(json.dumps(row) + "\n" for row in rows_of(table.slice(0, 10_000))).encode()
    packed = gzip.compress(lines, 1)
    for times in (1, 10):
        (folder / f"{times}.jsonl.gz").write_bytes(packed * 4 * times)
        pq.write_table(pa.concat_tables([table] * times), folder / f"{times}.parquet")
    for source in ("{}.jsonl.gz", "{}.parquet", "out{}-*"):
        for times in (1, 10):
            command = [sys.executable, "-m", "recordfeed_server", "convert", "--overwrite"]
            command += [source.format(times), f"out{times}"]
            start, peak = time.perf_counter(), 0
            with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
                while process.poll() is None:
                    usage = process.memory_info()
                    peak = max(peak, usage.rss - getattr(usage, "shared", 0))
                    time.sleep(0.01)
                records = process.stdout.read().split()[1]
            took = f"{time.perf_counter() - start:5.1f} s, {peak / 2**20:4.0f} MiB at most"
            print(f"convert {source.format(times):12}{records:>10} records in {took}")


def start(folder):
    with recordfeed.Writer(folder / "train") as writer:
        writer.write_batch(tabular(50_000))
    subprocess.run([sys.executable, "-m", "recordfeed_engine.core.warmup"], check=True)
    command = [sys.executable, "-c", FIRST_BATCH, folder]
    seconds = [float(subprocess.check_output(command)) for _ in range(1 + ROUNDS)]
    print(f"local's first batch, from before the import: {statistics.median(seconds[1:]):.2f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("rates", "memory", "start"):
        with tempfile.TemporaryDirectory() as scratch:
            {"rates": rates, "memory": memory, "start": start}[name](Path(scratch))
