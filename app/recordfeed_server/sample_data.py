"""The demo's dataset: small pictures of coloured shapes, with labels."""

import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import recordfeed
from recordfeed_engine.core.tensors.types import Array

_SHARDS, _RECORDS_PER_SHARD, _SIDE = 4, 500, 32
_NAMES = (b"disc", b"square", b"diamond")
_NORMS = (2, np.inf, 1)


def write_sample(folder: Path) -> None:
    """The examples hold a shard out, so each has the same number of records, not of bytes."""
    random = np.random.default_rng(0)
    for shard in range(_SHARDS):
        with recordfeed.Writer(folder / "part") as writer:
            for _ in range(_RECORDS_PER_SHARD):
                writer.write(_record(random))
        writer.paths[0].replace(folder / f"train-{shard:05d}-of-{_SHARDS:05d}.tfrecord")


def _record(random: np.random.Generator) -> dict[str, Any]:
    label, radius = int(random.integers(len(_NAMES))), random.uniform(5, 13)
    centre = random.uniform(radius, _SIDE - radius, 2)
    distance = np.linalg.norm(np.indices((_SIDE, _SIDE)).T - centre, _NORMS[label], axis=-1)
    pixels = np.where(distance[..., None] <= radius, random.integers(0, 200, 3), 245)
    return {
        "label": label,
        "name": _NAMES[label],
        "radius": radius,
        "centre": centre,
        "image": _png(pixels.astype(np.uint8)),
        "tokens": random.integers(1000, size=random.integers(1, 8)),
    }


def _png(pixels: Array) -> bytes:
    def section(kind: bytes, content: bytes) -> bytes:
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    header = section(b"IHDR", struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + section(b"IDAT", zlib.compress(rows))
        + section(b"IEND", b"")
    )
