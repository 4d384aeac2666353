"""A prefix in an object store: S3, Google Cloud Storage or Azure Blob Storage."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from obstore.exceptions import BaseError, GenericError
from obstore.store import from_url

from pipeline.native.jit import Bytes
from pipeline.runtime.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
    quoted,
)
from pipeline.runtime.limits import MIB
from pipeline.storage.base import File, Folder, join

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta
    from obstore.store import RetryConfig

log = logging.getLogger("recordfeed")

# Enough for a passing fault. A longer outage is the client's to wait for, or to fail over from.
_RETRIES: "RetryConfig" = {
    "max_retries": 7,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=2)},
}
_LONGEST_KEY = 1024  # bytes, on S3 and GCS. obstore panics at a very long one.
_NOT_IN_KEYS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|(^|/)\.{0,2}(/|$)")
_ENDPOINTS = (
    *("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    *("GOOGLE_BASE_URL", "AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
)
# A failed listing is a GenericError whatever the cause, so only its text tells the status.
_STATUS = re.compile(r"status code: (\d{3})")


class ObjectStorage:
    """Credentials, region and endpoint come from each store's usual variables."""

    window = 64 * MIB
    is_local = False

    def __init__(self, url: str) -> None:
        scheme, _, place = url.partition("://")
        bucket, _, prefix = place.partition("/")
        # The prefix is kept out of the URL, so that a space, `%` or `#` in it means itself.
        self._prefix = prefix.strip("/")
        self.root = f"{scheme}://{bucket}/{self._prefix}".rstrip("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or not self._can_exist(""):
            raise InvalidArgument(f"ROOT must have the form {scheme}://bucket/prefix")
        for name in _ENDPOINTS:
            if not re.fullmatch(r"https?://[!-~]+", os.environ.get(name, "http://unset")):
                raise InvalidArgument(f"{name} must be a URL that starts with http:// or https://")
        try:
            self._store = from_url(
                f"{scheme}://{bucket}",
                # Plain HTTP is used only where the endpoint's own variable asks for it.
                client_options={"allow_http": True, "read_timeout": "10s", "timeout": "120s"},
                retry_config=_RETRIES,
            )
        except (BaseError, ValueError) as failure:
            raise InvalidArgument(f"cannot use ROOT: {_summary(failure)}") from None

    def check(self) -> None:
        """A wrong bucket or key stops a server from starting; an outage does not."""
        with suppress(Unavailable):
            if not self._holds_objects(""):
                log.warning("there are no objects under ROOT")

    def find(self, path: str) -> File | Folder | None:
        if not path:
            return Folder("", "")
        if not self._can_exist(path):
            return None
        file = None
        with suppress(NotFound), _explained(path):
            file = _file(path, self._store.head(self._key(path)))
        # Some stores and tools mark a folder with an empty object of its name.
        if not (file and file.size) and self._holds_objects(path):
            return Folder(path, path)
        return file

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        key = self._key(folder)
        with _explained(folder):
            listing = self._store.list_with_delimiter(key or None)
        markers = {key, *listing["common_prefixes"]}
        for prefix in listing["common_prefixes"]:
            if wanted(name := posixpath.basename(prefix)):
                yield Folder(join(folder, name), join(folder, name))
        for meta in listing["objects"]:
            is_marker = meta["path"] in markers and not meta["size"]
            if not is_marker and wanted(name := posixpath.basename(meta["path"])):
                yield _file(join(folder, name), meta)

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        with _explained(file.path):
            response = await self._request(file, offset, size)
            try:
                data = await response.bytes_async()
            except GenericError:
                # obstore resumes a cut body itself. If it could not, that may be because the
                # object was replaced meanwhile, which only a new request tells from an outage.
                data = await (await self._request(file, offset, size)).bytes_async()
        if len(data) != size:
            raise Unavailable(f"the store sent only a part of {quoted(file.path)}", file=file.path)
        return np.frombuffer(memoryview(data), np.uint8)

    def read_if_cached(self, file: File, offset: int, size: int) -> None:
        return None

    def opened(self, file: File) -> NoReturn:
        raise AssertionError("only a local file has a descriptor")

    async def _request(self, file: File, offset: int, size: int) -> "GetResult":
        response = await self._store.get_async(
            self._key(file.path),
            options={
                "range": (offset, offset + size),
                "if_match": f'"{file.version}"' if file.version else None,
            },
        )
        if _file(file.path, response.meta) != file:  # not every store honours If-Match
            raise _replaced(file.path)
        return response

    def _holds_objects(self, path: str) -> bool:
        with _explained(path):
            return bool(next(self._store.list(self._key(path) or None, chunk_size=1), None))

    def _key(self, path: str) -> str:
        return join(self._prefix, path) if path else self._prefix

    def _can_exist(self, path: str) -> bool:
        key = self._key(path)
        return not key or (not _NOT_IN_KEYS.search(key) and len(key.encode()) <= _LONGEST_KEY)


def _file(path: str, meta: "ObjectMeta") -> File:
    # Azure quotes an ETag in a header, but not in a listing.
    return File(path, meta["size"], (meta["e_tag"] or "").strip('"'))


def _replaced(path: str) -> Error:
    return DataLoss(f"{quoted(path)} was replaced or deleted after it was listed", file=path)


def _summary(failure: Exception) -> str:
    """Without the dump that follows, or a query string, which may hold a signature."""
    return " ".join(re.sub(r"\?\S+=\S+", "", str(failure).partition("Debug source:")[0]).split())


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Turns obstore's errors into our own. Theirs name the endpoint, so only the log has them."""
    name, file = (quoted(path), path) if path else ("ROOT", None)
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"{name} no longer exists", file=file) from None
    except BaseError as failure:
        summary = _summary(failure)
        log.warning("the object store failed: %s", summary)
        status = int(found[1]) if (found := _STATUS.search(summary)) else 0
        error: Error = Unavailable(f"cannot read {name}: the object store is failing", file=file)
        if status in (412, 416):
            error = _replaced(path)
        elif status in (401, 403):
            message = f"the object store refuses to let the server's credentials read {name}"
            error = PermissionDenied(message, file=file)
        elif status == 404:
            error = NotFound("the bucket of ROOT does not exist")
        elif "incorrectly configured region" in summary:
            error = InvalidArgument("the bucket is in another region; set the server's AWS_REGION")
        elif "Error parsing Path" in summary or "empty path segment" in summary:
            message = f"a key under {name} holds `//`, `/../` or a control character; rename it"
            error = InvalidArgument(message, file=file)
        raise error from None
