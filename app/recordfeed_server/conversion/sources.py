"""Finds the files that `convert` was given, and tells what kind of data they are."""

import bz2
import glob
import gzip
import lzma
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple

from recordfeed_engine.core.errors import InvalidArgument, NotFound, quoted
from recordfeed_engine.files.reading.kernels import starts_with_frame
from recordfeed_engine.files.reading.signatures import codec_of
from recordfeed_engine.files.reading.suspicions import held_out_cases
from recordfeed_engine.files.storage.base import File
from recordfeed_engine.files.writing.pieces import read_only

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A `.json` file may hold JSON Lines, but beside other data it is more likely a description.
Format = Literal["TFRecord", "Parquet", "JSON Lines", "JSON", "images", "other"]

_HEAD_BYTES = 4096
_COMPRESSED = r"(\.(gz|bz2|xz|zstd?))?$"
_BY_NAME: dict[Format, re.Pattern[str]] = {
    "images": re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|hei[cf]|avif)$", re.IGNORECASE),
    "Parquet": re.compile(r"\.(parquet|pq)$", re.IGNORECASE),
    "JSON Lines": re.compile(rf"\.(jsonl|ndjson){_COMPRESSED}", re.IGNORECASE),
    "JSON": re.compile(rf"\.json{_COMPRESSED}", re.IGNORECASE),
    "TFRecord": re.compile(rf"\.tfrecords?(-[0-9]+-of-[0-9]+)?{_COMPRESSED}", re.IGNORECASE),
}
_BY_START: dict[Format, re.Pattern[bytes]] = {
    "images": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL),
    "Parquet": re.compile(rb"PAR1"),
    "JSON": re.compile(rb"(\xef\xbb\xbf)?\s*\{"),
}
_OPENERS: dict[str | None, Any] = {"GZIP": gzip.open, "BZIP2": bz2.open, "ZSTD": zstd.open}
_READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

USE_WRITER = """Read it in Python, and give its records to recordfeed.Writer:

    with recordfeed.Writer("data/train") as writer:
        writer.write_batch(pandas.read_csv("train.csv"))  # a table at a time
        writer.write({"image": jpeg_bytes, "label": 3})  # or a record at a time"""


class SourceFile(NamedTuple):
    path: str
    inner: str  # its path below the SOURCE folder, or "" if it is a SOURCE itself
    size: int
    format: Format


class Sources(NamedTuple):
    format: Format
    files: list[SourceFile]
    others: list[str]  # the paths of what else the folders hold
    folders: list[str]
    mixed_splits: str | None = None  # says so, if one pattern found training and held-out files


def find_sources(patterns: Sequence[str], destination: str) -> Sources:
    found: list[SourceFile] = []
    folders, searches = [], []
    for pattern in patterns:
        start = len(found)
        path = os.path.expanduser(pattern)
        paths = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        if not paths and re.search(r"://|@[0-9]|,", pattern):  # a stream's kind of pattern
            return Sources("TFRecord", [], [], [])
        if not paths:
            raise NotFound(f"{quoted(pattern)} does not exist")
        for path in paths:
            if os.path.isdir(path):
                folders.append(path)
                found += _walk(path, "", frozenset())
            elif os.path.isfile(path):
                found.append(_source_file(path, ""))
            else:
                raise InvalidArgument(f"{quoted(path)} is a pipe or a device; save it to a file")
        searches.append([file.path for file in found[start:]])
    found = list({os.path.abspath(file.path): file for file in found}.values())
    # An earlier run may have left its shards inside the folder that is converted.
    earlier = re.compile(re.escape(os.path.abspath(destination)) + "-[0-9]+-of-").match
    chosen = _choose([file for file in found if not earlier(os.path.abspath(file.path))], patterns)
    chosen = chosen or _choose(found, patterns)
    if not chosen:
        raise _nothing_readable(patterns, found)
    paths_chosen = {file.path for file in chosen}
    others = [file.path for file in found if file.path not in paths_chosen]
    listings = ([File(path, 0, "") for path in each if path in paths_chosen] for each in searches)
    doubts = (message for files in listings for message, _ in held_out_cases(files))
    # An image's name may hold any word, and its class folders have a check of their own.
    mixed_splits = None if chosen[0].format == "images" else next(doubts, None)
    return Sources(chosen[0].format, chosen, others, folders, mixed_splits)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: str, inner: str, ancestors: frozenset[str]) -> Iterator[SourceFile]:
    if (real := os.path.realpath(folder)) in ancestors:  # a link back up the tree
        return
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name == "_delta_log":
            message = f"{quoted(folder)} is a Delta table, whose files include deleted rows"
            raise InvalidArgument(f"{message}. {USE_WRITER}")
        if is_hidden(entry.name) or not (entry.is_dir() or entry.is_file() or entry.is_symlink()):
            yield SourceFile(entry.path, inner + entry.name, 0, "other")
        elif entry.is_dir():
            yield from _walk(entry.path, f"{inner}{entry.name}/", ancestors | {real})
        else:
            yield _source_file(entry.path, inner + entry.name)


