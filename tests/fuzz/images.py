"""Damaged images under random recipes. Each gives a fault or, if Pillow reads it, its pixels."""

import struct
import warnings
import zlib
from functools import cache

import numpy as np
from PIL import Image

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.records import Records, Unparsable
from tests.fuzz.mutation import mutated
from tests.support import pictures
from tests.support.pictures import KINDS, array_of, opened, png_chunk
from tests.support.records import example

_LIMITS = Limits(max_image_pixels=200_000)
_SIDES = (1, 2, 7, 8, 9, 17, 33, 40, 90)
_JPEGS = [kind for kind in KINDS if kind.startswith("jpeg")]
_MASKS = [kind for kind in KINDS if KINDS[kind][0] in ("L", "P")]
_make = cache(pictures.make)


def one_round(rng):
    decode = _recipe(rng)
    kinds = _MASKS if decode["image"] == "index" else rng.choice((_JPEGS, list(KINDS)))
    if decode["image"].startswith("gray") and decode.get("interpolation") == "nearest":
        kinds = [kind for kind in kinds if KINDS[kind][0] != "P"]  # which would be refused
    kind = rng.choice(kinds)
    original = _make(kind, rng.choice(_SIDES), rng.choice(_SIDES))
    parser = pictures.image_parser(decode, _LIMITS)
    for image in [original, *(_damaged(rng, original) for _ in range(24))]:
        records = Records.of([example(x=[image])])
        records = Records(records.data, records.bounds, np.array([rng.getrandbits(63)]))
        try:
            outcome = _check(parser, records, image, decode)
            assert outcome == "decoded" or image is not original
        except Exception as failure:
            failure.add_note(f"decode: {decode}\nseeds: {records.seeds}\nimage: {image.hex()}")
            raise
        yield outcome


def _recipe(rng):
    decode = {"image": rng.choice(["rgb"] * 4 + ["gray", "rgba", "gray16", "index"]), "box": True}
    decode |= {"flip": rng.random() < 0.5, "pad": rng.random() < 0.1}
    if way := rng.choice((None, "whole", "center", "fit", "random", "random")):
        decode["size"] = [rng.randint(1, 30), rng.randint(1, 30)]
        decode["crop"] = None if way == "whole" else way
        decode["resize"] = rng.choice((None, rng.randint(1, 40))) if way == "center" else None
        decode["interpolation"] = rng.choice(["nearest", "bicubic", "bicubic"] + ["bilinear"] * 3)
        decode["draft"] = rng.random() < 0.2
    return decode


def _damaged(rng, image):
    if rng.random() < 0.3:  # headers are a small share of a file, and hold most of its lengths
        return mutated(rng, image[:40]) + image[40:]
    if not image.startswith(b"\x89PNG") or rng.random() < 0.2:
        return mutated(rng, image)
    # One chunk is changed under a true checksum.
    chunks, at = [], 8
    while at < len(image):
        size, name = struct.unpack_from(">I4s", image, at)
        chunks.append([name, image[at + 8 : at + 8 + size]])
        at += 12 + size
    chunk = rng.choice(chunks[:-1])
    if chunk[0] == b"IDAT" and rng.random() < 0.7:
        chunk[1] = zlib.compress(mutated(rng, zlib.decompress(chunk[1])))
    else:
        chunk[1] = mutated(rng, chunk[1])
    return image[:8] + b"".join(png_chunk(*each) for each in chunks)


def _check(parser, records, image, decode):
    try:
        found = parser.parse(records, lambda size: None)[0]
    except Unparsable as unparsable:
        assert isinstance(unparsable.faults[0], InvalidArgument)
        return "refused"
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = opened(image, decode["image"])
    except Exception:
        return "damaged only where nothing is read"
    pixels, box = found["x"][0], found["x_box"][0]
    if "size" not in decode:
        assert np.array_equal(pixels, array_of(picture)[:, :: -1 if box[4] else 1])
    elif decode["crop"] in (None, "random") and not decode["draft"]:
        interpolation = "nearest" if decode["image"] == "index" else decode["interpolation"]
        resampling = Image.Resampling[interpolation.upper()]
        expected = pictures.box_resized(picture, box, decode["size"], resampling)
        assert np.abs(pixels.astype(np.int64) - expected).max() <= 2
    return "decoded"
