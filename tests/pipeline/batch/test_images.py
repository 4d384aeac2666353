"""Decoded images against Pillow's, with libjpeg called directly and without."""

import math
import random
import struct
import zlib
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image

from recordfeed_engine.batch.decoding import libjpeg
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.options import decode as decode_options
from tests.fuzz import references
from tests.support.pictures import (
    KINDS,
    array_of,
    assert_close,
    box_resized,
    center_cropped,
    decoded,
    faults_of,
    make,
    opened,
    png_chunk,
    real_photographs,
    saved,
)

TRAIN = {"image": "rgb", "size": [224, 224], "crop": "random", "flip": True, "box": True}
EVAL = {"image": "rgb", "size": [224, 224], "crop": "center", "resize": 256}
SIDES = [(1, 1), (2, 9), (7, 3), (33, 47), (64, 48), (101, 130)]
JPEGS = [kind for kind in KINDS if kind.startswith("jpeg")]
NEAREST = Image.Resampling.NEAREST


@pytest.fixture(params=["libjpeg", "pillow"])
def either_path(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(decode_options, "checked_libjpeg", lambda: None)


def test_pillows_wheel_carries_a_libjpeg_that_passes_the_check():
    assert libjpeg.checked_libjpeg() is not None
    assert libjpeg.checked_libjpeg().library[libjpeg.OWN_HUFFMAN]


def test_a_libjpeg_that_gives_other_pixels_is_not_used(monkeypatch, caplog):
    read = libjpeg.Libjpeg.read

    def read_as_bgra(*arguments):
        window = read(*arguments)
        return window._replace(pixels=window.pixels[..., [2, 1, 0, 3]])

    monkeypatch.setattr(libjpeg.Libjpeg, "read", read_as_bgra)
    assert libjpeg.checked_libjpeg.__wrapped__() is None
    assert "decoded whole" in caplog.text


@pytest.mark.parametrize("mode", ["rgb", "gray", "rgba", "gray16"])
def test_every_kind_in_every_mode(either_path, mode):
    images = [make(kind, 33, 47) for kind in KINDS]
    whole = decoded(images, {"image": mode})["x"]
    train = decoded(images, TRAIN | {"image": mode, "size": [19, 26]})
    for index, (kind, image) in enumerate(zip(KINDS, images, strict=True)):
        picture = opened(image, mode)
        assert whole.dtype == array_of(picture).dtype
        assert np.array_equal(whole[index], array_of(picture)), kind
        assert_close(train["x"][index], box_resized(picture, train["x_box"][index], [19, 26]), kind)


@pytest.mark.parametrize("size", [[1, 1], [5, 3], [16, 16], [31, 45], [150, 99]], ids=str)
def test_both_recipes_at_odd_sizes(either_path, size):
    images = [make(kind, *sides) for kind in [*JPEGS, "png", "png 16 bits"] for sides in SIDES]
    train = decoded(images, TRAIN | {"size": size})
    resize = max(size) + 3
    evaluated = decoded(images, EVAL | {"size": size, "resize": resize})["x"]
    stretched = decoded(images, {"image": "rgb", "size": size})["x"]
    for index, picture in enumerate(map(opened, images)):
        assert_close(train["x"][index], box_resized(picture, train["x_box"][index], size), index)
        assert_close(evaluated[index], center_cropped(picture, resize, size), index)
        assert_close(stretched[index], box_resized(picture, (0, 0, *picture.size[::-1], 0), size))


@pytest.mark.parametrize("scale", [0.25, 0.5, 2, 3, 8, 15.9, 16, 17, 40])
def test_resizing_by_any_factor(scale):
    image = make("png", round(20 * scale), round(28 * scale))
    expected = array_of(opened(image).resize((28, 20), Image.Resampling.BILINEAR))
    assert_close(decoded([image], {"image": "rgb", "size": [20, 28]})["x"][0], expected)
    flat = [saved(np.full((round(20 * scale), 30, 3), level, np.uint8)) for level in (0, 1, 255)]
    found = decoded(flat, {"image": "rgb", "size": [20, 7]})["x"]
    assert [np.unique(each).tolist() for each in found] == [[0], [1], [255]]


def test_real_photographs(either_path):
    images = real_photographs()
    assert len(images) == 36
    train, evaluated = decoded(images, TRAIN), decoded(images, EVAL)["x"]
    for index, picture in enumerate(map(opened, images)):
        assert_close(train["x"][index], box_resized(picture, train["x_box"][index], [224, 224]))
        assert_close(evaluated[index], center_cropped(picture, 256, [224, 224]))


def test_both_paths_give_the_very_same_pixels(monkeypatch):
    images = [make(kind, *sides) for kind in JPEGS for sides in [*SIDES, (150, 200)]] * 6
    recipe = TRAIN | {"size": [21, 30], "scale": [0.001, 1]}
    direct = decoded(images, recipe)["x"]
    monkeypatch.setattr(decode_options, "checked_libjpeg", lambda: None)
    assert np.array_equal(direct, decoded(images, recipe)["x"])


@pytest.mark.parametrize("kind", ["png gray", "png"])
def test_nearest_is_exactly_pillows(kind):
    mode = "gray" if kind == "png gray" else "rgb"
    images = [make(kind, *sides) for sides in [*SIDES, (60, 90), (70, 42)]]
    nearest = {"image": mode, "size": [15, 21], "interpolation": "nearest"}
    train, evaluated = (
        decoded(images, TRAIN | nearest),
        decoded(images, EVAL | nearest | {"resize": 35}),
    )
    for index, image in enumerate(images):
        picture = opened(image, mode)
        expected = box_resized(picture, train["x_box"][index], [15, 21], NEAREST)
        assert np.array_equal(train["x"][index], expected)
        assert np.array_equal(evaluated["x"][index], center_cropped(picture, 35, [15, 21], NEAREST))


def test_a_center_crop_covers_its_size_unless_resize_is_too_small():
    images = [make("png", *sides) for sides in [(40, 90), (90, 40), (50, 50), (33, 47)]]
    center = {"image": "rgb", "size": [20, 31], "crop": "center", "box": True}
    found = decoded(images, center)
    for index, least in enumerate([20, 31, 31, 22]):
        assert_close(found["x"][index], center_cropped(opened(images[index]), least, [20, 31]))
    assert found["x_box"][0].tolist() == [0, 14, 40, 62, 0]
    found = decoded(images * 3, center | {"resize": 16, "flip": True})
    assert set(found["x_box"][:, 4]) == {0, 1}
    for index, image in enumerate(images * 3):
        expected = center_cropped(opened(image), 16, [20, 31])
        assert_close(found["x"][index], expected[:, :: -1 if found["x_box"][index, 4] else 1])


@pytest.mark.parametrize("mode", ["rgba", "gray", "gray16"])
def test_a_center_crop_in_other_modes_is_exactly_pillows(mode):
    noise = np.random.default_rng(0).integers(0, 256, (287, 42, 4), np.uint8)
    images = [saved(noise), saved(noise.transpose(1, 0, 2) // 8)] * 3
    for resize in (26, 15):
        center = EVAL | {
            "image": mode,
            "size": [25, 20],
            "resize": resize,
            "flip": True,
            "box": True,
        }
        found = decoded(images, center)
        for pixels, box, image in zip(found["x"], found["x_box"], images, strict=True):
            expected = center_cropped(opened(image, mode), resize, [25, 20])
            assert np.array_equal(pixels, expected[:, :: -1 if box[4] else 1])


@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_only_the_middle_of_a_very_long_image_is_enlarged(mode):
    admitted, line = [], np.repeat(np.array([[0, 200, 0]], np.uint8), 20_000, axis=1)
    found = decoded([saved(line)], EVAL | {"image": mode}, admit=admitted.append)["x"]
    assert np.unique(found).tolist() == [200] and max(np.cumsum(admitted)) < 32 * MIB


def test_a_float_image_is_the_bytes_of_an_rgba_png():
    depths = np.random.default_rng(0).normal(size=(6, 8, 1)).astype(np.float32)
    depths[0, :2, 0] = np.nan, -0.0
    image = saved(depths.view(np.uint8))
    assert decoded([image], {"image": "float32"})["x"].tobytes() == depths.tobytes()
    halved = decoded([image], {"image": "float32", "size": [3, 4]})["x"][0]
    expected = Image.fromarray(depths[..., 0]).resize((4, 3), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(halved, array_of(expected))
    assert "RGBA" in faults_of([image, make("png", 6, 8)], {"image": "float32"})[1]
    assert "RGBA" in faults_of([image, make("jpeg", 6, 8)], {"image": "float32"})[1]


def documented_box(seed, view, height, width):
    """As docs/decoding.md gives it."""

    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    gamma = 0x9E3779B97F4A7C15
    key = mix((mix((seed + gamma) % 2**64) + view) % 2**64)
    u = [(mix((key + (k + 1) * gamma) % 2**64) >> 11) / 2**53 for k in range(23)]
    for attempt in range(10):
        area = height * width * (0.08 + (1 - 0.08) * u[3 + 2 * attempt])
        ratio = 3 / 4 * ((4 / 3) / (3 / 4)) ** u[4 + 2 * attempt]
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return [int(u[1] * (height - h + 1)), int(u[2] * (width - w + 1)), h, w, u[0] < 0.5]
    h, w = min(height, round(width / (3 / 4))), min(width, round(height * (4 / 3)))
    return [(height - h) // 2, (width - w) // 2, h, w, u[0] < 0.5]


@pytest.mark.parametrize("sides", [(37, 50), (3, 200), (200, 9)], ids=str)
def test_random_choices_are_as_documented(sides):
    seeds = [0, 1, 2**63 - 1, *(random.Random(n).getrandbits(63) for n in range(100))]
    for view in (0, 1, 2**63 - 1):
        recipe = TRAIN | {"size": [1, 1], "view": view}
        boxes = decoded([make("bmp", *sides)] * len(seeds), recipe, seeds)["x_box"]
        assert boxes.tolist() == [documented_box(seed, view, *sides) for seed in seeds]


def test_random_choices_and_resized_pixels_never_change():
    references.check_images()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_image_is_refused_and_bytes_after_the_end_are_not(either_path, kind):
    image, corner = make(kind, 20, 24), EVAL | {"size": [2, 2], "resize": 20}
    lengths = {*range(40), *range(40, len(image), 29), *range(len(image) - 14, len(image))}
    for length in lengths - {len(image) - 1} if kind == "gif" else lengths:  # its trailer may lack
        assert faults_of([image, image[:length]], corner).keys() == {1}, length
    found = decoded([image, image + b"\0\xff\xda more \xff"], {"image": "rgb"})["x"]
    assert np.array_equal(found[0], found[1])


def test_a_thumbnails_end_is_not_the_images(either_path):
    image, thumbnail = make("jpeg", 64, 64), b"Exif\0\0" + make("jpeg", 8, 8)
    image = image[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + image[2:]
    assert decoded([image], {"image": "rgb"})["x"].shape == (1, 64, 64, 3)
    assert "cut short" in faults_of([image[:-200]], {"image": "rgb"})[0]


def test_an_image_inherits_no_tables_from_the_one_before():
    image = make("jpeg gray", 16, 16)
    at = image.index(b"\xff\xdb")
    assert "table" in faults_of([image, image[:at] + image[at + 69 :]], {"image": "rgb"})[1]


def test_a_pngs_pixels_are_checked_and_its_notes_are_not_read():
    image = make("png", 9, 9)
    changed = image[:-14] + bytes([image[-14] ^ 1]) + image[-13:]
    assert "checksum" in faults_of([changed], {"image": "rgb"})[0]
    note = png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(4 * MIB)))
    found = decoded([image, image[:33] + note + image[33:]], {"image": "rgb"})["x"]
    assert np.array_equal(found[0], found[1])


def png_of(rows, height, width, colour=2, interlaced=False):
    header = struct.pack(">IIBB2x?", width, height, 8, colour, interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (2, 3), (6, 4)])
def test_every_png_filter(colour, channels):
    rng = np.random.default_rng(colour)
    rows = rng.choice(np.array([0, 1, 2, 3, 128, 255], np.uint8), (10, 40, 1 + 9 * channels))
    rows[..., 0] = rng.integers(5, size=(10, 40))
    rows[:, 0, 0] = np.arange(10) % 5
    images = [png_of(each.tobytes(), 40, 9, colour) for each in rows]
    expected = [array_of(opened(image, "rgba")) for image in images]
    assert np.array_equal(decoded(images, {"image": "rgba"})["x"], expected)
    rows[0, -1, 0] = 5
    assert "filter" in faults_of([png_of(rows[0].tobytes(), 40, 9, colour)], TRAIN)[0]


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("sides", [(1, 1), (3, 2), (9, 13), (16, 5)], ids=str)
def test_a_png_whose_rows_end_early(sides, interlaced):
    pixels = array_of(opened(make("png", *sides)))
    passes = [pixels[::8, ::8], pixels[::8, 4::8], pixels[4::8, ::4], pixels[::4, 2::4]]
    passes += [pixels[2::4, ::2], pixels[::2, 1::2], pixels[1::2]]
    parts = passes if interlaced else [pixels]
    rows = [b"\0" + row.tobytes() for part in parts for row in part if part.size]
    whole, short = (png_of(b"".join(each), *sides, 2, interlaced) for each in (rows, rows[:-1]))
    assert np.array_equal(decoded([whole], {"image": "rgb"})["x"][0], pixels)
    assert "end early" in faults_of([short], {"image": "rgb"})[0]


def declaring(kind, side):
    image = make(kind, 8, 8)
    if kind == "png":
        return (
            image[:8]
            + png_chunk(b"IHDR", struct.pack(">II", side, side) + image[24:29])
            + image[33:]
        )
    at, sides = {
        "jpeg": (image.find(b"\xff\xc0") + 5, struct.pack(">HH", side, side)),
        "jpeg progressive": (image.find(b"\xff\xc2") + 5, struct.pack(">HH", side, side)),
        "webp": (26, struct.pack("<HH", side, side)),
        "webp alpha": (24, 2 * side.to_bytes(3, "little")),
        "gif": (6, struct.pack("<HH", side, side)),
        "bmp": (18, struct.pack("<II", side, side)),
    }[kind]
    return image[:at] + sides + image[at + len(sides) :]


@pytest.mark.parametrize(
    "kind", ["jpeg", "jpeg progressive", "png", "webp", "webp alpha", "gif", "bmp"]
)
def test_a_small_file_that_declares_gigabytes_is_given_no_memory(kind):
    admitted = []
    images = [make(kind, 8, 8), declaring(kind, 16000)]
    fault = faults_of(images, {"image": "rgb", "pad": True}, admit=admitted.append)[1]
    assert "too few" in fault or "--max-image-pixels" in fault
    assert sum(admitted) < MIB


def test_the_limits_on_pixels_scans_and_memory():
    images, limits = [make("png", 10, 10), make("png", 10, 11)], Limits(max_image_pixels=100)
    faults = faults_of(images, TRAIN, limits=limits)
    assert faults.keys() == {1} and "110 is past the limit of 100 (--max-image-pixels)" in faults[1]
    images, limits = [images[0], make("png", 400, 400)], Limits(max_batch_bytes=2 * MIB)
    assert "--max-batch-bytes" in faults_of(images, TRAIN, limits=limits)[1]
    assert "--memory-limit" in faults_of(images, TRAIN, limits=Limits(memory_limit=2 * MIB))[1]
    image = make("jpeg progressive", 8, 8)
    repeated = image[:-2] + image[image.rindex(b"\xff\xda") : -2] * 91 + image[-2:]
    assert "101 scans" in faults_of([repeated], TRAIN)[0]


def test_a_decoders_memory_is_admitted_and_given_back():
    admitted = []
    found = decoded([make("png", 300, 400)], EVAL | {"size": [8, 8]}, admit=admitted.append)
    assert max(np.cumsum(admitted)) > 3 * 4 * 300 * 400 and sum(admitted) < found.nbytes + 100


def test_a_batch_that_is_refused_keeps_no_memory():
    admitted = []
    assert faults_of([make("png", 30, 40), b"<html>"], EVAL, admit=admitted.append).keys() == {1}
    assert max(admitted) > 0 and sum(admitted) == 0


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (b"", "is empty"),
        (b"<html>404", "starts with b'<html>404'"),
        (b"\xff\xd8\xff\xd9", "no pixels"),
        (saved(np.zeros((2, 2), np.uint8), "TIFF"), "is a TIFF"),
        (saved(np.zeros((2, 2), np.uint8), "JPEG2000"), "is JPEG 2000"),
        (zlib.compress(make("png", 2, 2)), "set decode.inflate"),
        (b"data:image/png;base64,iVBORw0KGgo", "is base64 text"),
        *(
            (b64encode(make(kind, 9, 9)), "is base64")
            for kind in ("jpeg", "png", "webp", "gif", "bmp")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image(stored, words):
    assert words in faults_of([make("png", 2, 2), stored], TRAIN)[1]


def test_exif_orientation_is_ignored(either_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = saved(opened(make("png", 4, 9)), "JPEG", exif=exif)
    assert decoded([image], {"image": "rgb"})["x"].shape == (1, 4, 9, 3)
