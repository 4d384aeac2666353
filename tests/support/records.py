"""Writes records and files with none of the product's code."""

import gzip
import struct
import zlib

import numpy as np
from crc32c import crc32c

from benchmarks.workloads import blob, entry, field, floats, frame, ints, varint

__all__ = ["blob", "entry", "field", "floats", "frame", "ints", "varint"]

COMPRESSORS = {"": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}


def feature(values):
    """A Feature of the kind that its first value has. None has no kind; bytes are used as is."""
    if values is None or isinstance(values, bytes):
        return values or b""
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    return floats(values) if isinstance(values[0], float | np.floating) else ints(values)


def example(features=None, lists=None, **named):
    features = (features or {}) | named
    context = b"".join(entry(key, feature(values)) for key, values in features.items())
    steps = b"".join(
        entry(key, b"".join(field(1, feature(step)) for step in steps))
        for key, steps in (lists or {}).items()
    )
    return field(1, context) + (field(2, steps) if lists is not None else b"")


def header_declaring(length):
    packed = struct.pack("<Q", length)
    crc = crc32c(packed)
    return packed + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_records(path, records, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS[compression](b"".join(map(frame, records))))
    return path


def write_ids(folder, sizes, compression="", padding=0):
    """One file for each size, of Examples whose `id` counts up. Returns each file's ids."""
    files, first = [], 0
    for index, size in enumerate(sizes):
        files.append(list(range(first, first := first + size)))
        records = [example(id=[n], pad=[bytes(padding * (n % 7))]) for n in files[-1]]
        write_records(folder / f"part-{index:05d}", records, compression)
    return files


def flip_bit(path, byte, bit=0):
    data = bytearray(path.read_bytes())
    data[byte] ^= 1 << bit
    path.write_bytes(data)
