"""The orders of records as docs/order.md states them, in plain Python."""

import hashlib
import math
from fractions import Fraction

MASK = (1 << 64) - 1


def key_of(purpose, seed, epoch, source=None):
    text = f"{purpose}:{seed}:{epoch}" + ("" if source is None else f":{source}")
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def split_mix(key, counter):
    word = (key + (counter + 1) * 0x9E3779B97F4A7C15) & MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


def draw(purpose, seed, epoch, counter, below, source=None):
    return split_mix(key_of(purpose, seed, epoch, source), counter) % below


def permuted(items, purpose, seed, epoch, source=None):
    items = list(items)
    for first in range(len(items) - 1):
        other = first + draw(purpose, seed, epoch, first, len(items) - first, source)
        items[first], items[other] = items[other], items[first]
    return items


def feistel(place, count, key):
    bits = max((count - 1).bit_length(), 8)
    while True:
        low_bits = bits // 2
        for round_number in range(8):
            high_bits = bits - low_bits
            high, low = divmod(place, 2**low_bits)
            high ^= split_mix(key, 8 * low + round_number) % 2**high_bits
            place, low_bits = low * 2**high_bits + high, high_bits
        if place < count:
            return place


def global_order(records, epoch=0, seed=301, source=None):
    key = key_of("global", seed, epoch, source)
    return [records[feistel(place, len(records), key)] for place in range(len(records))]


def interleaved(files, parallelism):
    lanes, waiting = [list(file) for file in files[:parallelism]], files[parallelism:]
    while lanes:
        following = []
        for lane in lanes:
            yield from lane[:16]
            if len(lane) >= 16:
                following.append(lane[16:])
            elif waiting:
                following.append(list(waiting.pop(0)))
        lanes = following


def epoch_order(
    files,
    epoch=0,
    file_random_seed=301,
    file_buffer_size=10_000,
    file_parallelism=16,
    file_shuffle_shift_ratio=0,
    shuffle=True,
    source=None,
):
    if not shuffle:
        return [record for file in files for record in file]
    files = permuted(files, "files", file_random_seed, epoch, source)
    shift = math.floor(Fraction(str(file_shuffle_shift_ratio)) * len(files))
    buffer, out = [], []
    for entered, record in enumerate(interleaved(files[shift:] + files[:shift], file_parallelism)):
        if entered < file_buffer_size:
            buffer.append(record)
        else:
            slot = draw("buffer", file_random_seed, epoch, entered, file_buffer_size, source)
            out.append(buffer[slot])
            buffer[slot] = record
    return out + permuted(buffer, "drain", file_random_seed, epoch, source)
