"""Globally shuffled clips of robot episodes, beside tf.data with a buffer of 100,000 frames.

    python -m benchmarks.clips [lengths] [memory] [tensorflow]     # all three by default

Each frame has two JPEG cameras and an action. A clip has a history of 2 from each camera, and 16
actions. It needs 3 GB of disk and, for tf.data, about 6 GB of memory.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import recordfeed
from benchmarks.server import ServerProcess

CAMERAS = {"primary": 256, "wrist": 128}  # pixels a side, as Octo has them
HISTORY, HORIZON, ACTION_SIZE = 2, 16, 7
BATCH, BUFFER_FRAMES, VIEWS = 64, 100_000, 40
DATASETS = {"short": (300, 30), "long": (30, 300), "many": (300, 300)}  # episodes, and frames
FEATURES = {
    **{name: {"dtype": "string", "kind": "ragged", "decode": {"image": "rgb"}} for name in CAMERAS},
    "action": {"dtype": "float32", "kind": "ragged", "shape": [ACTION_SIZE]},
}
OFFSETS = {name: list(range(1 - HISTORY, 1)) for name in CAMERAS} | {"action": list(range(HORIZON))}


def jpeg(random, side):
    """Noise at several scales, which compresses about as a photograph does."""
    pixels = np.full((side, side, 3), 128.0)
    for cells in (4, 16, 64, side):
        noise = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        pixels += (np.asarray(noise.resize((side, side))) - 128.0) / cells**0.5
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        out := io.BytesIO(), "JPEG", quality=90
    )
    return out.getvalue()


def write_datasets(root, names):
    random = np.random.default_rng(0)
    views = {name: [jpeg(random, side) for _ in range(VIEWS)] for name, side in CAMERAS.items()}
    for name in names:
        episodes, frames = DATASETS[name]
        with recordfeed.Writer(root / name) as writer:
            for _ in range(episodes):
                shown = random.integers(VIEWS, size=frames)
                cameras = {camera: [own[at] for at in shown] for camera, own in views.items()}
                writer.write(cameras | {"action": random.random((frames, ACTION_SIZE), np.float32)})


def anonymous_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def measure(batches, pid, seconds):
    """Return clips a second, CPU microseconds a clip, and the median anonymous MiB of `pid`."""
    for _ in islice(batches, 8):
        pass
    process, memory = psutil.Process(pid), []
    start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        memory.append(anonymous_mib(pid))
    clips = BATCH * len(memory)
    return clips / elapsed, (sum(process.cpu_times()[:2]) - cpu) / clips * 1e6, np.median(memory)


def ours(root, name, seconds):
    """The index is built first, by another server, so that its garbage is not measured."""
    options = {"features": FEATURES, "clips": {"offsets": OFFSETS}, "shuffle": "global"}
    state = root / "state" / name
    for duration in (None, seconds):
        with ServerProcess(root, "--state-dir", state) as server:
            batches = iter(
                recordfeed.Client(server.url).stream(f"{name}-*", batch_size=BATCH, **options)
            )
            assert next(batches)["primary"].shape == (BATCH, HISTORY, 256, 256, 3)
            measured = duration and measure(batches, server.process.pid, duration)
            batches.close()
    index = sum(path.stat().st_size for path in state.rglob("*.lengths*")) / 2**20
    show(f"recordfeed, {DATASETS[name][0]} episodes of {DATASETS[name][1]}", *measured, index)
    return measured


def tensorflow(root, name, seconds):
    """As Octo's loader does it: cut clips of encoded JPEGs, shuffle them, and decode."""
    import tensorflow as tf

    def clips_of(record):
        specs = dict.fromkeys(CAMERAS, tf.io.RaggedFeature(tf.string))
        episode = tf.io.parse_single_example(
            record, specs | {"action": tf.io.RaggedFeature(tf.float32)}
        )
        episode["action"] = tf.reshape(episode["action"], [-1, ACTION_SIZE])
        frames, clips = tf.shape(episode["action"])[0], {}
        for key, offsets in OFFSETS.items():
            wanted = tf.range(frames)[:, None] + offsets
            within = tf.clip_by_value(wanted, 0, frames - 1)
            clips |= {key: tf.gather(episode[key], within), f"{key}_is_pad": wanted != within}
        return clips

    def decoded(clip):
        return clip | {
            key: tf.stack([tf.io.decode_jpeg(clip[key][at], 3) for at in range(HISTORY)])
            for key in CAMERAS
        }

    auto, files = tf.data.AUTOTUNE, sorted(map(str, root.glob(f"{name}-*")))
    episodes = tf.data.TFRecordDataset(files, num_parallel_reads=auto).repeat()
    clips = episodes.map(clips_of, auto).unbatch().shuffle(BUFFER_FRAMES)
    batches = clips.map(decoded, auto, deterministic=False).batch(BATCH).prefetch(2)
    return measure(iter(batches), psutil.Process().pid, seconds)


def show(name, rate, cpu, memory, index=None):
    index = "" if index is None else f"{index:.1f}"
    print(f"| {name} | {rate:,.0f} | {cpu:,.0f} | {memory:,.0f} | {index} |", flush=True)


def beside_tensorflow(root, runs, seconds):
    rates = []
    for _ in range(runs):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            peer = apart.submit(tensorflow, root, "long", seconds).result()
        show("tf.data, 30 episodes of 300", *peer)
        rates.append((ours(root, "long", seconds)[0], peer[0]))
    own, theirs = np.median(rates, axis=0)
    print(f"By the medians, {own:,.0f} and {theirs:,.0f}, recordfeed runs at {own / theirs:.2f}x")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=["lengths", "memory", "tensorflow"])
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--runs", type=int, default=5, help="beside tf.data, in turn")
    args = parser.parse_args()
    names = ["long"] + ["short"] * ("lengths" in args.parts) + ["many"] * ("memory" in args.parts)
    with tempfile.TemporaryDirectory() as folder:
        write_datasets(root := Path(folder), names)
        print("| Loader | Clips a second | CPU µs a clip | Anonymous MiB | Index MiB |")
        print("| --- | --- | --- | --- | --- |")
        found = {name: ours(root, name, args.seconds) for name in names}
        if "tensorflow" in args.parts:
            beside_tensorflow(root, args.runs, args.seconds)
    if "short" in found:
        ratio = found["long"][1] / found["short"][1]
        print(
            f"A clip of 300 frames' episodes takes {ratio:.2f} times the CPU of one of 30 frames'"
        )
    if "many" in found:
        print(f"Ten times the episodes add {found['many'][2] - found['long'][2]:.0f} MiB")


if __name__ == "__main__":
    main()
