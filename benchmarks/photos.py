"""The workloads of photographs: `python -m benchmarks.photos DIR`. Needs scikit-image.

The JPEGs of `photos` have ImageNet-like sizes, about 110 KB on average, and those of `large-photos`
have 12 megapixels. They are made from photographs in scikit-image's wheel: astronaut (NASA) and
rocket (SpaceX), in the public domain; coffee, chelsea, grass and gravel, CC0. The bytes repeat for
one version of numpy, Pillow and scikit-image.
"""

import io
import json
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from benchmarks.workloads import INT, SHARDS, blob, entry, field, frame, ints

COLOUR = ["astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg"]
TEXTURE = ["grass.png", "gravel.png"]
SIZES = {
    (500, 375): 0.36, (500, 333): 0.20, (375, 500): 0.11, (333, 500): 0.07, (500, 500): 0.05,
    (300, 225): 0.13, (640, 480): 0.045, (1024, 768): 0.022, (1600, 1200): 0.01,
    (2592, 1944): 0.003,
}  # fmt: skip
RECIPES = {
    "photos": {"image": "rgb", "size": [224, 224], "crop": "random", "flip": True},
    "photos-eval": {"image": "rgb", "size": [224, 224], "crop": "center", "resize": 256},
}
DISTINCT, PER_SHARD = 400, 300
LARGE_SIZE, LARGE_DISTINCT = (4000, 3000), 4


def photos(count: int, seed: int = 0, large: bool = False) -> Iterator[bytes]:
    folder = files("skimage") / "data"
    sources = {name: Image.open(str(folder / name)).convert("RGB") for name in COLOUR + TEXTURE}
    rng = np.random.default_rng(seed)

    def view(names: list[str], width: int, height: int) -> Image.Image:
        """Mirrored tiles, never enlarged: an enlarged photograph is smooth and decodes too fast."""
        image, zoom = sources[rng.choice(names)], rng.uniform(0.6, 1.0)
        pixels = np.asarray(image.resize([int(side * zoom) for side in image.size], Image.LANCZOS))
        top, left = (rng.integers(side) for side in pixels.shape[:2])
        pixels = np.pad(pixels, [(0, height), (0, width), (0, 0)], "symmetric")
        return Image.fromarray(pixels[top : top + height, left : left + width])

    for _ in range(count):
        size = list(SIZES)[rng.choice(len(SIZES), p=list(SIZES.values()))]
        size = LARGE_SIZE if large else size
        image = view(COLOUR, *size)
        textured = ImageChops.overlay(image, view(TEXTURE, *size))
        image = Image.blend(image, textured, rng.uniform(0, 0.8))
        quality, subsampling = (96, "4:4:4") if rng.random() < 0.6 and not large else (92, "4:2:0")
        out = io.BytesIO()
        image.save(out, "JPEG", quality=quality, subsampling=subsampling, optimize=True)
        yield out.getvalue()


def write_workloads(
    root: Path, name: str, jpegs: list[bytes], per_shard: int = PER_SHARD, **options: int
) -> None:
    """Write shards that repeat these JPEGs, and the streams NAME and NAME-eval that read them."""
    (root / name).mkdir(parents=True, exist_ok=True)

    def record(number: int) -> bytes:
        numbers = entry("id", ints([number])) + entry("label", ints([number % 1000]))
        return frame(field(1, numbers + entry("image", blob(jpegs[number % len(jpegs)]))))

    for shard in range(SHARDS):
        path = root / name / f"part-{shard:05d}-of-{SHARDS:05d}.tfrecord"
        path.write_bytes(b"".join(map(record, range(shard * per_shard, (shard + 1) * per_shard))))
    stream = {"file_pattern": f"{name}/part-*", "batch_size": 128, "file_buffer_size": 1000}
    for workload, decode in zip((name, f"{name}-eval"), RECIPES.values(), strict=True):
        features = {"id": INT, "label": INT, "image": {"dtype": "string", "decode": decode}}
        (root / workload).mkdir(exist_ok=True)
        described = json.dumps(stream | options | {"features": features})
        (root / workload / "stream.json").write_text(described)


def write(root: Path) -> None:
    write_workloads(root, "photos", list(photos(DISTINCT)))


def write_large(root: Path) -> None:
    jpegs = list(photos(LARGE_DISTINCT, large=True))
    write_workloads(root, "large-photos", jpegs, 3, batch_size=8, file_buffer_size=16)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_large(Path(sys.argv[1]))
