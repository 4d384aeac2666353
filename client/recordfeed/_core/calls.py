"""The calls that have one answer. Each becomes a method of both clients."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np

from recordfeed._arrays import Array
from recordfeed._core.attempts import Attempts
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Pause, Plan
from recordfeed._core.wire_json import base64_of, feature_from, tensor_from, tensor_json
from recordfeed._errors import Error

Pattern: TypeAlias = str | Sequence[str] | Mapping[str, Any]

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.5
_ONLY_FOR_ORDER = ("weight", "shuffle", "file_buffer_size")


def with_pattern(file_pattern: Pattern | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """There is none where `sources`, `tfds` or a snapshot names the data."""
    return dict(options) if file_pattern is None else {"file_pattern": file_pattern, **options}


def files(
    servers: Servers, /, file_pattern: Pattern | None = None, *, count: bool = False, **options: Any
) -> Plan[dict[str, Any]]:
    """`files`, each with `path`, `size` and `records`, and the total `records`.

    Given `sources`, they come source by source, and each file has its `source`.
    """
    request, attempts = with_pattern(file_pattern, options) | {"count": count}, Attempts(servers)
    if (sources := request.pop("sources", None)) is None:
        return (yield from attempts.call("POST", "/v1/files", request))
    if file_pattern is not None or options.get("tfds") is not None:
        raise Error("sources replaces file_pattern and tfds", "invalid_argument")
    if not isinstance(sources, Mapping):
        raise Error("sources maps each name to that source's options", "invalid_argument")
    found = []
    for name, source in sorted(sources.items()):
        given = source if isinstance(source, Mapping) else {"file_pattern": source}
        own = {key: value for key, value in given.items() if key not in _ONLY_FOR_ORDER}
        listing = yield from attempts.call("POST", "/v1/files", request | own)
        found += [file | {"source": name} for file in listing["files"]]
    return {"files": found, "records": sum(file["records"] for file in found) if count else None}


def schema(
    servers: Servers, /, file_pattern: Pattern | None = None, **options: Any
) -> Plan[dict[str, Any]]:
    """Inferred `features` and `sequence_features`, usable as options, and `statistics`."""
    return Attempts(servers).call("POST", "/v1/schema", with_pattern(file_pattern, options))


def snapshot(
    servers: Servers,
    /,
    name: str,
    file_pattern: Pattern | None = None,
    *,
    compression: str = "",
    version: int = 2,
    wait: bool = True,
    **options: Any,
) -> Plan[dict[str, Any]]:
    """Write a finite stream as a snapshot or, given only a name, look one up.

    Returns its status. With `wait` that is once it is ready, and a failure is raised.
    """
    attempts, pause = Attempts(servers, fail_over=False), _FIRST_POLL
    if options := with_pattern(file_pattern, options):
        body = {"name": name, "options": options, "compression": compression, "version": version}
        yield from attempts.call("POST", "/v1/snapshots", body)
    status = yield from attempts.call("GET", _snapshot_route(name))
    while wait and status["state"] == "writing":
        yield Pause(pause := min(2 * pause, _LONGEST_POLL))
        status = yield from attempts.call("GET", _snapshot_route(name))
    if wait and status["state"] == "failed":
        raise Error.from_json(status["error"])
    return status


def delete_snapshot(servers: Servers, name: str) -> Plan[None]:
    yield from Attempts(servers, fail_over=False).call("DELETE", _snapshot_route(name))


def _snapshot_route(name: str) -> str:
    return f"/v1/snapshots/{quote(name, safe='')}"


def parse(
    servers: Servers,
    /,
    serialized: bytes | Iterable[bytes],
    features: Any = None,
    *,
    op: str | None = None,
    **options: Any,
) -> Plan[dict[str, Any]]:
    """Parse records by feature specs or, given `op`, into that op's lists of outputs."""
    records = (
        base64_of(serialized) if isinstance(serialized, bytes) else list(map(base64_of, serialized))
    )
    body = {"op": op, "serialized": records, "options": {"features": features, **options}}
    answer = yield from Attempts(servers).call("POST", "/v1/parse", body)
    if op is None:
        return {name: feature_from(feature) for name, feature in answer["features"].items()}
    return {name: list(map(tensor_from, tensors)) for name, tensors in answer["outputs"].items()}


def shuffle(servers: Servers, value: Any, seed: Any = 0, seed2: Any = 0) -> Plan[Array]:
    """The rows in the order that TensorFlow's RandomShuffle gives for these seeds."""
    array = np.asarray(value)
    if array.dtype.kind in "SU":  # a fixed-width array would lose trailing zero bytes
        array = np.asarray(value, object)
    body = {"value": tensor_json(array), "options": {"seed": seed, "seed2": seed2}}
    answer = yield from Attempts(servers).call("POST", "/v1/shuffle", body)
    return tensor_from(answer["output"])
