"""A batch's images: their sizes are read first, and then threads decode them into one array.

Ordinary JPEGs go through photos.py all at once. Every other image is a task, which runs in Python.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.decoding.headers import Header, read_header
from recordfeed_engine.batch.decoding.jpeg_kernels import HEIGHT, ORDINARY, VERDICT, WIDTH
from recordfeed_engine.batch.decoding.libjpeg import Libjpeg, survey_jpegs
from recordfeed_engine.batch.decoding.photos import Photos, threads_within_memory
from recordfeed_engine.batch.decoding.pictures import (
    Mode,
    converted,
    read_picture,
    refuse_coloured_palette,
    window_of,
)
from recordfeed_engine.batch.decoding.png import read_png
from recordfeed_engine.batch.decoding.recipe import Cut, Interpolation, Recipe, boxes_of
from recordfeed_engine.batch.decoding.recipe_kernels import COLUMNS, ROWS, SCALED, SIZE
from recordfeed_engine.batch.decoding.resizing import Window, resize_into
from recordfeed_engine.batch.decoding.values import BadValue, BadValues, Decoded, Spans, batch_shape
from recordfeed_engine.core.errors import TooLarge
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import DType, dtype_named
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, Shape
from recordfeed_engine.core.workers import share

# Each mode's type and channels.
MODES: dict[Mode, tuple[str, int]] = {
    "rgb": ("uint8", 3),
    "gray": ("uint8", 1),
    "rgba": ("uint8", 4),
    "gray16": ("uint16", 1),
    "float32": ("float32", 1),
    "index": ("uint8", 1),
}
_TASK_BYTES = 2048  # of the Python objects that describe one image
_MOST_UNCROPPED = 256  # times the output's area
_REMEDY = "decode.size resizes them, and decode.pad pads them"
_DAMAGED = (
    "is a JPEG whose compressed pixels are damaged. It is delivered as Pillow and TensorFlow "
    "decode it, so part of it may be gray or discoloured. Other images may be damaged too."
)


@dataclass(frozen=True)
class ImageType:
    mode: Mode
    recipe: Recipe
    shape: Shape | None  # that each output must have
    interpolation: Interpolation
    draft: bool
    pad: bool
    box: bool
    limits: Limits
    libjpeg: Libjpeg | None

    @property
    def dtype(self) -> DType:
        return dtype_named(MODES[self.mode][0])

    @property
    def suits_photos(self) -> bool:
        return self.mode == "rgb" and self.interpolation != "nearest" and self.libjpeg is not None


class _Task(NamedTuple):
    place: int  # in the batch
    header: Header
    cut: Cut
    resized: Cut  # the part that is resized, from which the cut is then taken
    memory: int  # that decoding it takes


def decode_images(spans: Spans, wanted: ImageType, seeds: Ints | None, admit: Admit) -> Decoded:
    admit(bookkeeping := _TASK_BYTES * len(spans))
    decoded = _Batch(spans, wanted).decode(seeds, admit)
    admit(-bookkeeping)
    return decoded


class _Batch:
    def __init__(self, spans: Spans, wanted: ImageType) -> None:
        self._spans = spans
        self._wanted = wanted
        self._facts = survey_jpegs(spans)
        self._headers: dict[int, Header] = {}
        self._problems: dict[int, str] = {}
        self._damaged: dict[int, str] = {}

    def decode(self, seeds: Ints | None, admit: Admit) -> Decoded:
        wanted, facts, limits = self._wanted, self._facts, self._wanted.limits
        is_photo = (facts[:, VERDICT] == ORDINARY) & wanted.suits_photos
        is_photo &= facts[:, HEIGHT] * facts[:, WIDTH] <= limits.max_image_pixels
        self._cuts = wanted.recipe.cuts(*self._stored_sizes(is_photo), seeds)
        photos = Photos(
            self._spans, facts, self._cuts, wanted.draft, wanted.interpolation == "bicubic"
        )
        is_photo &= photos.memory <= min(limits.max_batch_bytes, limits.memory_limit)
        tasks = self._tasks(np.flatnonzero(~is_photo))
        self._raise_problems()

        out, shapes = self._allocate(admit)
        if wanted.libjpeg and is_photo.any():
            left_over = photos.decode(np.flatnonzero(is_photo), wanted.libjpeg, out, admit)
            tasks += self._tasks(left_over)
        if tasks:
            self._run(tasks, out, admit)
        self._raise_problems()

        extras: dict[str, Array] = {"_shape": shapes} if wanted.pad else {}
        if wanted.box:
            extras["_box"] = boxes_of(self._cuts)
        damaged = BadValues.of(self._damaged, len(out)) if self._damaged else None
        return Decoded(out, extras, damaged)

    @contextmanager
    def _noting_problem(self, index: int) -> Iterator[None]:
        """Lets the batch go on past a bad image, so that one attempt finds all of them."""
        try:
            yield
        except BadValue as problem:
            self._problems[index] = str(problem)

    def _raise_problems(self) -> None:
        if self._problems:
            raise BadValues.of(self._problems, len(self._spans))

    def _header(self, index: int) -> Header:
        if index not in self._headers:
            header = read_header(self._spans[index].data, self._facts[index])
            if self._wanted.mode == "float32" and header.format != "PNG":
                raise BadValue(f"is a {header.format}, but float32 is stored as an RGBA PNG")
            pixels = header.height * header.width
            _check_limit(self._wanted.limits, "max_image_pixels", pixels, "pixels", header)
            self._headers[index] = header
        return self._headers[index]

    def _stored_sizes(self, is_photo: Array) -> tuple[Ints, Ints]:
        """Return the heights and the widths. An image whose header is bad counts as 1 by 1."""
        heights, widths = (np.where(is_photo, self._facts[:, side], 1) for side in (HEIGHT, WIDTH))
        for index in np.flatnonzero(~is_photo).tolist():
            with self._noting_problem(index):
                header = self._header(index)
                heights[index], widths[index] = header.height, header.width
        return heights, widths

    def _tasks(self, indexes: Ints) -> list[_Task]:
        wanted, tasks = self._wanted, []
        for index in indexes.tolist():
            with self._noting_problem(index):
                header, cut = self._header(index), Cut.from_row(self._cuts[index])
                resized = _resized_part(cut, wanted)
                memory = _memory(self._spans.sizes.item(index), header, resized, wanted)
                for limit in ("max_batch_bytes", "memory_limit"):
                    _check_limit(wanted.limits, limit, memory, "bytes to decode it", header)
                tasks.append(_Task(index, header, cut, resized, memory))
        return tasks

    def _allocate(self, admit: Admit) -> tuple[Array, Array]:
        """Return the output, zeroed if any of it will stay black, and each image's shape."""
        wanted, channels = self._wanted, MODES[self._wanted.mode][1]
        sizes = self._cuts[:, [ROWS + SIZE, COLUMNS + SIZE]]
        shapes = np.column_stack([sizes, np.full(len(sizes), channels)]).copy(order="C")
        declared = wanted.shape or (*(wanted.recipe.size or (-1, -1)), channels)
        shape = (len(shapes), *batch_shape(shapes, declared, wanted.pad, _REMEDY))
        admit(math.prod(shape) * wanted.dtype.numpy.itemsize)
        has_black = wanted.pad or (sizes > self._cuts[:, [ROWS + SCALED, COLUMNS + SCALED]]).any()
        return (np.zeros if has_black else np.empty)(shape, wanted.dtype.numpy), shapes

    def _run(self, tasks: list[_Task], out: Array, admit: Admit) -> None:
        waiting = deque(tasks)  # whose `popleft` is atomic, with the GIL or without

        def work(_: int) -> None:
            while task := _next_or_none(waiting):
                with self._noting_problem(task.place):
                    self._decode(task, out[task.place])

        threads, memory = threads_within_memory(np.array([task.memory for task in tasks]))
        admit(memory)
        share(work, threads)
        admit(-memory)

    def _decode(self, task: _Task, out: Array) -> None:
        cut, resized, interpolation = task.cut, task.resized, self._wanted.interpolation
        window = self._read(task, *resized.needed(interpolation))
        if window.is_damaged:
            self._damaged[task.place] = _DAMAGED
        if resized == cut and out.shape[:2] == (cut.rows.size, cut.columns.size):
            resize_into(out, window, cut, interpolation)
            return
        part = np.empty((resized.rows.size, resized.columns.size, out.shape[2]), out.dtype)
        resize_into(part, window, resized, interpolation)
        out[_overlap(cut, resized)] = part[_overlap(resized, cut)]

    def _read(self, task: _Task, rows: slice, columns: slice) -> Window:
        encoded, header, wanted = self._spans[task.place].data, task.header, self._wanted
        # libjpeg always gives colours, which would hide whether the image is gray, as an index is.
        if header.suits_libjpeg and wanted.libjpeg and wanted.mode != "index":
            window = wanted.libjpeg.read(encoded, self._facts[task.place], rows, columns)
            return window._replace(pixels=converted(window.pixels, wanted.mode, header.is_cmyk))
        stored = read_png(encoded, header) if header.format == "PNG" else encoded
        if isinstance(stored, np.ndarray):
            return Window(converted(stored, wanted.mode), 0, 0)
        picture = read_picture(stored, header)
        if wanted.mode in ("gray", "gray16") and wanted.interpolation == "nearest":
            refuse_coloured_palette(picture)
        return window_of(picture, rows, columns, wanted.mode)


