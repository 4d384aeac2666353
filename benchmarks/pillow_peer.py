"""Time the usual PyTorch loader: `python -m benchmarks.pillow_peer DIR WORKLOAD SECONDS`.

A DataLoader has a worker for each core, and Pillow takes torchvision's steps. To its advantage, the
JPEGs are already in memory, and stay uint8. Prints records a second.
"""

import io
import math
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tfrecord.reader import tfrecord_loader

from benchmarks.datasets import options_of
from benchmarks.measure import rate


def random_box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if columns <= width and rows <= height:
            left, top = random.randint(0, width - columns), random.randint(0, height - rows)
            return left, top, left + columns, top + rows
    return centered(width, height, *[min(width, height)] * 2)


def centered(width, height, columns, rows):
    left, top = (width - columns) // 2, (height - rows) // 2
    return left, top, left + columns, top + rows


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths, recipe):
        self.records = [record for path in paths for record in tfrecord_loader(str(path), None)]
        self.recipe = recipe

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record, size = self.records[index], self.recipe["size"][::-1]
        image = Image.open(io.BytesIO(record["image"])).convert("RGB")
        if self.recipe["crop"] == "random":
            image = image.crop(random_box(*image.size)).resize(size, Image.Resampling.BILINEAR)
        else:
            sides = [side * self.recipe["resize"] // min(image.size) for side in image.size]
            image = image.resize(sides, Image.Resampling.BILINEAR).crop(centered(*sides, *size))
        if self.recipe.get("flip") and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), int(record["label"][0])


def main(root, workload, seconds):
    options = options_of(root, workload)
    paths = sorted(Path(root).glob(options["file_pattern"]))
    photos = Photos(paths, options["features"]["image"]["decode"])
    loader = torch.utils.data.DataLoader(
        photos,
        options["batch_size"],
        sampler=torch.utils.data.RandomSampler(photos, num_samples=1 << 30),
        num_workers=len(os.sched_getaffinity(0)),
    )
    batches = iter(loader)
    print(rate(lambda: len(next(batches)[1]), float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
