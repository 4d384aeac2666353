"""A mock of S3 on loopback that serves a folder, and delays every request as a distant store does.

Use it inside `private_network()`, and only from processes that were started there.
"""

import asyncio
import bisect
import os
import threading
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_KEYS_PER_PAGE = 1000


class SlowStore:
    """The bucket `bucket` holds the files that the folder has when this is made."""

    def __init__(self, folder, delay=0.03):
        self.delay = delay
        self.counts = Counter()  # of the requests `list`, `head` and `get`, and of `bytes` sent
        self._folder = Path(folder)
        files = (path for path in self._folder.rglob("*") if path.is_file())
        self._sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
        self._keys = sorted(self._sizes)

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)])
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "fake",
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_REGION": "us-east-1",
        }

    async def _serve(self, ready):
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=2048)
        self._port = server.sockets[0].getsockname()[1]
        ready.set()
        await self._stopped.wait()
        server.close()

    async def _connection(self, reader, writer):
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                method, target, _ = first.split()
                headers = dict(line.lower().split(": ", 1) for line in lines)
                await asyncio.sleep(self.delay)
                status, more, body = self._answer(method, urlsplit(target), headers)
                fields = {"Content-Length": len(body)} | more
                head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
                writer.write(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + body)
                await writer.drain()
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            writer.close()

    def _answer(self, method, url, headers):
        if not (key := unquote(url.path).removeprefix("/bucket").removeprefix("/")):
            self.counts["list"] += 1
            return 200, {}, self._listing(dict(parse_qsl(url.query))).encode()
        self.counts[method.lower()] += 1
        if (size := self._sizes.get(key)) is None:
            return 404, {}, b""
        fields = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if method == "HEAD":
            return 200, fields | {"Content-Length": size}, b""
        first, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
        with open(self._folder / key, "rb", buffering=0) as file:
            body = os.pread(file.fileno(), last + 1 - first, first)
        self.counts["bytes"] += len(body)
        return (
            206,
            fields | {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{size}"},
            body,
        )

    def _listing(self, query):
        prefix = query.get("prefix", "")
        after = query.get("continuation-token") or query.get("start-after", "")
        at = max(bisect.bisect_left(self._keys, prefix), bisect.bisect_right(self._keys, after))
        entries = []
        while at < len(self._keys) and (key := self._keys[at]).startswith(prefix):
            if len(entries) == _KEYS_PER_PAGE:
                token = escape(self._keys[at - 1])
                entries.append(f"<NextContinuationToken>{token}</NextContinuationToken>")
                break
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                folder = escape(f"{prefix}{name}/")
                entries.append(f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(self._keys, f"{prefix}{name}0")  # `0` follows `/`
                continue
            entries.append(
                f'<Contents><Key>{escape(key)}</Key><Size>{self._sizes[key]}</Size><ETag>"1"</ETag>'
                "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            )
            at += 1
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"
