"""A batch's images: their sizes are read first, and then threads decode them into one array."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.decoding import jpeg_kernels
from recordfeed_engine.batch.decoding.headers import Header, read_header
from recordfeed_engine.batch.decoding.libjpeg import Libjpeg
from recordfeed_engine.batch.decoding.pictures import Mode, converted, pixels_of, read_picture
from recordfeed_engine.batch.decoding.png import read_png
from recordfeed_engine.batch.decoding.recipe import Cut, Recipe
from recordfeed_engine.batch.decoding.resizing import Window, resize_into
from recordfeed_engine.batch.decoding.values import BadValue, BadValues, Decoded, Spans, batch_shape
from recordfeed_engine.core.errors import TooLarge
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import DType, dtype_named
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, Shape
from recordfeed_engine.core.workers import share

MODES: dict[Mode, tuple[str, int]] = {
    "rgb": ("uint8", 3),
    "gray": ("uint8", 1),
    "rgba": ("uint8", 4),
    "gray16": ("uint16", 1),
    "float32": ("float32", 1),
}
_CPUS = usable_cpus()
_MOST_DECODING_BYTES = 128 * MIB  # fewer threads decode at once where they would need more
_TASK_BYTES = 2048  # of the Python objects that describe one image
_MOST_UNCROPPED = 256  # times the output's area
_REMEDY = "decode.size resizes them, and decode.pad pads them"


@dataclass(frozen=True)
class ImageType:
    mode: Mode
    recipe: Recipe
    shape: Shape | None  # that each output must have
    nearest: bool
    pad: bool
    box: bool
    limits: Limits
    libjpeg: Libjpeg | None

    @property
    def dtype(self) -> DType:
        return dtype_named(MODES[self.mode][0])


class _Task(NamedTuple):
    encoded: memoryview
    header: Header
    cut: Cut
    resized: Cut  # what is resized, to take the cut from
    memory: int  # that decoding it takes


def decode_images(spans: Spans, wanted: ImageType, seeds: Ints | None, admit: Admit) -> Decoded:
    admit(bookkeeping := _TASK_BYTES * len(spans))
    tasks, channels = _plan(spans, wanted, seeds), MODES[wanted.mode][1]
    sizes = [(task.cut.rows.size, task.cut.columns.size, channels) for task in tasks]
    shapes = np.array(sizes, np.int64).reshape(-1, 3)
    declared = wanted.shape or (*(wanted.recipe.size or (-1, -1)), channels)
    shape = (len(tasks), *batch_shape(shapes, declared, wanted.pad, _REMEDY))
    admit(math.prod(shape) * wanted.dtype.numpy.itemsize)
    out = (np.zeros if wanted.pad else np.empty)(shape, wanted.dtype.numpy)
    _decode_all(tasks, wanted, out, admit)
    admit(-bookkeeping)

    extras: dict[str, Array] = {"_shape": shapes} if wanted.pad else {}
    if wanted.box:
        extras["_box"] = np.array([task.cut.box() for task in tasks], np.float32).reshape(-1, 5)
    return Decoded(out, extras)


def _plan(spans: Spans, wanted: ImageType, seeds: Ints | None) -> list[_Task]:
    facts = np.zeros((len(spans), jpeg_kernels.FACTS), np.int64)
    jpeg_kernels.survey_jpegs(spans.data, spans.starts, spans.sizes, facts)
    draws = [[]] * len(spans) if seeds is None else wanted.recipe.draws(seeds).tolist()
    data, tasks, problems = spans.data.data, [], {}
    places = zip(spans.starts.tolist(), spans.sizes.tolist(), facts.tolist(), strict=True)
    for index, (start, size, jpeg_facts) in enumerate(places):
        try:
            tasks.append(_task(data[start : start + size], jpeg_facts, draws[index], wanted))
        except BadValue as problem:
            problems[index] = str(problem)
    if problems:
        raise BadValues.of(problems, len(spans))
    return tasks


def _task(
    encoded: memoryview, jpeg_facts: list[int], draws: list[float], wanted: ImageType
) -> _Task:
    header = read_header(encoded, jpeg_facts)
    if wanted.mode == "float32" and header.format != "PNG":
        raise BadValue(f"is a {header.format}, but float32 is stored as an RGBA PNG")
    cut = wanted.recipe.cut(header.height, header.width, draws)
    resized = _resized_part(cut, wanted)
    memory = _memory(len(encoded), header, resized, wanted)
    try:
        wanted.limits.check("max_image_pixels", header.height * header.width, "pixels")
        for limit in ("max_batch_bytes", "memory_limit"):
            wanted.limits.check(limit, memory, "bytes to decode it")
    except TooLarge as error:
        image = f"{header.format} of {header.height:,} by {header.width:,}"
        raise BadValue(f"is a {image}; {error.message}") from None
    return _Task(encoded, header, cut, resized, memory)


def _resized_part(cut: Cut, wanted: ImageType) -> Cut:
    """Pillow rounds a part otherwise than the whole, and dividing by alpha magnifies that. So
    what it resizes is cropped afterwards, unless the image is so long that this would be costly."""
    rows, columns, flip = cut
    is_pillows = wanted.mode != "rgb" and not wanted.nearest
    if is_pillows and rows.scaled * columns.scaled <= _MOST_UNCROPPED * rows.size * columns.size:
        return Cut(rows.uncropped(), columns.uncropped(), flip)
    return Cut(rows.clipped(), columns.clipped(), flip)


def _memory(stored: int, header: Header, cut: Cut, wanted: ImageType) -> int:
    """At most: copies of the pixels, a resize's first pass and its result, and its filters."""
    is_direct = header.format == "JPEG" and wanted.libjpeg and not header.is_cmyk
    # Pillow makes one more to resize with alpha.
    copies = {"rgb": 2 if is_direct else 3, "rgba": 4}.get(wanted.mode, 3)
    pixels = (4 * copies + header.held) * header.height * header.width
    resizing = 4 * cut.columns.size * (header.height + 5 * cut.rows.size)
    return 2 * stored + pixels + resizing + 256 * (header.height + header.width) + MIB // 4


