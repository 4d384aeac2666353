"""GET and POST /v1/folder, for browsing ROOT."""

import posixpath
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from app.requests import engine_of, read_options
from app.responses import json_response
from app.schemas import body_of, query_of
from pipeline.options.attr import Context
from pipeline.options.base import Attr, BoundOptions
from pipeline.runtime.errors import Error, InvalidArgument, NotFound, quoted
from pipeline.storage.base import File, Folder, Storage
from pipeline.storage.patterns import clean_path

router = APIRouter(prefix="/v1/folder", tags=["files"])

_MOST_ENTRIES = 10_000
_MOST_UNREADABLE = 50  # each costs another pass over the folder


def _read_path(value: Any, _: Context) -> str:
    """Pydantic's own `str` would refuse a name that is not UTF-8."""
    if not isinstance(value, str):
        raise InvalidArgument(f"it takes one path, not {quoted(value, 80)}")
    return value


class FolderOptions(BoundOptions):
    path: Annotated[str, Attr("s", then=_read_path, schema={"type": "string"})] = Field(
        "", description="Under ROOT, which is the default. It is not a pattern."
    )


def _listing(storage: Storage, path: str) -> Response:
    path = clean_path(storage, path)
    if not isinstance(storage.find(path), Folder):
        raise NotFound(f"there is no folder {quoted(path)}", option="path")
    entries: list[File | Folder] = []
    unreadable: list[str] = []
    passed: set[str] = set()
    complete = False
    # A bad link ends a listing, so go again without what is known.
    while not complete and len(entries) < _MOST_ENTRIES and len(unreadable) < _MOST_UNREADABLE:
        try:
            for entry in storage.children(
                path, lambda name: name[0] not in "_." and name not in passed
            ):
                if len(entries) == _MOST_ENTRIES:
                    break
                entries.append(entry)
                passed.add(posixpath.basename(entry.path))
            else:
                complete = True
        except Error as error:
            if (culprit := str(error.details.get("file", path))) == path:
                raise
            unreadable.append(error.message)
            passed.add(posixpath.basename(culprit))
    entries.sort(key=lambda entry: entry.path)
    return json_response(
        {
            "path": path,
            "folders": [entry.path for entry in entries if isinstance(entry, Folder)],
            "files": [
                {"path": entry.path, "size": entry.size}
                for entry in entries
                if isinstance(entry, File)
            ],
            "unreadable": sorted(unreadable),
            "complete": complete,
        }
    )


@router.get("", operation_id="get_folder", openapi_extra=query_of(FolderOptions))
@router.post("", operation_id="post_folder", openapi_extra=body_of(FolderOptions, {"path": ""}))
async def folder(request: Request) -> Response:
    """One folder's files and folders, less the names that start with `_` or `.`."""
    options, catalog = await read_options(FolderOptions, request), engine_of(request).catalog
    return await catalog.resources.disk.run(_listing, catalog.storage, options.path)
