"""Masks, bicubic resizing and fitting, against Pillow; and images that are large or unusual."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from recordfeed_engine.core.errors import InvalidArgument, TooLarge
from tests.support.pictures import (
    array_of,
    assert_close,
    box_resized,
    center_cropped,
    decoded,
    faults_of,
    image_parser,
    make,
    opened,
    real_photographs,
    saved,
)

TRAIN = {"image": "rgb", "size": [19, 26], "crop": "random", "flip": True, "box": True}
SIDES = [(1, 1), (2, 9), (7, 3), (33, 47), (64, 48), (101, 130)]
BICUBIC, NEAREST = Image.Resampling.BICUBIC, Image.Resampling.NEAREST
CLASSES = np.random.default_rng(0).choice(np.array([0, 1, 2, 15, 255], np.uint8), (40, 50))


def palette_mask(format="PNG", palette=None):
    picture = Image.fromarray(CLASSES)
    picture.putpalette(palette or np.random.default_rng(1).bytes(768))
    return saved(picture, format, optimize=False)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_index_gives_a_masks_classes_whatever_the_interpolation(interpolation):
    masks = [*map(palette_mask, ("PNG", "GIF", "BMP")), saved(CLASSES)]
    masks.append(saved(Image.fromarray(CLASSES).convert("LA")))
    whole = decoded(masks, {"image": "index"})["x"]
    assert whole.dtype == np.uint8 and np.array_equal(whole, [CLASSES[..., None]] * len(masks))
    found = decoded(masks, TRAIN | {"image": "index", "interpolation": interpolation})
    for pixels, box in zip(found["x"], found["x_box"], strict=True):
        assert np.array_equal(pixels, box_resized(Image.fromarray(CLASSES), box, [19, 26], NEAREST))


def test_index_takes_one_bit_and_gray_jpegs_and_refuses_colours():
    assert np.array_equal(
        decoded([saved(CLASSES > 1)], {"image": "index"})["x"][0, ..., 0], CLASSES > 1
    )
    gray = make("jpeg gray", 9, 9)
    assert np.array_equal(
        decoded([gray], {"image": "index"})["x"][0], array_of(opened(gray, "gray"))
    )
    others = [make(kind, 9, 9) for kind in ("png", "jpeg", "png alpha", "png 16 bits")]
    faults = faults_of(others, {"image": "index"})
    assert len(faults) == 4 and "neither a palette" in faults[0] and "gray16" in faults[3]


@pytest.mark.parametrize("mode", ["gray", "gray16"])
def test_a_coloured_palette_is_not_read_as_a_gray_mask(mode):
    grays = palette_mask(palette=bytes(level for level in range(256) for _ in "rgb"))
    masks = [palette_mask(), grays, palette_mask("GIF")]
    faults = faults_of(masks, TRAIN | {"image": mode, "interpolation": "nearest"})
    assert faults.keys() == {0, 2} and '"image": "index"' in faults[0]
    assert len(decoded(masks, TRAIN | {"image": mode})["x"]) == 3  # pictures, not masks


def test_a_16_bit_gray_pngs_transparent_level():
    image = saved(np.array([[0, 0x1234, 0x1235, 0xFFFF]], np.uint16), transparency=0x1234)
    [[pixels]] = decoded([image], {"image": "rgba"})["x"].tolist()
    assert pixels == [[0, 0, 0, 255], [18, 18, 18, 0], [18, 18, 18, 255], [255] * 4]


def test_a_gif_without_its_trailer():
    image = make("gif", 20, 24)
    assert np.array_equal(decoded([image[:-1]], {"image": "rgb"})["x"][0], array_of(opened(image)))


@pytest.mark.parametrize("size", [[1, 1], [5, 3], [16, 16], [31, 45], [150, 99]], ids=str)
@pytest.mark.parametrize("mode", ["rgb", "gray", "rgba"])
def test_bicubic_at_odd_sizes(mode, size):
    images = [make(kind, *sides) for kind in ("jpeg", "png alpha") for sides in SIDES]
    # Black and white noise overshoots the most, so it shows the order of the two passes.
    images.append(saved(np.random.default_rng(0).integers(0, 2, (50, 60, 3), np.uint8) * 255))
    bicubic, resize = {"image": mode, "size": size, "interpolation": "bicubic"}, max(size) + 3
    train = decoded(images, TRAIN | bicubic)
    evaluated = decoded(images, bicubic | {"crop": "center", "resize": resize})["x"]
    for index, image in enumerate(images):
        picture, box = opened(image, mode), train["x_box"][index]
        assert_close(train["x"][index], box_resized(picture, box, size, BICUBIC), index)
        assert_close(evaluated[index], center_cropped(picture, resize, size, BICUBIC), index)


@pytest.mark.parametrize("scale", [0.25, 1, 3, 15.9, 17, 40])
def test_bicubic_by_any_factor(scale):
    image = make("png", round(20 * scale), 29)
    found = decoded([image], {"image": "rgb", "size": [20, 29], "interpolation": "bicubic"})["x"]
    assert_close(found[0], array_of(opened(image).resize((29, 20), BICUBIC)))


def test_bicubic_and_fit_on_real_photographs():
    images = real_photographs()[:12]
    bicubic = TRAIN | {"size": [224, 224], "interpolation": "bicubic"}
    train = decoded(images, bicubic)
    fitted = decoded(images, bicubic | {"crop": "fit", "flip": False})["x"]
    for index, picture in enumerate(map(opened, images)):
        box = train["x_box"][index]
        assert_close(train["x"][index], box_resized(picture, box, [224, 224], BICUBIC))
        assert_close(fitted[index], array_of(ImageOps.pad(picture, (224, 224), BICUBIC)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("mode", ["rgb", "gray"])
@pytest.mark.parametrize("size", [[16, 16], [31, 44], [150, 99]], ids=str)
def test_fit_is_pillows_pad(size, mode, interpolation):
    images = [make(kind, *sides) for kind in ("jpeg", "png") for sides in SIDES]
    fit = TRAIN | {"image": mode, "size": size, "crop": "fit", "interpolation": interpolation}
    found = decoded(images, fit)
    assert set(found["x_box"][:, 4]) == {0, 1}
    for image, pixels, box in zip(images, found["x"], found["x_box"], strict=True):
        resampling = Image.Resampling[interpolation.upper()]
        expected = array_of(ImageOps.pad(opened(image, mode), size[::-1], resampling))
        assert_close(pixels, expected[:, :: -1 if box[4] else 1], box)


def test_a_fitted_images_box_reaches_beyond_it():
    images = [make("jpeg", 40, 80), make("png", 90, 30), make("png", 1, 500)]
    found = decoded(images, {"image": "rgb", "size": [30, 30], "crop": "fit", "box": True})
    assert found["x_box"][0] == pytest.approx([-8 * 40 / 15, 0, 80, 80, 0])
    assert found["x_box"][1].tolist() == [0, -30, 90, 90, 0]
    assert found["x"][2].any(axis=(1, 2)).sum() == 1  # a side is never scaled to nothing


@pytest.mark.parametrize("side", [2048, 5000])
def test_a_large_declared_shape(side):
    shape = [side, side, 3]
    image = saved(Image.new("RGB", (side, side), (128, 128, 128)), "JPEG")
    found = decoded([image], {"image": "rgb", "shape": shape})["x"]
    assert found.shape == (1, *shape) and found.min() == found.max() == 128
    raw = decoded([found.tobytes()], {"raw": "uint8", "shape": shape})["x"]
    assert np.array_equal(raw, found)


def test_a_shape_that_no_batch_could_hold():
    with pytest.raises(TooLarge, match="--max-batch-bytes"):
        image_parser({"image": "rgb", "shape": [40_000, 40_000, 3]})


def test_a_draft_needs_a_size():
    with pytest.raises(InvalidArgument, match=r"draft needs decode\.size"):
        image_parser({"image": "rgb", "draft": True})


def test_importing_the_engine_leaves_pillows_limit_alone():
    script = "import PIL.Image as I; limit = I.MAX_IMAGE_PIXELS; import recordfeed_engine.engine"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert I.MAX_IMAGE_PIXELS == limit"], check=True
    )


def test_pillows_limit_does_not_stop_a_crop(monkeypatch):
    image = make("png palette", 60, 60)
    expected = decoded([image], TRAIN)["x"]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(decoded([image], TRAIN)["x"], expected)
