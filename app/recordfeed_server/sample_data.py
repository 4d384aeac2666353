"""The demo's dataset: small pictures of coloured shapes, with labels."""

import struct
import zlib
from pathlib import Path

import numpy as np

from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.files.reading.framing import frame

_SHARDS, _RECORDS_PER_SHARD, _SIDE = 4, 500, 32
_NAMES = (b"disc", b"square", b"diamond")
_NORMS = (2, np.inf, 1)


def write_sample(folder: Path) -> None:
    random = np.random.default_rng(0)
    for shard in range(_SHARDS):
        records = b"".join(frame(_example(random)) for _ in range(_RECORDS_PER_SHARD))
        (folder / f"train-{shard:05d}-of-{_SHARDS:05d}.tfrecord").write_bytes(records)


def _example(random: np.random.Generator) -> bytes:
    label, radius = int(random.integers(len(_NAMES))), random.uniform(5, 13)
    centre = random.uniform(radius, _SIDE - radius, 2)
    distance = np.linalg.norm(np.indices((_SIDE, _SIDE)).T - centre, _NORMS[label], axis=-1)
    pixels = np.where(distance[..., None] <= radius, random.integers(0, 200, 3), 245)
    features = {
        b"label": {"int64_list": {"value": [label]}},
        b"name": {"bytes_list": {"value": [_NAMES[label]]}},
        b"radius": {"float_list": {"value": [radius]}},
        b"centre": {"float_list": {"value": centre}},
        b"image": {"bytes_list": {"value": [_png(pixels.astype(np.uint8))]}},
        b"tokens": {"int64_list": {"value": random.integers(1000, size=random.integers(1, 8))}},
    }
    entries = [{"key": key, "value": value} for key, value in features.items()]
    return bytes(protobuf_messages.Example(features={"entries": entries}).SerializeToString())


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