def _decode_all(tasks: list[_Task], wanted: ImageType, out: Array, admit: Admit) -> None:
    largest = sorted((task.memory for task in tasks), reverse=True)[:_CPUS]
    while len(largest) > 1 and sum(largest) > _MOST_DECODING_BYTES:
        largest.pop()
    waiting, problems = iter(range(len(tasks))), {}

    def work(_: int) -> None:
        for index in waiting:
            try:
                _decode(tasks[index], wanted, out[index])
            except BadValue as problem:
                problems[index] = str(problem)

    admit(sum(largest))
    share(work, len(largest))
    admit(-sum(largest))
    if problems:
        raise BadValues.of(problems, len(tasks))


def _decode(task: _Task, wanted: ImageType, out: Array) -> None:
    cut, resized = task.cut, task.resized
    window = _read(task, resized.rows.needed(), resized.columns.needed(), wanted)
    if resized == cut and out.shape[:2] == (cut.rows.size, cut.columns.size):
        resize_into(out, window, cut, wanted.nearest)
        return
    part = np.empty((resized.rows.size, resized.columns.size, out.shape[2]), out.dtype)
    resize_into(part, window, resized, wanted.nearest)
    if not wanted.pad:
        out[...] = 0
    out[_overlap(cut, resized)] = part[_overlap(resized, cut)]


def _overlap(cut: Cut, other: Cut) -> tuple[slice, slice]:
    return cut.rows.shared_with(other.rows), cut.columns.shared_with(other.columns, cut.flip)


def _read(task: _Task, rows: slice, columns: slice, wanted: ImageType) -> Window:
    encoded, header, mode = task.encoded, task.header, wanted.mode
    if header.format == "JPEG" and wanted.libjpeg:
        window = wanted.libjpeg.read(encoded, header, rows, columns)
        return Window(converted(window.pixels, mode, header.is_cmyk), window.top, window.left)
    stored = read_png(encoded, header) if header.format == "PNG" else encoded
    if isinstance(stored, np.ndarray):
        return Window(converted(stored, mode), 0, 0)
    picture = read_picture(stored, header, rows, columns)
    return Window(pixels_of(picture, mode), rows.start, columns.start)
