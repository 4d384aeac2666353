#!/usr/bin/env python3
"""Write the five benchmark datasets: `workloads.py DIR [SCALE]`. Needs numpy and crc32c.

Each dataset is 16 shards beside a `stream.json`, the stream options to read it with.
Every record has a unique int64 feature `id`, counted from 0 in sorted-file order.
"""

import gzip
import json
import struct
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from crc32c import crc32c

SHARDS = 16
Rng = np.random.Generator
Body = tuple[bytes, bytes]  # feature entries, feature-list entries


def varint(value: int) -> bytes:
    out = bytearray()
    value &= (1 << 64) - 1
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes(out) + bytes([value])


def field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + varint(len(payload)) + payload


def ints(values: Iterable[int]) -> bytes:
    return field(3, field(1, b"".join(varint(int(v)) for v in values)))


def floats(values: Iterable[float]) -> bytes:
    return field(2, field(1, np.asarray(list(values), "<f4").tobytes()))


def blob(value: bytes) -> bytes:
    return field(1, field(1, value))


def entry(key: str, value: bytes) -> bytes:
    return field(1, field(1, key.encode()) + field(2, value))


def frame(record: bytes) -> bytes:
    def masked(data: bytes) -> bytes:
        crc = crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    length = struct.pack("<Q", len(record))
    return length + masked(length) + record + masked(record)


def tabular(rng: Rng) -> Body:
    """Click-log shape: a label, 13 floats, 26 hashed ids; one value in ten is missing."""
    entries = [entry(f"f{i}", floats([rng.normal()])) for i in range(13)]
    entries += [entry(f"c{i}", ints([rng.integers(10 ** (1 + i % 7))])) for i in range(26)]
    kept = [e for e in entries if rng.random() > 0.1]
    return entry("label", ints([rng.integers(2)])) + b"".join(kept), b""


def tokens(rng: Rng) -> Body:
    """Language-model shape: 256 to 2047 token ids, log-uniform over a 50k vocabulary."""
    return entry("tokens", ints(np.exp(rng.random(rng.integers(256, 2048)) * np.log(50_000)))), b""


def images(rng: Rng) -> Body:
    """ImageNet shape: about 110 KB of incompressible bytes and a label."""
    image = blob(rng.bytes(int(rng.integers(60_000, 160_000))))
    return entry("image", image) + entry("label", ints([rng.integers(1000)])), b""


def sequences(rng: Rng) -> Body:
    """Click-history shape, a SequenceExample: 10 to 99 steps of an item and four floats."""
    steps = int(rng.integers(10, 100))
    items = b"".join(field(1, ints([rng.integers(10**6)])) for _ in range(steps))
    signals = b"".join(field(1, floats(rng.normal(size=4))) for _ in range(steps))
    context = entry("user", ints([rng.integers(10**8)]))
    return context, entry("item", items) + entry("signal", signals)


INT = {"dtype": "int64", "shape": []}
TABULAR = {
    "batch_size": 1024,
    "features": {"id": INT, "label": INT}
    | {f"f{i}": {"dtype": "float32", "shape": [], "default": 0} for i in range(13)}
    | {f"c{i}": INT | {"default": -1} for i in range(26)},
}
TOKENS = {
    "batch_size": 128,
    "features": {"id": INT, "tokens": {"dtype": "int64", "kind": "ragged"}},
}
IMAGES = {
    "batch_size": 64,
    "file_buffer_size": 1000,
    "features": {"id": INT, "label": INT, "image": {"dtype": "string", "shape": []}},
}
SEQUENCES = {
    "batch_size": 256,
    "features": {"id": INT, "user": INT},
    "sequence_features": {"item": INT, "signal": {"dtype": "float32", "shape": [4]}},
}

# name: (record maker, distinct bodies, records at scale 1, stream options)
WORKLOADS: dict[str, tuple[Callable[[Rng], Body], int, int, dict[str, object]]] = {
    "tabular": (tabular, 20_000, 800_000, TABULAR),
    "tabular-gzip": (tabular, 20_000, 320_000, TABULAR | {"compression_type": "GZIP"}),
    "tokens": (tokens, 4_000, 240_000, TOKENS),
    "images": (images, 500, 9_600, IMAGES),
    "sequences": (sequences, 5_000, 240_000, SEQUENCES),
}


def write(root: Path, name: str, scale: float) -> None:
    make, distinct, records, options = WORKLOADS[name]
    rng = np.random.default_rng(0)
    per_shard = max(1, int(records * scale) // SHARDS)
    bodies = [make(rng) for _ in range(min(distinct, per_shard * SHARDS))]
    (root / name).mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        frames = []
        for record_id in range(shard * per_shard, (shard + 1) * per_shard):
            features, lists = bodies[record_id % len(bodies)]
            record = field(1, entry("id", ints([record_id])) + features)
            frames.append(frame(record + (field(2, lists) if lists else b"")))
        data = b"".join(frames)
        if options.get("compression_type") == "GZIP":
            data = gzip.compress(data, 6, mtime=0)
        (root / name / f"part-{shard:05d}-of-{SHARDS:05d}.tfrecord").write_bytes(data)
    stream = {"file_pattern": f"{name}/part-*"} | options
    (root / name / "stream.json").write_text(json.dumps(stream, indent=1))
    print(f"{name}: {per_shard * SHARDS} records")


if __name__ == "__main__":
    for workload in WORKLOADS:
        write(Path(sys.argv[1]), workload, float(sys.argv[2]) if len(sys.argv) > 2 else 1.0)
