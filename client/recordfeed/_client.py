"""The entry point."""

import copy
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from recordfeed._batch import Array
from recordfeed._errors import Error
from recordfeed._json import base64_of, feature_from, tensor_from, tensor_json
from recordfeed._queue import Queue
from recordfeed._servers import Link, Servers
from recordfeed._stream import Stream

Pattern = str | Sequence[str] | Mapping[str, Any]

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.5


class Client:
    """Talks to one server, or to several that hold the same files.

    With several, ranks are spread over them and a stream moves on when its server fails.
    `token` defaults to RECORDFEED_TOKEN. A lost server is tried for `retry_seconds`, and one
    that is silent for `timeout` seconds counts as lost. `ca_file` is a certificate to trust.
    """

    def __init__(
        self,
        url: str | Sequence[str] = "http://127.0.0.1:8000",
        token: str | None = None,
        *,
        retry_seconds: float = 300,
        timeout: float = 600,
        ca_file: str | None = None,
    ) -> None:
        urls = [url] if isinstance(url, str) else url
        token = os.environ.get("RECORDFEED_TOKEN") if token is None else token
        self._servers = Servers(urls, token, retry_seconds, timeout, ca_file)

    def stream(
        self,
        file_pattern: Pattern | None = None,
        *,
        transport: str = "http",
        prefetch: int = 8,
        **options: Any,
    ) -> Stream:
        """Batches, by the server's stream options. `transport` is `http` or `ws`."""
        retry_seconds, servers = options.pop("retry_seconds", None), self._servers
        if retry_seconds is not None:
            servers = copy.copy(servers)
            servers.retry_seconds = retry_seconds
        return Stream(servers, {"file_pattern": file_pattern, **options}, transport, prefetch)

    def queue(
        self, name: str, *, transport: str = "http", prefetch: int = 2, **options: Any
    ) -> Queue:
        """Join the named stream. With stream options, it is made now unless it exists."""
        queue = Queue(self._servers, name, transport, prefetch)
        if options:
            Link(self._servers, fail_over=False).call(
                "POST", "/v1/streams", {"name": name, **options}
            )
        return queue

    def snapshot(
        self,
        name: str,
        file_pattern: Pattern | None = None,
        *,
        compression: str = "",
        version: int = 2,
        wait: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        """Write a finite stream as a snapshot or, given only a name, look one up.

        Returns its status. With `wait` that is once it is ready, and a failure is raised.
        """
        link, pause = Link(self._servers, fail_over=False), _FIRST_POLL
        if file_pattern is not None or options:
            body = {"name": name, "options": {"file_pattern": file_pattern, **options}}
            link.call(
                "POST", "/v1/snapshots", body | {"compression": compression, "version": version}
            )
        while (status := link.call("GET", _snapshot_route(name)))["state"] == "writing" and wait:
            link.succeeded()
            time.sleep(pause := min(2 * pause, _LONGEST_POLL))
        if wait and status["state"] == "failed":
            raise Error.from_json(status["error"])
        return dict(status)

    def delete_snapshot(self, name: str) -> None:
        Link(self._servers, fail_over=False).call("DELETE", _snapshot_route(name))

    def files(
        self, file_pattern: Pattern, *, count: bool = False, **options: Any
    ) -> dict[str, Any]:
        """`files`, each with `path`, `size` and `records`, and the total `records`."""
        return self._post("/v1/files", {"file_pattern": file_pattern, "count": count, **options})

    def schema(self, file_pattern: Pattern, **options: Any) -> dict[str, Any]:
        """Inferred `features` and `sequence_features`, usable as options, and `statistics`."""
        return self._post("/v1/schema", {"file_pattern": file_pattern, **options})

    def parse(
        self,
        serialized: bytes | Iterable[bytes],
        features: Any = None,
        *,
        op: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Parse records by feature specs or, given `op`, into that op's lists of outputs."""
        records = (
            base64_of(serialized)
            if isinstance(serialized, bytes)
            else list(map(base64_of, serialized))
        )
        body = {"op": op, "serialized": records, "options": {"features": features, **options}}
        answer = self._post("/v1/parse", body)
        if op is None:
            return {name: feature_from(feature) for name, feature in answer["features"].items()}
        return {
            name: list(map(tensor_from, tensors)) for name, tensors in answer["outputs"].items()
        }

    def shuffle(self, value: Any, seed: Any = 0, seed2: Any = 0) -> Array:
        """The rows in the order that TensorFlow's RandomShuffle gives for these seeds."""
        array = np.asarray(value)
        if array.dtype.kind in "SU":  # a fixed-width array would lose trailing zero bytes
            array = np.asarray(value, object)
        body = {"value": tensor_json(array), "options": {"seed": seed, "seed2": seed2}}
        return tensor_from(self._post("/v1/shuffle", body)["output"])

    def _post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        return dict(Link(self._servers).call("POST", path, body))


def _snapshot_route(name: str) -> str:
    return f"/v1/snapshots/{quote(name, safe='')}"
