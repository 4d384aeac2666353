"""A mock of the stores' HTTP interfaces, for what SeaweedFS cannot be made to do.

Use it only inside `isolated()`. obstore's threads stay in the network where they began, so
`outcome` is for a process of its own.
"""

import asyncio
import gzip
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.engine import Engine
from tests.support.engine import drain, ids_of

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class MockStore(ThreadingHTTPServer):
    """One bucket, `bucket`, in S3's, Google's and Azure's dialects."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.headers = {}  # more of them, by key
        self.pages = {}  # other answers, by path
        self.refusal = lambda request: None  # may give a status and the store's code
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def env(self, home):
        """Every address that a store or a search for credentials would use leads here."""
        host = self.url.removeprefix("http://")
        return {
            "HOME": str(home),
            "AWS_ENDPOINT_URL": self.url,
            "AWS_METADATA_ENDPOINT": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "GOOGLE_BASE_URL": self.url,
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_ROOT": host,
            "GCE_METADATA_IP": host,
            "AZURE_STORAGE_ENDPOINT": self.url,
            "AZURE_MSI_ENDPOINT": f"{self.url}/identity",
            "AZURE_POD_IDENTITY_AUTHORITY_HOST": self.url,
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.requests.append((self.command, self.path, self.headers))
        _, bucket, key = f"{unquote(url.path)}/".split("/", 2)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path in store.pages:
            self._answer(200, store.pages[url.path])
        elif refusal := store.refusal(self):
            self._answer(refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode())
        elif bucket != "bucket" or (key and key[:-1] not in store.objects):
            self._answer(404, b"")
        elif key:
            self._object(key[:-1])
        else:
            self._answer(200, self._listing(query).encode())

    do_HEAD = do_PUT = do_POST = do_GET

    def _object(self, key):
        body = self.server.objects[key]
        headers = {"ETag": '"1"', "Last-Modified": _DATE} | self.server.headers.get(key, {})
        if headers.get("Content-Encoding") == "gzip" and not self.headers["Accept-Encoding"]:
            del headers["Content-Encoding"]  # as Google inflates it: no length, and no range
            self._answer(200, gzip.decompress(body), headers, sized=False)
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(body)}"
            self._answer(206, body[int(wanted[1]) : int(wanted[2]) + 1], headers)
        else:
            self._answer(200, body, headers)

    def _listing(self, query):
        prefix, after = query.get("prefix", ""), query.get("start-after", "")
        sizes, folders = {}, set()
        for key, body in sorted(self.server.objects.items()):
            if key.startswith(prefix) and key > after:
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    folders.add(escape(f"{prefix}{name}/"))
                else:
                    sizes[escape(key)] = len(body)
        if "comp" in query:
            entries = [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders] + [
                f"<Blob><Name>{key}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
                f"<Etag>1</Etag><Content-Length>{size}</Content-Length>"
                "<Content-Type>a/b</Content-Type></Properties></Blob>"
                for key, size in sizes.items()
            ]
            return f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        entries = [
            f'<Contents><Key>{key}</Key><Size>{size}</Size><ETag>"1"</ETag>'
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key, size in sizes.items()
        ] + [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"

    def _answer(self, status, body, headers=None, sized=True):
        self.send_response(status)
        for name, value in (
            (headers or {}) | ({"Content-Length": len(body)} if sized else {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def outcome(root, env, absent=(), **options):
    """The ids of a stream in stored order, or its error, with only these stores' variables set.

    `absent` names modules to treat as not installed. A failed request is not retried.
    """

    async def stream():
        async with Engine(root, Limits(), 1) as engine:
            batches, _ = await drain(engine, shuffle=False, **options)
            return ids_of(batches)

    stores = ("AWS_", "GOOGLE_", "AZURE_")
    others = {name: value for name, value in os.environ.items() if not name.startswith(stores)}
    with (
        mock.patch.dict(os.environ, others | env, clear=True),
        mock.patch.dict("recordfeed_engine.files.storage.objects._RETRIES", max_retries=0),
    ):
        hidden = {name: sys.modules.pop(name, None) for name in absent}
        sys.modules.update(dict.fromkeys(absent))
        try:
            return asyncio.run(stream())
        except Error as error:
            return error.as_json()
        finally:
            for name, module in hidden.items():
                del sys.modules[name]
                sys.modules.update({name: module} if module else {})
