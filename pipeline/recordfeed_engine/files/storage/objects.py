"""A prefix in an object store: S3, Google Cloud Storage or Azure Blob Storage."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from obstore.exceptions import BaseError, GenericError
from obstore.store import from_url

from recordfeed_engine.core.errors import (
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
    quoted,
)
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.files.storage.base import File, Folder, join
from recordfeed_engine.files.storage.credentials import CLOUDS
from recordfeed_engine.files.storage.failures import (
    BadKey,
    credential_trouble,
    explained,
    replaced,
    summary,
)
from recordfeed_engine.files.storage.names import is_doubtful, is_hidden

if TYPE_CHECKING:
    from obstore import GetResult, ListResult, ObjectMeta
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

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
# Plain HTTP is used only where the endpoint's own variable asks for it.
_CLIENT: "ClientConfig" = {"allow_http": True, "read_timeout": "10s", "timeout": "120s"}


class ObjectStorage:
    """Credentials, region and endpoint come from each store's usual places."""

    window = 64 * MIB
    is_local = False

    def __init__(self, url: str) -> None:
        """The URL's scheme is `s3`, `gs` or `az`."""
        self._scheme, _, place = url.partition("://")
        self._bucket, _, prefix = place.partition("/")
        # The prefix is kept out of the URL, so that a space, `%` or `#` in it means itself.
        self._prefix = prefix.strip("/")
        self.root = f"{self._scheme}://{self._bucket}/{self._prefix}".rstrip("/")
        bucket = r"[\w.-]+(@[\w.-]+)?" if self._scheme == "az" else r"[\w.-]+"
        if not re.fullmatch(bucket, self._bucket, re.ASCII) or not self._can_exist(""):
            raise InvalidArgument(f"ROOT must have the form {self._scheme}://bucket/prefix")
        for name in _ENDPOINTS:
            if not re.fullmatch(r"https?://[!-~]+", os.environ.get(name, "http://unset")):
                raise InvalidArgument(f"{name} must be a URL that starts with http:// or https://")
        self._cloud = CLOUDS[self._scheme]
        self._provider = self._cloud.login_provider()
        self._has_answered = False
        self._store = self._reader = self._connect(_CLIENT)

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
        file = self._object_at(path)
        # Some stores and tools mark a folder with an empty object of its name.
        if not (file and file.size) and self._holds_objects(path):
            return Folder(path, path)
        return file

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[File | Folder]:
        key = self._key(folder)
        try:
            with self._explained(folder):
                listing = self._store.list_with_delimiter(key or None)
        except BadKey as failure:
            listing = self._list_past_double_slash(folder, wanted, failure)
        prefixes = set(listing["common_prefixes"]) - {key}
        for prefix in prefixes:
            if wanted(name := posixpath.basename(prefix)):
                yield Folder(join(folder, name), join(folder, name))
        for meta in listing["objects"]:
            # obstore gives the key `d/`, which marks this very folder, as `d`.
            is_marker = meta["path"] == key or (meta["path"] in prefixes and not meta["size"])
            if not is_marker and wanted(name := posixpath.basename(meta["path"])):
                yield _file(join(folder, name), meta)

    async def read(self, file: File, offset: int, size: int) -> Bytes:
        reader = self._reader
        try:
            return await self._read(reader, file, offset, size)
        except InvalidArgument:
            if self._scheme != "gs" or reader is not self._store:
                raise
        data = await self._read(self._store_as_stored, file, offset, size)
        self._reader = self._store_as_stored
        return data

    def opened(self, file: File) -> NoReturn:
        raise AssertionError("only a local file has a descriptor")

    @cached_property
    def _store_as_stored(self) -> "ObjectStore":
        """Google inflates an object whose Content-Encoding is gzip, and ignores ranges, unless
        the request accepts gzip. obstore would send that header with listings and requests for
        tokens too, and cannot inflate their answers, so only such objects make us send it."""
        return self._connect(_CLIENT | {"default_headers": {"Accept-Encoding": "gzip"}})

    def _connect(self, client: "ClientConfig") -> "ObjectStore":
        try:
            return from_url(
                f"{'abfss' if '@' in self._bucket else self._scheme}://{self._bucket}",
                client_options=client,
                retry_config=_RETRIES,
                credential_provider=self._provider,
            )
        except (BaseError, ValueError) as failure:
            if "unknown variant" in str(failure):
                raise self._cloud.no_credentials("its kind of file needs a package") from None
            raise InvalidArgument(f"cannot use ROOT: {summary(failure)}") from None

    def _list_past_double_slash(
        self, folder: str, wanted: Callable[[str], bool], failure: BadKey
    ) -> "ListResult[Sequence[ObjectMeta]]":
        """List a folder `a` that holds a key such as `a//log.txt`, which obstore refuses to list.

        Such keys sort before every name that starts with a digit, a letter or `_`, so a listing
        that begins at `a/0` avoids them. Any other bad key, or one that looks like wanted data,
        raises BadKey.
        """
        key, inside = self._key(folder), join(self._key(folder), "")
        try:  # The first failure names only `a//`. A listing without folders names the whole key.
            with self._explained(folder):
                next(self._store.list(key or None, chunk_size=1), None)
        except BadKey as named_in_full:
            failure = named_in_full
        bad_key = self._key(str(failure.details["key"]))
        name = bad_key.removeprefix(inside).lstrip("/").partition("/")[0]
        is_data = name and wanted(name) and not is_hidden(name) and not is_doubtful(name)
        if is_data or not bad_key.startswith(inside + "/"):
            raise failure
        log.warning("passing over %s and any like it, which hold `//`", quoted(bad_key))
        objects: list[ObjectMeta] = []
        with self._explained(folder):
            with suppress(FileNotFoundError):  # a listing begins just after its offset
                objects.append(self._store.head(inside + "0"))
            for page in self._store.list(key or None, offset=inside + "0", chunk_size=1000):
                objects += page
        names = [meta["path"].removeprefix(inside).partition("/") for meta in objects]
        return {
            "common_prefixes": [inside + name for name, slash, _ in names if slash],
            "objects": [meta for meta, name in zip(objects, names, strict=True) if not name[1]],
        }

    def _object_at(self, path: str) -> File | None:
        try:
            with self._explained(path):
                return _file(path, self._store.head(self._key(path)))
        except NotFound:
            return None
        except (InvalidArgument, PermissionDenied):
            # The answer to HEAD has no error code, and depends on metadata. A listing's does not.
            folder, name = posixpath.split(path)
            files = (each for each in self.children(folder, name.__eq__) if isinstance(each, File))
            return next(files, None)

    async def _read(self, store: "ObjectStore", file: File, offset: int, size: int) -> Bytes:
        with self._explained(file.path):
            response = await self._request(store, file, offset, size)
            try:
                data = await response.bytes_async()
            except GenericError:
                # obstore resumes a cut body itself. If it could not, that may be because the
                # object was replaced meanwhile, which only a new request tells from an outage.
                data = await (await self._request(store, file, offset, size)).bytes_async()
        if len(data) != size:
            raise Unavailable(f"the store sent only a part of {quoted(file.path)}", file=file.path)
        return np.frombuffer(memoryview(data), np.uint8)

    async def _request(
        self, store: "ObjectStore", file: File, offset: int, size: int
    ) -> "GetResult":
        response = await store.get_async(
            self._key(file.path),
            options={
                "range": (offset, offset + size),
                "if_match": f'"{file.version}"' if file.version else None,
            },
        )
        if _file(file.path, response.meta) != file:  # not every store honours If-Match
            raise replaced(file.path)
        return response

    def _holds_objects(self, path: str) -> bool:
        with suppress(BadKey), self._explained(path):
            return bool(next(self._store.list(self._key(path) or None, chunk_size=1), None))
        return True

    def _key(self, path: str) -> str:
        return join(self._prefix, path) if path else self._prefix

    def _can_exist(self, path: str) -> bool:
        key = self._key(path)
        return not key or (not _NOT_IN_KEYS.search(key) and len(key.encode()) <= _LONGEST_KEY)

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
            self._has_answered = True
        except FileNotFoundError:
            name = quoted(path) if path else "ROOT"
            raise NotFound(f"{name} no longer exists", file=path or None) from None
        except BaseError as failure:
            log.warning("the object store failed: %s", summary(failure))
            raise self._error_for(failure, path) from None

    def _error_for(self, failure: BaseError, path: str) -> Error:
        if not (trouble := credential_trouble(failure)):
            return explained(failure, path, self._prefix)
        if self._has_answered:  # it may be a passing fault, or a login that someone will renew
            return Unavailable("the server cannot renew its credentials; its log says why")
        return self._cloud.no_credentials(trouble)


def _file(path: str, meta: "ObjectMeta") -> File:
    # Azure quotes an ETag in a header, but not in a listing.
    return File(path, meta["size"], (meta["e_tag"] or "").strip('"'))
