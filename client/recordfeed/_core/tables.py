"""Reads records into one table."""

import math
from collections.abc import Mapping
from typing import Any

from recordfeed._batch import Batch
from recordfeed._core import specs
from recordfeed._core.calls import Pattern, with_pattern
from recordfeed._core.position import Position
from recordfeed._core.receiving import receive_pass
from recordfeed._core.servers import Servers
from recordfeed._core.steps import Plan
from recordfeed._core.wire_json import given_options, plain_option
from recordfeed._errors import Error

_BATCH_SIZE = 256


def table(
    servers: Servers,
    /,
    file_pattern: Pattern | None = None,
    *,
    limit: int | None = None,
    transport: str = "http",
    **options: Any,
) -> Plan[Any]:
    """A `pyarrow.Table` of the first `limit` records, or of all. It takes stream options.

    A feature that never has more than one value is a column of scalars with nulls.
    """
    from recordfeed import _arrow

    if limit is not None and limit < 0:
        raise Error("limit cannot be negative", "invalid_argument", {"option": "limit"})
    options = with_pattern(file_pattern, given_options(options, options))
    options = _defaults(options, limit) | options
    if limit is None and not any(
        plain_option(options, n, 0) for n in ("num_epochs", "max_batches")
    ):
        raise Error("a table of an endless stream needs a limit", "invalid_argument")
    position = Position(servers, options, transport)
    request = yield from position._settled_options()
    if specs.request_of(options) and not isinstance(options.get("features"), Mapping):
        request["features"] = _tolerant(request["features"] or {}, options)

    batches: list[Batch] = []
    wanted = math.inf if limit is None else limit

    def collect(batch: Batch) -> bool:
        nonlocal wanted
        batches.append(batch)
        wanted -= batch.size
        return wanted <= 0

    yield from receive_pass(position._attempts(), transport, request, collect)
    return _arrow.table(batches, limit)


def _defaults(options: Mapping[str, Any], limit: int | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"num_epochs": 1, "shuffle": False}
    if "batch_by_length" not in options:
        defaults["batch_size"] = _BATCH_SIZE if limit is None else max(min(limit, _BATCH_SIZE), 1)
    if "sources" in options:
        defaults["on_exhausted"] = "continue"
    if not options.keys() & {"tfds", "sequence_features", "snapshot", "snapshot_path"}:
        defaults["features"] = "auto"
    return defaults


def _tolerant(inferred: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Inference saw a sample, and a later record may have fewer values or more."""

    def is_plain(spec: Mapping[str, Any]) -> bool:
        return spec.keys() <= {"dtype", "kind", "shape"} and len(spec.get("shape") or ()) <= 1

    if "pack" in options:  # which treats a scalar differently
        return dict(inferred)
    return {
        name: {"dtype": spec["dtype"], "kind": "ragged"} if is_plain(spec) else spec
        for name, spec in inferred.items()
    }
