"""Converts a folder of class folders of images."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.catalog.survey.inference import Survey, columns_for
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.files.writing.examples import serialize_columns
from recordfeed_engine.files.writing.from_python import columns_of
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_server.conversion.conversion import BLOCK_BYTES, Block, Conversion
from recordfeed_server.conversion.sources import USE_WRITER, SourceFile, Sources, is_hidden, reading

_KEYS = ("image", "label", "class_name", "path")
_SPLIT_NAMES = {"dev", "eval", "test", "testing", "train", "training", "val", "valid", "validation"}
_MOST_IMAGES_PER_BLOCK = 256
_TRIAL = {"image": {"dtype": "string", "decode": {"image": "rgb", "size": [8, 8], "draft": True}}}


def convert_images(conversion: Conversion, sources: Sources, limits: Limits) -> None:
    conversion.check_names(_KEYS)
    files = [file for file in sources.files if "/" in file.inner]
    if not files:
        raise InvalidArgument(
            f"{quoted(sources.files[0].path)} is in no class folder. Give the folder that holds "
            f"one folder for each class or, for other labels or none, use Python. {USE_WRITER}"
        )
    conversion.passed_over += [
        f"{quoted(file.path)} is in no class folder"
        for file in sources.files
        if "/" not in file.inner
    ]
    labels = {name: label for label, name in enumerate(_class_names(sources.folders))}
    counts = Counter(map(_class_of, files))
    conversion.notes.append(f"{len(labels):,} classes, from label 0: {quoted(list(labels), 400)}")
    if empty := [name for name in labels if not counts[name]]:
        conversion.notes.append(f"These have a label but no images: {quoted(empty, 400)}")

    # A stream's shuffle buffer could not mix classes that were stored one after another.
    files.sort(key=lambda file: hashlib.sha256(os.fsencode(file.inner)).digest())
    trial = FeatureOptions.read({"features": _TRIAL}, limits)
    parser = ExampleParser(columns_for(trial, Survey(limits), limits))
    tasks = (partial(_block, conversion, parser, labels, some) for some in _groups(files))
    conversion.run(tasks, sum(file.size for file in files))


def _class_names(folders: list[str]) -> list[str]:
    """A folder with no images counts too, so that the labels of two splits agree."""
    names = {
        entry.name
        for folder in folders
        for entry in Path(folder).iterdir()
        if entry.is_dir() and not is_hidden(entry.name)
    }
    splits = sorted(name for name in names if name.lower() in _SPLIT_NAMES)
    if splits and (len(splits) > 1 or len(names) == 1):  # a lone `train` may be the vehicle
        raise InvalidArgument(
            f"the folders {quoted(splits)} look like splits, and would be taken for classes; "
            f"convert each by itself, as {quoted(os.path.join(folders[0], splits[0]))}"
        )
    return sorted(names)


def _class_of(file: SourceFile) -> str:
    return file.inner.partition("/")[0]


def _groups(files: list[SourceFile]) -> Iterator[list[SourceFile]]:
    start = size = 0
    for stop, file in enumerate(files, 1):
        size += file.size
        if size >= BLOCK_BYTES or stop - start == _MOST_IMAGES_PER_BLOCK or stop == len(files):
            yield files[start:stop]
            start, size = stop, 0


def _block(
    conversion: Conversion,
    parser: ExampleParser,
    labels: Mapping[str, int],
    files: list[SourceFile],
) -> Block:
    images = {}
    for file in files:
        with reading(file.path):
            images[file] = Path(file.path).read_bytes()
    block = Block([], keys=_KEYS, source_bytes=sum(file.size for file in files))
    kept = _decodable(images, parser, block)
    table = {
        "image": [images[file] for file in kept],
        "label": [labels[_class_of(file)] for file in kept],
        "class_name": [os.fsencode(_class_of(file)) for file in kept],
        "path": [os.fsencode(file.inner) for file in kept],
    }
    records, _ = conversion.serialize(*columns_of(table, lambda row: quoted(kept[row].path)))
    block.frames = [each.framed() for each in records]
    return block


def _decodable(
    images: Mapping[SourceFile, bytes], parser: ExampleParser, block: Block
) -> list[SourceFile]:
    """Decode the images as a stream will, so that no bad one is left to stop a training run."""
    files = list(images)
    serialized = serialize_columns(*columns_of({"image": list(images.values())}, str))
    records = Records.of([each[row] for each in serialized for row in range(len(each))])
    while True:
        try:
            damaged = parser.parse(records, lambda _: None)[0].damaged
            break
        except Unparsable as unparsable:
            block.passed_over += _described(unparsable.faults, files)
            records = records.without(unparsable.faults)
            files = [file for row, file in enumerate(files) if row not in unparsable.faults]
    block.notes += [f"Kept {each}" for each in _described(damaged, files)]
    return files


def _described(faults: Mapping[int, Error], files: list[SourceFile]) -> list[str]:
    return [f"{quoted(files[row].path)}: {faults[row].message}" for row in sorted(faults)]
