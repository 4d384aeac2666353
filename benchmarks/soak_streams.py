"""The streams that the soak's clients follow, and exactly what each must give."""

import io
import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support import units
from tests.support.order import epoch_order, global_order
from tests.support.records import example, write_ids, write_records

EPOCHS, SEEDS = 2, (0, 1)
_PLAIN = {"file_pattern": "plain", "features": {"id": "int64", "pad": "string"}, "batch_size": 100}
_TOKENS = {"features": {"id": "int64", "tokens": {"dtype": "int64", "kind": "ragged"}}}
_CROP = {"image": "rgb", "size": [64, 64], "crop": "random", "flip": True}
_IMAGES = {
    "file_pattern": "images",
    "features": {"id": "int64", "image": {"dtype": "string", "decode": _CROP}},
    "batch_size": 16,
}


class Kind(NamedTuple):
    name: str
    options: dict
    digests: list  # of each unit

    def slices(self, rank, world_size):
        size, slices = self.options["batch_size"] * world_size, []
        for start in range(0, len(self.digests), size):
            slices.append(
                np.array_split(self.digests[start : start + size], world_size)[rank].tolist()
            )
        return slices


def digests_of(batch):
    """A number for each unit: its pixels' or tokens' checksum, or else its id."""
    if "image" in batch:
        return list(map(zlib.crc32, batch["image"]))
    if "segment_ids" in batch:
        return list(map(zlib.crc32, batch["tokens"]))
    return batch["id"].tolist()


def write_kinds(root, client):
    """Ids and tokens follow from plain Python. Pixels are those that the idle server gives."""
    chance = np.random.default_rng(0)
    plain = write_ids(root / "plain", [4000] * 16, padding=500)
    texts = {
        name: units.write_source(root / name, chance.integers(1, 500, (4, 400)).tolist(), first)
        for name, first in (("web", 0), ("code", 10_000))
    }
    images = _write_images(root / "images", chance)
    kinds = []
    for seed in SEEDS:
        common = {"file_random_seed": seed, "num_epochs": EPOCHS, "file_buffer_size": 2000}
        buffered = [n for epoch in range(EPOCHS) for n in epoch_order(plain, epoch, seed, 2000)]
        shuffled = [n for epoch in range(EPOCHS) for n in global_order(range(64_000), epoch, seed)]
        kinds.append(Kind("buffered", _PLAIN | common, buffered))
        kinds.append(Kind("global", _PLAIN | common | {"shuffle": "global"}, shuffled))
        kinds += _token_kinds(texts, _TOKENS | common)

        batches = list(client.stream(**_IMAGES | common))
        ids = [n for epoch in range(EPOCHS) for n in epoch_order(images, epoch, seed, 2000)]
        assert [n for batch in batches for n in batch["id"].tolist()] == ids
        kinds.append(Kind("images", _IMAGES | common, [n for b in batches for n in digests_of(b)]))
    for kind in kinds:  # so that no client has to wait for an index
        list(client.stream(**kind.options, max_batches=1))
    return kinds


def _token_kinds(texts, common):
    weights, shuffles = {"web": 3, "code": 1}, {"web": "global", "code": True}
    sources = {
        name: {"file_pattern": name, "weight": weights[name], "shuffle": shuffles[name]}
        for name in texts
    }
    best_fit = {"length": 1000, "method": "best_fit", "window": 500}
    for name, pack in (("mixed", None), ("packed", {"length": 1000}), ("best fit", best_fit)):
        options = common | {"sources": sources, "on_exhausted": "continue", "batch_size": 8}
        options |= {"pack": pack} if pack else {}
        supplies = {s: units.source_units(texts[s], options | sources[s], s) for s in sources}
        mix, _ = units.mixed(supplies, weights, "continue")
        if pack:
            digests = [zlib.crc32(np.array(units.packed_row(unit, pack)[0])) for unit in mix]
        else:
            digests = [unit[0].record.id for unit in mix]
        yield Kind(name, options, digests)


def _write_images(folder, chance):
    """Of about 50 KB, so that they are fetched by reference."""
    pictures = []
    for _ in range(20):
        picture = Image.fromarray(chance.integers(0, 256, (240, 320, 3), np.uint8))
        picture.save(encoded := io.BytesIO(), "JPEG")
        pictures.append(encoded.getvalue())
    files = [list(range(file * 200, file * 200 + 200)) for file in range(4)]
    for file, ids in enumerate(files):
        write_records(
            folder / f"part-{file}", [example(id=[n], image=[pictures[n % 20]]) for n in ids]
        )
    return files
