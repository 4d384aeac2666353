"""The snapshots that a server writes, under names, in its state folder."""

import logging
import os
import weakref
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.core.errors import (
    Conflict,
    Error,
    InvalidArgument,
    NotFound,
    quoted,
    reportable,
)
from recordfeed_engine.core.private_folders import close_to_others, make_private
from recordfeed_engine.files.storage.local import LocalStorage
from recordfeed_engine.files.storage.patterns import clean_path
from recordfeed_engine.formats.snapshots.layout import Finder, Snapshot, read_summary
from recordfeed_engine.formats.snapshots.messages import SUMMARY_FILE, Summary
from recordfeed_engine.options.sources import SourceOptions
from recordfeed_engine.stream.saving.draft import explained, remove, remove_leftovers
from recordfeed_engine.stream.saving.options import Named, SnapshotOptions
from recordfeed_engine.stream.saving.writer import OpenStream, Writer
from recordfeed_engine.stream.stream import Stream

log = logging.getLogger("recordfeed")

_SUBFOLDER = "snapshots"
_FAILURES_KEPT = 256


class _HeldFiles(LocalStorage):
    """Reads through descriptors that stay open, so that deleting the files harms no stream."""

    _held: dict[str, int] | None = None

    def hold(self, paths: list[str]) -> None:
        held = {}
        for path in paths:
            held[path] = os.open(self._location(path), os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, held[path])
        self._held = held

    def _location(self, path: str) -> str:
        return super()._location(path) if self._held is None else f"/dev/fd/{self._held[path]}"


@dataclass
class _Job:
    writer: Writer
    scope: anyio.CancelScope | None = None  # once its stream has started
    over: anyio.Event = field(default_factory=anyio.Event)


class Snapshots:
    """A finished snapshot is known only by its folder. The others live in this process."""

    def __init__(self, state_dir: Path | None, catalog: Catalog, open_stream: OpenStream) -> None:
        self._folder = state_dir and state_dir / _SUBFOLDER
        self._catalog = catalog
        self._disk = catalog.resources.disk
        self._open_stream = open_stream
        self._writing: dict[str, _Job] = {}
        self._failed: dict[str, dict[str, Any]] = {}

    async def tidy(self) -> None:
        if self._folder:
            await self._disk.run(close_to_others, self._folder)
            await self._disk.run(remove_leftovers, self._folder)

    async def close(self) -> None:
        for name in list(self._writing):
            await self._cancel(name)

    async def open(self, options: SourceOptions) -> Snapshot:
        """The one that the options name, here or under ROOT."""
        limits, storage = self._catalog.limits, self._catalog.storage
        if (name := options.snapshot) is None:
            path = clean_path(storage, options.snapshot_path or "")
            return await Finder(storage, limits, self._disk).open(path)
        status = await self.status(name)
        if status["state"] != "ready":
            cause = f": {status['error']['message']}" if "error" in status else ""
            message = f"the snapshot {quoted(name)} is not ready, but {status['state']}{cause}"
            raise Conflict(message, option="snapshot")
        files = _HeldFiles(str(self._folder), self._disk)
        snapshot = await Finder(files, limits, self._disk).open(name)
        with explained("read", name):
            await self._disk.run(files.hold, snapshot.paths)
        return snapshot

    async def create(self, request: SnapshotOptions) -> dict[str, Any]:
        """Returns once the stream has started, so that bad options are this request's error."""
        if self._folder is None:
            raise InvalidArgument(
                "the default state folder lies under ROOT, where nothing is written; "
                "start the server with --state-dir"
            )
        # Asked first, so that a finished one never shows as being written while we find out.
        name = request.name
        was_writing = name in self._writing
        stored = await self._disk.run(self._stored, name)
        if stored or was_writing or name in self._writing:
            raise Conflict(f"the snapshot {quoted(name)} exists already, or is being written")
        writer = Writer(self._folder / name, request, self._catalog.resources)
        job = self._writing[name] = _Job(writer)
        try:
            with explained("write", name):
                await self._disk.run(make_private, self._folder)
            stream = await writer.begin(self._open_stream)
        except BaseException:
            del self._writing[name]
            raise
        self._failed.pop(name, None)
        # A scope of its own: work that is cancelled before it begins would clean nothing up.
        job.scope = anyio.CancelScope()
        self._catalog.resources.tasks.start(partial(self._write, name, job.scope, stream))
        return _status(name, "writing", writer.summary)

    async def status(self, name: str) -> dict[str, Any]:
        Named.read({"name": name}, self._catalog.limits)
        if job := self._writing.get(name):
            return _status(name, "writing", job.writer.summary)
        if status := await self._disk.run(self._stored, name) or self._failed.get(name):
            return status
        raise NotFound(f"there is no snapshot {quoted(name)}", option="snapshot")

    async def statuses(self) -> list[dict[str, Any]]:
        writing = {n: _status(n, "writing", job.writer.summary) for n, job in self._writing.items()}
        with explained("list", "*"):
            stored = await self._disk.run(self._all_stored)
        found = self._failed | stored | writing
        return [found[name] for name in sorted(found)]

    async def delete(self, name: str) -> None:
        """One that is being written is given up."""
        await self.status(name)
        await self._cancel(name)
        if name in self._writing:
            raise Conflict(f"the snapshot {quoted(name)} is just starting; try again")
        self._failed.pop(name, None)
        stored = await self._disk.run(self._stored, name)
        if self._folder and stored:
            with explained("delete", name):
                await self._disk.run(remove, self._folder / name)

    async def _write(self, name: str, scope: anyio.CancelScope, stream: Stream) -> None:
        writer = self._writing[name].writer
        try:
            with scope:
                await writer.finish(stream)
        except Exception as failure:
            error = reportable(failure)
            log.warning("the snapshot %s failed: %s", name, error.message)
            self._failed[name] = _status(name, "failed", writer.summary, error)
            if len(self._failed) > _FAILURES_KEPT:
                del self._failed[next(iter(self._failed))]
        finally:
            self._writing.pop(name).over.set()

    async def _cancel(self, name: str) -> None:
        if (job := self._writing.get(name)) and job.scope:
            job.scope.cancel()
            await job.over.wait()

    def _stored(self, name: str) -> dict[str, Any] | None:
        try:
            with explained("read", name):
                if not (self._folder and (self._folder / name).is_dir()):
                    return None
                stored = (self._folder / name / SUMMARY_FILE).read_bytes()
            return _status(name, "ready", read_summary(stored, name))
        except Error as error:
            return _status(name, "failed", None, error)

    def _all_stored(self) -> dict[str, dict[str, Any]]:
        folders = self._folder.glob("[!.]*") if self._folder else ()
        return {each.name: status for each in folders if (status := self._stored(each.name))}


def _status(
    name: str, state: str, summary: Summary | None, error: Error | None = None
) -> dict[str, Any]:
    facts = summary.model_dump(exclude={"summary_version", "run_id"}) if summary else {}
    status = {"name": name, "state": state, "path": f"{_SUBFOLDER}/{name}", **facts}
    return status | ({"error": error.as_json()} if error else {})
