"""JPEGs: our Huffman decoder, whole batches without Python, drafts, and damage."""

import io
import re
import struct

import numpy as np
import pytest
from PIL import Image

from recordfeed_engine.batch.decoding import huffman_kernels as huffman
from recordfeed_engine.batch.decoding import images as batch_images
from recordfeed_engine.batch.decoding import libjpeg
from recordfeed_engine.batch.decoding.values import Spans
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.types import Strings
from recordfeed_engine.options.decode import DecodeSpec
from tests.support.pictures import (
    array_of,
    assert_close,
    box_resized,
    decoded,
    make,
    opened,
    real_photographs,
    saved,
)

TRAIN = {"image": "rgb", "size": [24, 24], "crop": "random", "flip": True, "box": True}
END = b"\xff\xd9"


def damaged_among(images, decode):
    wanted = DecodeSpec.read(decode, Limits()).conversion(Limits()).image
    spans, seeds = Spans.of(Strings.of(images)), np.arange(len(images))
    damaged = batch_images.decode_images(spans, wanted, seeds, lambda size: None).damaged
    return np.flatnonzero(damaged.where).tolist() if damaged else []


def assert_like_pillow(images, crops=12):
    """Whole images exactly, and random crops within the tolerance."""
    for image in images:
        picture = opened(image)
        assert np.array_equal(decoded([image], {"image": "rgb"})["x"][0], array_of(picture))
        found = decoded([image] * crops, TRAIN | {"scale": [0.01, 0.5]})
        for pixels, box in zip(found["x"], found["x_box"], strict=True):
            assert_close(pixels, box_resized(picture, box, TRAIN["size"]), box)


@pytest.mark.parametrize("quality", [3, 50, 95, 100])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_our_huffman_decoder_reads_sound_scans_to_their_end(mode, quality):
    """Noise gives the longest codes and full blocks, and flat areas give runs of empty ones."""
    pixels = array_of(opened(make("png", 130, 150))).copy()
    pixels[:40], pixels[90:] = 77, np.random.default_rng(0).integers(0, 2, (40, 150, 3)) * 255
    picture, library = Image.fromarray(pixels).convert(mode), libjpeg.checked_libjpeg()
    state = library.new_state()
    for options in (
        {},
        {"optimize": True},
        {"restart_marker_blocks": 1},
        {"restart_marker_rows": 1},
    ):
        for subsampling in range(3):
            image = saved(picture, "JPEG", quality=quality, subsampling=subsampling, **options)
            assert_like_pillow([image], crops=4)
            assert read_by_our_decoder(library, state, image), (options, subsampling)


def read_by_our_decoder(library, state, image):
    """Giving up would give the right pixels too, so look at how far the decoder got."""
    [facts] = libjpeg.survey_jpegs(Spans.of(Strings.of([image])))
    reader = state[huffman._READER_AT : huffman._TABLES_AT].view(np.int64)
    reader[:] = 0
    edges, out = np.array([50, 130, 60, 90]), np.empty(1 << 20, np.uint8)
    libjpeg.read_jpeg(library.library, state, np.frombuffer(image, np.uint8), facts, edges, out)
    left_over = reader[huffman._END_BIT] - reader[huffman._BIT]
    return reader[huffman._STORED_AT] == len(image) - len(END) and 0 <= left_over < 8


@pytest.mark.parametrize(
    "recipe",
    [
        TRAIN,
        TRAIN | {"interpolation": "bicubic", "draft": True},
        {"image": "rgb", "size": [30, 30], "crop": "fit"},
        {"image": "rgb", "size": [30, 30], "crop": "center", "resize": 20},
        {"image": "rgb", "pad": True},
    ],
)
def test_ordinary_jpegs_take_no_python_for_each_image(recipe, monkeypatch):
    images = [make(kind, 90, 120) for kind in ("jpeg", "jpeg gray", "jpeg progressive")]
    monkeypatch.delattr(batch_images, "read_header")
    assert len(decoded([*images, make("jpeg restarts", 7, 3)], recipe)["x"]) == 4


def short_scan(image):
    return image[:-22] + END


def bad_code(image):
    """No table has a code of 16 ones."""
    at = (image.rindex(b"\xff\xda") + len(image)) // 2
    return image[:at] + b"\x00" + b"\xff\x00" * 6 + image[at + 13 :]


def wrong_restart_marker(image):
    return image.replace(b"\xff\xd3", b"\xff\xd6", 1)


@pytest.mark.parametrize("kind", ["jpeg", "jpeg progressive", "jpeg cmyk", "jpeg restarts"])
def test_a_damaged_scan_gives_pillows_pixels_and_is_reported(kind):
    image = make(kind, 96, 96)
    damaged = [short_scan(image), image[:-300] + END]
    damaged += [wrong_restart_marker(image)] * (kind == "jpeg restarts")
    assert_like_pillow([*damaged, bad_code(image)])
    for mode in ("rgb", "gray"):
        assert damaged_among([image, *damaged], {"image": mode}) == [1, 2, 3][: len(damaged)]