def _source_file(path: str, inner: str) -> SourceFile:
    with reading(path):
        size = os.path.getsize(path)
    kind = next((kind for kind, name in _BY_NAME.items() if name.search(path)), None)
    if kind != "images" and re.search(r"(^|/)_[^/]*/|(^|/)_(common_)?metadata$", inner):
        kind = "other"  # such as Spark's `_temporary`
    kind = kind or _format_by_start(path)
    return SourceFile(path, inner, size, "JSON Lines" if kind == "JSON" and not inner else kind)


def _format_by_start(path: str) -> Format:
    with reading(path), open(path, "rb") as stored:
        head = stored.read(_HEAD_BYTES)
        if (codec := codec_of(head)) in ("SNAPPY", "HADOOP_SNAPPY"):
            return "TFRecord"
        if not starts_with_frame(read_only(head)):
            stored.seek(0)
            with suppress(*_READ_FAILURES):
                if codec == "ZLIB":
                    head = zlib.decompressobj().decompress(head, _HEAD_BYTES)
                else:
                    head = inflated(stored).read(_HEAD_BYTES)
    if starts_with_frame(read_only(head)):
        return "TFRecord"
    return next((kind for kind, start in _BY_START.items() if start.match(head)), "other")


def _choose(found: list[SourceFile], patterns: Sequence[str]) -> list[SourceFile]:
    """Return the files that are the data. Images and `.json` files count if they are most of it."""
    sizes = Counter[str]()
    for file in found:
        sizes[file.format] += file.size + 1
    formats = [kind for kind in ("TFRecord", "Parquet", "JSON Lines") if sizes[kind]]
    if sizes["images"] > sum(sizes[kind] for kind in (*formats, "JSON")):
        formats = ["images"]
    elif not formats and sizes["JSON"] > sizes["other"]:
        formats = ["JSON"]
    if len(formats) > 1:
        raise InvalidArgument(
            f"{quoted(patterns[0])} has both {formats[0]} and {formats[1]} files, "
            "or other sources do; convert one kind at a time, as with 'FOLDER/*.parquet'"
        )
    for file in found if formats else ():
        if not file.inner and file.format != formats[0] and "TFRecord" not in formats:
            raise InvalidArgument(f"{quoted(file.path)} is not {formats[0]}, as the others are")
    return [file for file in found if file.format in formats]


def _nothing_readable(patterns: Sequence[str], found: list[SourceFile]) -> InvalidArgument:
    if not found:
        return InvalidArgument(f"{quoted(patterns[0])} holds no files")
    largest = max(found, key=lambda file: file.size)
    return InvalidArgument(
        f"{quoted(largest.path)} is none of what `convert` reads: class folders of images, "
        f"JSON Lines, Parquet and TFRecord. {USE_WRITER}"
    )


def inflated(stored: IO[bytes]) -> IO[bytes]:
    """Return a file of the stored one's contents, inflated if its first bytes name a codec."""
    head = stored.read(16)
    stored.seek(0)
    opener = lzma.open if head.startswith(b"\xfd7zXZ\0") else _OPENERS.get(codec_of(head))
    return opener(stored) if opener else stored


@contextmanager
def reading(path: str, *failures: type[Exception]) -> Iterator[None]:
    """Turn a failure to read or inflate, or any of these others, into one that names the file."""
    caught: tuple[type[Exception], ...] = (*_READ_FAILURES, *failures)
    try:
        yield
    except caught as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidArgument(f"cannot read {quoted(path)}: {reason}", file=path) from None
