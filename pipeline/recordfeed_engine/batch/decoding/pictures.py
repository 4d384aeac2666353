"""Decodes with Pillow, and converts colours as it does."""

import io
import math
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
from recordfeed_engine.batch.decoding.resizing import Window
from recordfeed_engine.batch.decoding.values import BadValue
from recordfeed_engine.core.tensors.types import Array

Mode = Literal["rgb", "gray", "rgba", "gray16", "float32", "index"]

_READERS: dict[Format, Callable[[io.BytesIO], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}


def read_picture(encoded: memoryview | bytes, header: Header) -> Image.Image:
    """Decode the image, or an animation's first frame."""
    try:
        picture = _READERS[header.format](io.BytesIO(encoded))
        if picture.size != (header.width, header.height):
            raise ValueError("it declares two sizes")
        picture.load()
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise broken(header.format, str(error)[:200]) from None
    return picture


def window_of(picture: Image.Image, rows: slice, columns: slice, mode: Mode) -> Window:
    """Return at least these rows and columns, converted to the mode."""
    box = (columns.start, rows.start, columns.stop, rows.stop)
    # Cropping only saves time. Pillow objects to it past a limit that is not ours to change.
    is_too_large = picture.width * picture.height > (Image.MAX_IMAGE_PIXELS or math.inf)
    if is_too_large or box == (0, 0, *picture.size):
        return Window(_pixels_of(picture, mode), 0, 0)
    return Window(_pixels_of(picture.crop(box), mode), rows.start, columns.start)


def refuse_coloured_palette(picture: Image.Image) -> None:
    """For a mask that is read as gray, which would turn its classes into their colours' levels."""
    if picture.mode == "P":
        colours = np.array(picture.getpalette() or [], np.uint8).reshape(-1, 3)
        if (colours != colours[:, :1]).any():
            raise BadValue(
                "has a palette of colours, so gray would give their brightness and not a mask's "
                'classes; decode it with "image": "index"'
            )


def converted(pixels: Array, mode: Mode, is_cmyk: bool = False) -> Array:
    """Convert to the mode from gray, RGB, RGBA or libjpeg's inverted CMYK."""
    channels = pixels.shape[2]
    if is_cmyk:
        picture = Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I", 0, 1)
    elif (channels, mode) in ((1, "gray"), (1, "index"), (3, "rgb"), (4, "rgb"), (4, "rgba")):
        return pixels
    else:
        picture = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    return _pixels_of(picture, mode)


def _pixels_of(picture: Image.Image, mode: Mode) -> Array:
    """Return the picture in this mode, as `[height, width, channels]`."""
    shape = (picture.height, picture.width, -1)
    if mode == "float32":
        if picture.mode != "RGBA":
            raise BadValue(f"has the colours {picture.mode}, but float32 is stored as RGBA")
        return np.frombuffer(picture.tobytes(), np.float32).reshape(shape)
    if mode == "index":
        if picture.mode not in ("P", "L", "LA", "1"):
            better = "gray16" if picture.mode == "I;16" else "rgb"
            raise BadValue(f"has neither a palette nor 8-bit gray, so no index; use {better}")
        return np.asarray(picture).astype(np.uint8).reshape(shape)[..., :1]
    if picture.mode == "I;16":
        levels = np.asarray(picture)
        if mode == "gray16":
            return levels.reshape(shape)
        clear_level = picture.info.get("transparency")
        picture = Image.fromarray((levels >> 8).astype(np.uint8))  # where Pillow would clip
        if mode == "rgba" and clear_level is not None:
            picture.putalpha(Image.fromarray(levels != clear_level))
    if mode != "rgba":
        picture.info.pop("transparency", None)
    colours = {"rgb": "RGB", "rgba": "RGBA"}.get(mode, "L")
    try:
        picture = picture if picture.mode == colours else picture.convert(colours)
    except ValueError as error:
        raise BadValue(f"is an image whose colours cannot be read: {error}") from None
    pixels = np.frombuffer(picture.tobytes(), np.uint8).reshape(shape)
    return pixels * np.uint16(257) if mode == "gray16" else pixels
