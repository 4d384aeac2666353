"""Decodes with Pillow, and converts colours as it does."""

import io
from collections.abc import Callable
from typing import Literal

import numpy as np
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from recordfeed_engine.batch.decoding.headers import Format, Header, broken
from recordfeed_engine.batch.decoding.values import BadValue
from recordfeed_engine.core.tensors.types import Array

Mode = Literal["rgb", "gray", "rgba", "gray16", "float32"]

Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels is checked before Pillow sees an image
_READERS: dict[Format, Callable[[io.BytesIO], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}


def read_picture(
    encoded: memoryview | bytes, header: Header, rows: slice, columns: slice
) -> Image.Image:
    """These rows and columns of the image, or of an animation's first frame."""
    try:
        picture = _READERS[header.format](io.BytesIO(encoded))
        if picture.size != (header.width, header.height):
            raise ValueError("it declares two sizes")
        picture.load()
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise broken(header.format, str(error)[:200]) from None
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return picture if box == (0, 0, *picture.size) else picture.crop(box)


def converted(pixels: Array, mode: Mode, is_cmyk: bool = False) -> Array:
    """From gray, RGB, RGBA or libjpeg's inverted CMYK."""
    channels = pixels.shape[2]
    if is_cmyk:
        picture = Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I", 0, 1)
    elif (channels, mode) in ((1, "gray"), (3, "rgb"), (4, "rgb"), (4, "rgba")):
        return pixels
    else:
        picture = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    return pixels_of(picture, mode)


def pixels_of(picture: Image.Image, mode: Mode) -> Array:
    """`[height, width, channels]`."""
    shape = (picture.height, picture.width, -1)
    if mode == "float32":
        if picture.mode != "RGBA":
            raise BadValue(f"has the colours {picture.mode}, but float32 is stored as RGBA")
        return np.frombuffer(picture.tobytes(), np.float32).reshape(shape)
    if picture.mode == "I;16":
        levels = np.asarray(picture)
        if mode == "gray16":
            return levels.reshape(shape)
        picture = Image.fromarray((levels >> 8).astype(np.uint8))  # where Pillow would clip
    if mode != "rgba":
        picture.info.pop("transparency", None)
    colours = {"rgb": "RGB", "rgba": "RGBA"}.get(mode, "L")
    try:
        picture = picture if picture.mode == colours else picture.convert(colours)
    except ValueError as error:
        raise BadValue(f"is an image whose colours cannot be read: {error}") from None
    pixels = np.frombuffer(picture.tobytes(), np.uint8).reshape(shape)
    return pixels * np.uint16(257) if mode == "gray16" else pixels
