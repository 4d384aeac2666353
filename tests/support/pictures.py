"""Images of every ordinary kind, and what Pillow alone makes of them by torchvision's steps."""

import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.options.features import FeatureOptions, columns_of
from tests.support.records import example

# Each is a Pillow mode, a format and its options.
KINDS = {
    "jpeg": ("RGB", "JPEG", {}),
    "jpeg 4:2:2": ("RGB", "JPEG", {"subsampling": 1}),
    "jpeg 4:4:4": ("RGB", "JPEG", {"subsampling": 0, "quality": 95}),
    "jpeg restarts": ("RGB", "JPEG", {"restart_marker_blocks": 3}),
    "jpeg rgb": ("RGB", "JPEG", {"keep_rgb": True}),
    "jpeg progressive": ("RGB", "JPEG", {"progressive": True}),
    "jpeg gray": ("L", "JPEG", {}),
    "jpeg cmyk": ("CMYK", "JPEG", {}),
    "png": ("RGB", "PNG", {}),
    "png clear colour": ("L", "PNG", {"transparency": 128}),
    "png gray": ("L", "PNG", {}),
    "png 1 bit": ("1", "PNG", {}),
    "png 16 bits": ("I;16", "PNG", {}),
    "png palette": ("P", "PNG", {"transparency": bytes(range(0, 256, 2))}),
    "png alpha": ("RGBA", "PNG", {}),
    "png gray alpha": ("LA", "PNG", {}),
    "webp": ("RGB", "WEBP", {}),
    "webp lossless": ("RGB", "WEBP", {"lossless": True, "method": 0}),
    "webp alpha": ("RGBA", "WEBP", {}),
    "gif": ("P", "GIF", {"transparency": 3}),
    "bmp": ("RGB", "BMP", {}),
    "bmp palette": ("P", "BMP", {}),
}


def saved(picture, format="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def make(kind, height, width, seed=0):
    """Waves under noise, so that a shift or a mirror shows."""
    mode, format, options = KINDS[kind]
    rng = np.random.default_rng([seed, height, width])
    rows, columns = np.ogrid[:height, :width]
    waves = np.sin(rows[..., None] * rng.random(4) / 3 + columns[..., None] * rng.random(4) / 3)
    levels = 128 + 90 * waves + rng.uniform(-37, 37, (height, width, 4))
    if mode == "I;16":
        return saved((levels[..., 0] * 256).astype(np.uint16))
    picture = Image.fromarray(levels.astype(np.uint8))
    picture = (picture if mode.endswith("A") else picture.convert("RGB")).convert(mode)
    return saved(picture, format, **options)


def png_chunk(name, content):
    checksum = zlib.crc32(name + content)
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)


def opened(encoded, mode="rgb"):
    picture = Image.open(io.BytesIO(encoded))
    if mode == "index":
        return Image.fromarray(array_of(picture)[..., 0].astype(np.uint8))
    if picture.mode == "I;16":
        if mode == "gray16":
            return picture
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if mode == "gray16":
        return Image.fromarray(np.asarray(opened(encoded, "gray")) * np.uint16(257))
    if picture.mode == "P":
        picture = picture.convert("RGBA")
    return picture.convert({"rgb": "RGB", "rgba": "RGBA", "gray": "L"}[mode])


def array_of(picture):
    return np.asarray(picture).reshape(picture.height, picture.width, -1)


def center_cropped(picture, resize, size, resampling=Image.Resampling.BILINEAR):
    short, long = sorted(picture.size)
    sides = (resize, int(resize * long / short))
    picture = picture.resize(sides if picture.width <= picture.height else sides[::-1], resampling)
    top, left = (
        round((side - wanted) / 2) if side >= wanted else -((wanted - side) // 2)
        for side, wanted in zip(picture.size[::-1], size, strict=True)
    )
    return array_of(picture.crop((left, top, left + size[1], top + size[0])))


def box_resized(picture, box, size, resampling=Image.Resampling.BILINEAR):
    top, left, height, width, flipped = map(int, box)
    picture = picture.crop((left, top, left + width, top + height)).resize(size[::-1], resampling)
    return array_of(picture)[:, :: -1 if flipped else 1]


def assert_close(found, expected, note=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    levels = np.abs(found.astype(np.int64) - expected)
    assert levels.max() <= 2 and (levels.mean() <= 0.3 or levels.size < 300), (note, levels.mean())


def image_parser(decode, limits=None, **spec):
    limits = limits or Limits()
    features = {"x": {"dtype": "string", "decode": decode} | spec}
    return ExampleParser(
        columns_of(FeatureOptions.read({"features": features}, limits).features, {}, limits)
    )


def decoded(images, decode, seeds=None, limits=None, admit=lambda size: None):
    """The outputs of the feature `x`, with one image in each record."""
    records = Records.of([example(x=[image]) for image in images])
    seeds = None if seeds is None else np.array(seeds, np.int64)
    parser = image_parser(decode, limits)
    return parser.parse(Records(records.data, records.bounds, seeds), admit)[0]


def faults_of(images, decode, **options):
    with pytest.raises(Unparsable) as caught:
        decoded(images, decode, **options)
    return {index: fault.message for index, fault in caught.value.faults.items()}


def real_photographs():
    if not (folder := os.environ.get("RECORDFEED_PHOTOS")):
        pytest.skip("RECORDFEED_PHOTOS does not name a folder of photographs")
    stored, images = io.BytesIO(Path(folder, "test.record").read_bytes()), []
    while header := stored.read(12):
        record = protobuf_messages.Example.FromString(
            stored.read(int.from_bytes(header[:8], "little") + 4)[:-4]
        )
        features = {entry.key: entry.value for entry in record.features.entries}
        images.append(features[b"image/encoded"].bytes_list.value[0])
    return images
