"""A set of shards that appears only when it is complete.

The shards are written in a hidden folder beside their destination, which no pattern reads. The
writer holds a lock on that folder, so one that can be locked was left by a writer that died.

No system call replaces several files at once. So the old shards all leave before a new one comes:
at any moment a reader finds one whole set, or a part of one, which it refuses for its missing
shards. It never finds a mixture. If the change is cut short, the old set is put back, at once or
by the next writer of that name.
"""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from recordfeed_engine.core.errors import Conflict, InvalidArgument, quoted
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.files.writing.folders import locked, sync
from recordfeed_engine.files.writing.pieces import Pieces
from recordfeed_engine.files.writing.shard_file import DeflatedFile, PlainFile

ENDINGS = {None: ".tfrecord", "GZIP": ".tfrecord.gz", "ZLIB": ".tfrecord.zlib"}
_DRAFT_SUFFIX = ".recordfeed-writing"


class ShardSet:
    """Its methods raise OSError as it comes. Call `release` at the end, whatever has happened."""

    def __init__(self, prefix: str, shard_bytes: int, codec: str | None, overwrite: bool) -> None:
        self._prefix = _checked_prefix(prefix)
        self._shard_bytes = shard_bytes
        self._codec = codec
        self._overwrite = overwrite
        self._folder, name = self._prefix.parent, self._prefix.name
        self._shard_name = re.compile(rf"{re.escape(name)}-[0-9]+-of-[0-9]+(\.[^-]*)?")
        self._draft = self._folder / f".{name}{_DRAFT_SUFFIX}"
        # The folder that takes the old shards has a name that says how far the change has come.
        self._leaving, self._left = self._draft / "leaving", self._draft / "left"
        self._file: PlainFile | None = None
        self._count = self._room = 0
        self._threads = ThreadPoolExecutor(usable_cpus(), "recordfeed-deflate")
        self._cleanup = ExitStack()

    def begin(self) -> None:
        self._draft.mkdir(parents=True, exist_ok=True)
        if not self._cleanup.enter_context(locked(self._draft)):
            raise Conflict(f"another writer is writing {quoted(str(self._prefix))}")
        self._cleanup.callback(self._remove_draft)
        self._put_back_old_shards()
        for leftover in self._draft.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        self._shards_to_replace()

    def append(self, frames: Pieces) -> None:
        """A shard takes whole records while they fit, and always at least one."""
        while len(frames):
            ends = frames.bounds[1:] - frames.bounds[0]
            if self._file is None or ends[0] > self._room:
                self._file = self._next_file()
            count = max(1, int(np.searchsorted(ends, self._room, "right")))
            self._file.write(frames.between(0, count).whole)
            self._room -= int(ends[count - 1])
            frames = frames.between(count, len(frames))

    def publish(self) -> list[Path]:
        """Give the shards their names. With no records there is one shard, which is empty."""
        (self._file or self._next_file()).finish()
        drafts = [self._draft / str(number) for number in range(self._count)]
        for draft in drafts:
            sync(draft)
        ending = f"-of-{self._count:05d}{ENDINGS[self._codec]}"
        paths = [Path(f"{self._prefix}-{number:05d}{ending}") for number in range(self._count)]
        old = self._shards_to_replace()
        if len(paths) == 1 and old in ([], paths):
            drafts[0].replace(paths[0])
            sync(self._folder)
            return paths
        self._leaving.mkdir()
        for path in old:
            path.rename(self._leaving / path.name)
        self._leaving.rename(self._left)
        sync(self._draft)
        for draft, path in zip(drafts, paths, strict=True):
            draft.rename(path)
        sync(self._folder)
        self._left.rename(self._draft / "replaced")
        sync(self._draft)
        return paths

    def release(self) -> None:
        """Remove all that was not published, and let go of the lock."""
        with self._cleanup:
            self._threads.shutdown(wait=False, cancel_futures=True)
            if self._file:
                self._file.abandon()

    def _next_file(self) -> PlainFile:
        if self._file:
            self._file.finish()
        path = self._draft / str(self._count)
        self._count, self._room = self._count + 1, self._shard_bytes
        return DeflatedFile(path, self._codec, self._threads) if self._codec else PlainFile(path)

    def _visible_shards(self) -> list[Path]:
        names = sorted(filter(self._shard_name.fullmatch, os.listdir(self._folder)))
        return [path for name in names if not (path := self._folder / name).is_dir()]

    def _shards_to_replace(self) -> list[Path]:
        shards = self._visible_shards()
        if shards and not self._overwrite:
            raise Conflict(
                f"{quoted(str(shards[0]))} exists already; to replace its whole set, "
                "give overwrite=True, or --overwrite to `recordfeed convert`"
            )
        return shards

    def _put_back_old_shards(self) -> None:
        if self._left.exists():
            for new in self._visible_shards():
                new.unlink()
            self._left.rename(self._leaving)
        if self._leaving.exists():
            for old in list(self._leaving.iterdir()):
                old.rename(self._folder / old.name)
            sync(self._folder)

    def _remove_draft(self) -> None:
        self._put_back_old_shards()
        shutil.rmtree(self._draft, ignore_errors=True)


def _checked_prefix(prefix: str) -> Path:
    if "://" in prefix:
        raise InvalidArgument(f"shards are written to a local folder, not to {quoted(prefix)}")
    path = Path(os.path.abspath(os.path.expanduser(prefix)))
    is_folder = os.path.basename(prefix) in ("", ".", "..", "~")
    if is_folder or (path.is_dir() and not any(path.iterdir())):
        example = os.path.join(prefix, "train")
        raise InvalidArgument(
            f"{quoted(prefix)} is a folder; give the start of the shards' names, "
            f"such as {quoted(example)}"
        )
    if path.is_file():
        raise InvalidArgument(f"{quoted(prefix)} is a file; give the start of the shards' names")
    return path
