"""Decodes with Pillow, and converts colours as it does."""

import io
import struct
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
from zlib_ng import zlib_ng

from pipeline.decoding.headers import PNG_SIGNATURE, Format, Header, broken
from pipeline.decoding.values import BadValue
from pipeline.tensors.types import Array

Mode = Literal["rgb", "gray", "rgba", "gray16", "float32"]

Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels is checked before Pillow sees an image
_READERS: dict[Format, Callable[[io.BytesIO], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


def read_picture(encoded: memoryview, header: Header, rows: slice, columns: slice) -> Image.Image:
    """These rows and columns of the image, or of an animation's first frame."""
    stored = _bare_png(encoded) if header.format == "PNG" else encoded
    try:
        picture = _READERS[header.format](io.BytesIO(stored))
        if picture.size != (header.width, header.height):
            raise ValueError("it declares two sizes")
        picture.load()
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise broken(header.format, str(error)[:200]) from None
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return picture if box == (0, 0, *picture.size) else picture.crop(box)


def _bare_png(encoded: memoryview) -> bytes:
    """Only the chunks that give pixels, checked: Pillow would trust the pixels' own, miss a cut
    end, and inflate text and colour profiles."""
    kept, at, name = [memoryview(PNG_SIGNATURE)], len(PNG_SIGNATURE), b""
    while name != b"IEND":
        try:
            size, name = struct.unpack_from(">I4s", encoded, at)
            [checksum] = struct.unpack_from(">I", encoded, at + 8 + size)
        except struct.error:
            raise broken("PNG", "it is cut short") from None
        if name in _PIXEL_CHUNKS or not name.isalpha() or name[:1].isupper():
            if zlib_ng.crc32(encoded[at + 4 : at + 8 + size]) != checksum:
                raise broken("PNG", f"the chunk at byte {at:,} fails its checksum")
            kept.append(encoded[at : at + 12 + size])
        at += 12 + size
    return b"".join(kept)


def picture_of(pixels: Array, is_cmyk: bool) -> Image.Image:
    """From what libjpeg gives."""
    mode, stored = ("CMYK", "CMYK;I") if is_cmyk else ("RGBA", "RGBA")
    return Image.frombuffer(mode, pixels.shape[1::-1], pixels, "raw", stored, 0, 1)


def pixels_of(picture: Image.Image, mode: Mode) -> Array:
    """`[height, width, channels]`. An `rgb` pixel has a fourth byte, which means nothing."""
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
    stored = picture.tobytes("raw", "RGBX" if mode == "rgb" else colours)
    pixels = np.frombuffer(stored, np.uint8).reshape(shape)
    return pixels * np.uint16(257) if mode == "gray16" else pixels
