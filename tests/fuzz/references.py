"""Checks of the other kernels, for a process in which they were compiled another way."""

import hashlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from recordfeed_engine.batch.messages.json_format import tensors_json
from recordfeed_engine.core.tensors.types import Strings
from recordfeed_engine.files.reading.kernels import checksum
from recordfeed_engine.order.reference_kernels import ADDRESS, COLUMNS, SIZE
from recordfeed_engine.stream.fetch_kernels import MAPPED, gather_checked
from tests.support.engine import ids_of, stream
from tests.support.order import epoch_order
from tests.support.pictures import decoded, saved
from tests.support.records import frame, write_ids

_THREE_WAY_STRETCH = 3072


def check_crc():
    data = random.Random(0).randbytes(3 * _THREE_WAY_STRETCH + 100)
    for around in range(0, len(data), _THREE_WAY_STRETCH):
        for length in range(max(around - 70, 0), around + 70):
            for start in (0, 1, 7):
                piece = np.frombuffer(data, np.uint8, length, start)
                expected = int.from_bytes(frame(piece.tobytes())[-4:], "little")
                assert checksum(piece) == expected, (start, length)


def check_gathering():
    """Long records are checked as they are copied. A wrong bit anywhere must show."""
    rng = random.Random(0)
    around = [0, 8 * 1024, *range(3 * _THREE_WAY_STRETCH, 40_000, _THREE_WAY_STRETCH)]
    sizes = [abs(size + more) for size in around for more in (-9, -1, 0, 1, 64)]
    records = [rng.randbytes(size) for size in rng.sample(sizes * 3, 3 * len(sizes))]
    frames = [np.frombuffer(frame(record), np.uint8).copy() for record in records]
    for is_damaged in (False, True):
        references = np.zeros((len(frames), COLUMNS), np.int64)
        references[:, ADDRESS] = [each.ctypes.data + 12 for each in frames]
        references[:, SIZE] = list(map(len, records))
        for each in frames[::2] if is_damaged else ():
            each[rng.randrange(len(each))] ^= 1 << rng.randrange(8)
        states, bounds = np.full(len(frames), MAPPED), np.empty(len(frames) + 1, np.int64)
        out = np.empty(references[:, SIZE].sum(), np.uint8)
        gather_checked(references, states, bounds, out)
        for row, record in enumerate(records):
            is_sound = not is_damaged or row % 2 == 1
            assert (states[row] == MAPPED) == is_sound, len(record)
            copied = out[bounds[row] : bounds[row + 1]].tobytes()
            assert copied == (record if is_sound else bytes(len(record)))


def check_shuffle_buffer():
    with tempfile.TemporaryDirectory() as folder:
        files = write_ids(Path(folder), [700, 0, 1, 16, 900, 33], padding=150)
        for size, parallelism in ((1, 1), (7, 2), (300, 4), (1100, 3), (5000, 16)):
            order = {"file_buffer_size": size, "file_parallelism": parallelism}
            batches, _ = stream(folder, batch_size=37, num_epochs=2, **order)
            expected = [n for epoch in (0, 1) for n in epoch_order(files, epoch, **order)]
            assert ids_of(batches) == expected, order


def check_images():
    """Random choices and resized pixels are the same on every CPU, and in every release."""
    pixels = (np.arange(375 * 500 * 3).reshape(375, 500, 3) ** 2 % 251).astype(np.uint8)
    train = {"image": "rgb", "size": [224, 224], "crop": "random", "flip": True, "box": True}
    found = decoded([saved(pixels, "BMP")] * 3, train, [0, 301, 2**63 - 1])
    assert found["x_box"].tolist() == [
        [19, 48, 304, 322, 1],
        [30, 206, 303, 277, 0],
        [89, 28, 151, 161, 0],
    ]
    assert hashlib.sha256(found["x"]).hexdigest()[:16] == "d1189288a92d5aca"


def check_json_strings():
    for size in range(40):  # the escapes outgrow the first guess at the output's size
        text = "\0" * size + "é"
        assert json.loads(tensors_json(Strings.of([text.encode()])))["values"] == [text]
