"""GET and POST /v1/folder, for browsing ROOT."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from recordfeed_engine.catalog.tfds.folders import INFO
from recordfeed_engine.core.errors import Error, InvalidArgument, NotFound, quoted
from recordfeed_engine.files.reading.heads import judge_heads
from recordfeed_engine.files.storage.base import File, Folder, Storage, join
from recordfeed_engine.files.storage.names import is_doubtful, is_hidden
from recordfeed_engine.files.storage.patterns import clean_path
from recordfeed_engine.formats.snapshots.messages import METADATA_FILE
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Attr, BoundOptions
from recordfeed_server.inspection.origins import is_snapshot
from recordfeed_server.requests import engine_of, read_options
from recordfeed_server.responses import json_response
from recordfeed_server.schemas import body_of, query_of

router = APIRouter(prefix="/v1/folder", tags=["files"])

_MOST_ENTRIES = 10_000
_MOST_UNREADABLE = 50  # each costs another pass over the folder
_MOST_PROBED = 200  # folders in which TFDS is looked for
_MOST_JUDGED = 500  # files named like side files, whose first bytes are read
_GLANCE = 50  # entries looked at in each of them
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


def _read_path(value: Any, _: Context) -> str:
    """Pydantic's own `str` would refuse a name that is not UTF-8."""
    if not isinstance(value, str):
        raise InvalidArgument(f"it takes one path, not {quoted(value, 80)}")
    return value


class FolderOptions(BoundOptions):
    path: Annotated[str, Attr("s", then=_read_path, schema={"type": "string"})] = Field(
        "", description="Under ROOT, which is the default. It is not a pattern."
    )


@dataclass
class _Contents:
    path: str
    folders: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    complete: bool = False


def _contents(storage: Storage, path: str) -> _Contents:
    found = _Contents(clean_path(storage, path))
    if not isinstance(storage.find(found.path), Folder):
        raise NotFound(f"there is no folder {quoted(found.path)}", option="path")
    passed: set[str] = set()
    # A bad link ends a listing, so go again without what is known.
    while len(found.unreadable) < _MOST_UNREADABLE:
        try:
            for entry in storage.children(
                found.path, lambda name: not is_hidden(name) and name not in passed
            ):
                if len(found.files) + len(found.folders) == _MOST_ENTRIES:
                    return found
                passed.add(name := posixpath.basename(entry.path))
                if isinstance(entry, File):
                    found.files.append(entry)
                elif not name.startswith("_"):
                    found.folders.append(entry.path)
            found.complete = True
            break
        except Error as error:
            if (culprit := str(error.details.get("file", found.path))) == found.path:
                raise
            found.unreadable.append(error.message)
            passed.add(posixpath.basename(culprit))
    return found


def _is_version(storage: Storage, folder: str) -> bool:
    named = _VERSION.fullmatch(posixpath.basename(folder))
    return bool(named and storage.find(join(folder, INFO)))


def _is_tfds(storage: Storage, folder: str) -> bool:
    """A version's folder or, where a glance is cheap, one that holds such a folder."""
    with suppress(Error):
        if _is_version(storage, folder):
            return True
        if storage.is_local:
            entries = islice(storage.children(folder, lambda name: not is_hidden(name)), _GLANCE)
            return any(_is_version(storage, entry.path) for entry in entries)
    return False


def _is_one_snapshot(storage: Storage, found: _Contents) -> bool:
    """A snapshot's own folder, or the one around it that `Dataset.snapshot` makes."""
    if any(file.path == join(found.path, METADATA_FILE) for file in found.files):
        return True
    with suppress(Error):
        return len(found.folders) == 1 and is_snapshot(storage, found.path)
    return False


def _response(storage: Storage, found: _Contents, not_data: set[File]) -> Response:
    folders = sorted(found.folders)
    files = [file for file in found.files if not (file in not_data and _name(file)[0] == "_")]
    tfds = [folder for folder in folders[:_MOST_PROBED] if _is_tfds(storage, folder)]
    if any(_VERSION.fullmatch(posixpath.basename(folder)) for folder in tfds) or any(
        file.path == join(found.path, INFO) for file in files
    ):
        tfds.insert(0, found.path)
    return json_response(
        {
            "path": found.path,
            "folders": folders,
            "files": [
                {"path": file.path, "size": file.size}
                | ({"side": True} if file in not_data else {})
                for file in files
            ],
            "tfds": tfds,
            "snapshot": _is_one_snapshot(storage, found),
            "unreadable": sorted(found.unreadable),
            "complete": found.complete,
        }
    )


def _name(file: File) -> str:
    return posixpath.basename(file.path)


@router.get("", operation_id="get_folder", openapi_extra=query_of(FolderOptions))
@router.post("", operation_id="post_folder", openapi_extra=body_of(FolderOptions, {"path": ""}))
async def folder(request: Request) -> Response:
    """One folder's files and folders, less the hidden ones. Side files and datasets are marked."""
    options, catalog = await read_options(FolderOptions, request), engine_of(request).catalog
    storage, disk = catalog.storage, catalog.resources.disk
    found = await disk.run(_contents, storage, options.path)
    found.files.sort(key=lambda file: file.path)
    doubtful = [file for file in found.files if is_doubtful(_name(file))]
    side = [file for file in doubtful if _name(file)[0] != "_"]
    verdicts = await judge_heads(storage, set(doubtful) - set(side[_MOST_JUDGED:]), disk)
    not_data = set(doubtful) - {file for file, verdict in verdicts.items() if verdict.is_data}
    return await disk.run(_response, storage, found, not_data)
