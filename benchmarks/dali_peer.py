"""Time NVIDIA DALI on the CPU: `dali_peer.py DIR WORKLOAD SECONDS`. Prints records a second.

It needs only DALI (`pip install nvidia-dali-cuda120`) and no GPU. DALI checks no checksums.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from nvidia.dali import fn, pipeline_def, tfrecord

_FRAMING_BYTES = 16


def write_index(path, folder):
    """DALI needs each record's offset and size in a text file."""
    lines, offset = [], 0
    with path.open("rb") as file:
        while length := file.read(8):
            size = int.from_bytes(length, "little") + _FRAMING_BYTES
            lines.append(f"{offset} {size}\n")
            offset = file.seek(offset + size)
    (index := Path(folder, path.name)).write_text("".join(lines))
    return str(index)


@pipeline_def(num_threads=len(os.sched_getaffinity(0)), device_id=None)
def photos(paths, indexes, recipe, buffer_size):
    features = {
        "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
        "label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    record = fn.readers.tfrecord(
        path=paths,
        index_path=indexes,
        features=features,
        random_shuffle=True,
        initial_fill=buffer_size,
    )
    if recipe["crop"] == "random":
        image = fn.resize(fn.decoders.image_random_crop(record["image"]), size=recipe["size"])
        image = fn.flip(image, horizontal=fn.random.coin_flip())
    else:
        image = fn.resize(fn.decoders.image(record["image"]), resize_shorter=recipe["resize"])
        image = fn.crop(image, crop=recipe["size"])
    return image, record["label"]


def main(root, workload, seconds):
    options = json.loads(Path(root, workload, "stream.json").read_text())
    paths = sorted(Path(root).glob(options["file_pattern"]))
    recipe, batch_size = options["features"]["image"]["decode"], options["batch_size"]
    with tempfile.TemporaryDirectory() as folder:
        files = [str(path) for path in paths], [write_index(path, folder) for path in paths]
        pipeline = photos(*files, recipe, options["file_buffer_size"], batch_size=batch_size)
        pipeline.run()
        for span in (1.0, float(seconds)):  # the first span is the warm-up
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < span:
                count += len(pipeline.run()[0])
    print(count / elapsed)


if __name__ == "__main__":
    main(*sys.argv[1:])