def test_a_bad_huffman_code_is_reported():
    image = make("jpeg 4:4:4", 200, 200)
    assert_like_pillow([bad_code(image)])
    assert damaged_among([image, bad_code(image), image], {"image": "rgb"}) == [1]


@pytest.mark.parametrize("kind", ["jpeg", "jpeg progressive", "jpeg restarts"])
def test_stray_bytes_between_segments_are_no_damage(kind):
    image = make(kind, 64, 64)
    scan = image.rindex(b"\xff\xda")
    untidy = image[:scan] + b"junk" + image[scan:-2] + b"some more junk\xff" + END
    untidy = untidy.replace(b"\xff\xd2", b"\xff\xff\xd2")
    found = decoded([image, untidy], {"image": "rgb"})["x"]
    assert np.array_equal(found[0], found[1]) and not damaged_among([untidy], {"image": "rgb"})


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_crops_of_a_progressive_jpeg_that_lacks_its_later_scans(subsampling):
    image = saved(opened(make("png", 200, 300)), "JPEG", progressive=True, subsampling=subsampling)
    scans = [scan.start() for scan in re.finditer(b"\xff\xda", image)]
    assert_like_pillow([image[:scan] + END for scan in scans[1:]], crops=20)


def lossless_jpeg(pixels):
    """Each sample is predicted by the one to its left, and every code has 4 bits."""

    def segment(marker, content):
        return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content

    levels, (height, width, channels) = pixels.astype(int), pixels.shape
    differences = np.diff(levels, axis=1, prepend=0)
    differences[:, 0] = np.diff(levels[:, 0], axis=0, prepend=128)
    bits = ""
    for difference in differences.ravel().tolist():
        size = abs(difference).bit_length()
        value = difference if difference > 0 else difference + (1 << size) - 1
        bits += f"{size << size | value:0{4 + size}b}"
    bits += "1" * (-len(bits) % 8)
    names = b"RGB"[:channels]
    frame = struct.pack(">BHHB", 8, height, width, channels)
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xC3, frame + b"".join(bytes([name, 0x11, 0]) for name in names)),
            segment(0xC4, bytes([0, 0, 0, 0, 9, *[0] * 12, *range(9)])),
            segment(0xDA, bytes([channels, *(b for name in names for b in (name, 0)), 1, 0, 0])),
            int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00") + END,
        ]
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_a_lossless_jpeg(channels):
    pixels = array_of(opened(make("png", 40, 50)))[..., :channels]
    image = lossless_jpeg(pixels)
    assert np.array_equal(decoded([image], {"image": "rgb"})["x"][0][..., :channels], pixels)
    assert_like_pillow([image])


def assert_draft_is_close(images, size):
    recipes = [
        TRAIN,
        TRAIN | {"crop": "center"},
        TRAIN | {"crop": "fit", "interpolation": "bicubic"},
    ]
    for recipe in (recipe | {"size": size} for recipe in recipes):
        full, draft = decoded(images, recipe), decoded(images, recipe | {"draft": True})
        assert np.array_equal(full["x_box"], draft["x_box"])
        levels = np.abs(full["x"].astype(int) - draft["x"])
        assert 0 < levels.mean() < 1.5, recipe


@pytest.mark.parametrize("side", [203, 405, 811])
def test_a_draft_shows_the_same_crop(side):
    picture = opened(make("png", 30, 40)).resize((side * 4 // 3, side), Image.Resampling.BICUBIC)
    images = [saved(picture, "JPEG", quality=90, subsampling=each) for each in range(3)]
    assert_draft_is_close([*images, saved(picture.convert("L"), "JPEG")], [24, 24])


def test_drafts_of_real_photographs():
    assert_draft_is_close(real_photographs(), [56, 56])


@pytest.mark.parametrize(("side", "shrink"), [(40, 1), (39, 2), (21, 2), (20, 4), (10, 8), (5, 8)])
def test_a_draft_is_the_smallest_that_is_twice_the_size(side, shrink):
    image = make("jpeg progressive", 156 if side >= 39 else 160, 320)
    picture = Image.open(io.BytesIO(image))
    picture.draft("RGB", (320 // shrink, picture.height // shrink))
    assert picture.width == 320 // shrink
    found = decoded([image], {"image": "rgb", "size": [side, 10], "draft": True})["x"][0]
    assert_close(found, array_of(picture.resize((10, side), Image.Resampling.BILINEAR)))
    without = decoded([image], {"image": "rgb", "size": [side, 10]})["x"][0]
    assert np.array_equal(found, without) == (shrink == 1)