def _next_or_none(waiting: deque[_Task]) -> _Task | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _check_limit(limits: Limits, limit: str, amount: int, what: str, header: Header) -> None:
    try:
        limits.check(limit, amount, what)
    except TooLarge as error:
        image = f"{header.format} of {header.height:,} by {header.width:,}"
        raise BadValue(f"is a {image}; {error.message}") from None


def _resized_part(cut: Cut, wanted: ImageType) -> Cut:
    """Return the part of the image to resize.

    Pillow rounds a part differently from the whole, and dividing by alpha magnifies that. So where
    Pillow resizes, the crop is taken afterwards, unless the image is so long that this is costly.
    """
    rows, columns, flip = cut
    is_pillows = wanted.mode != "rgb" and wanted.interpolation != "nearest"
    if is_pillows and rows.scaled * columns.scaled <= _MOST_UNCROPPED * rows.size * columns.size:
        return Cut(rows.uncropped(), columns.uncropped(), flip)
    return Cut(rows.without_black(), columns.without_black(), flip)


def _memory(stored: int, header: Header, cut: Cut, wanted: ImageType) -> int:
    """Return the most that a task holds: copies of the pixels, a resize's passes, and filters."""
    is_direct = header.suits_libjpeg and wanted.libjpeg and not header.is_cmyk
    # Pillow makes one more copy to resize with alpha.
    copies = {"rgb": 2 if is_direct else 3, "rgba": 4}.get(wanted.mode, 3)
    pixels = (4 * copies + header.held) * header.height * header.width
    resizing = 4 * cut.columns.size * (header.height + 5 * cut.rows.size)
    return 2 * stored + pixels + resizing + 256 * (header.height + header.width) + MIB // 2


def _overlap(cut: Cut, other: Cut) -> tuple[slice, slice]:
    """Return the rows and columns of what `cut` delivers that `other` delivers too."""
    return cut.rows.shared_with(other.rows), cut.columns.shared_with(other.columns, cut.flip)
