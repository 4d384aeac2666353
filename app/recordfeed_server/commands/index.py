"""`recordfeed index`."""

import json
from functools import partial
from typing import Annotated, Any

import typer

from recordfeed_engine.core.errors import InvalidArgument, PermissionDenied, Unavailable, quoted
from recordfeed_engine.core.warnings import ALLOW_CODES
from recordfeed_engine.engine import Engine
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.plan import plan_stream
from recordfeed_server.offline import Patterns, progress_bar, run_locally

_SECONDS_PER_TICK = 0.1
_Where = Annotated[
    str | None, typer.Option(metavar="CONDITION", help="The `where` that streams will have.")
]
_Options = Annotated[
    str,
    typer.Option(
        metavar="JSON",
        help="Streams' other options. `features` with `pack` or `batch_by_length` gives lengths.",
    ),
]
_ServersFolder = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="The server's, if it is given one.")
]


def index(
    patterns: Patterns,
    where: _Where = None,
    options: _Options = "{}",
    state_dir: _ServersFolder = None,
    data_cache: _ServersFolder = None,
) -> None:
    """Build the index for `shuffle: "global"` and fill the data cache, so that no stream waits."""
    try:
        given = {**json.loads(options)}
    except (ValueError, TypeError):
        raise InvalidArgument(f"--options takes a JSON object, not {quoted(options)}") from None
    if where:
        given["where"] = where
    run_locally(patterns, partial(_index, given), state_dir=state_dir, data_cache=data_cache)


async def _index(given: dict[str, Any], engine: Engine, pattern: str | list[str]) -> None:
    """Plan the stream that these options describe, which builds all that it would wait for."""
    catalog, source = engine.catalog, await engine.catalog.source(pattern)
    # An index does no harm, so files that look wrong get only the warnings below.
    allow = [code for code in ALLOW_CODES if code != "absent_feature"]
    own = {"file_pattern": pattern, "shuffle": "global", "cursor": None}
    options = StreamOptions.read({"allow": allow} | given | own, engine.limits)
    catalog.patience, plan, shown = _SECONDS_PER_TICK, None, 0
    with progress_bar("Indexing", source.total_bytes) as advance:
        while plan is None:
            try:
                plan = await plan_stream(options, catalog, engine.snapshots.open)
            except Unavailable as unfinished:
                if not isinstance(progress := unfinished.details.get("progress"), float):
                    raise
                advance((done := int(progress * source.total_bytes)) - shown)
                shown = done
    built, folder = plan.feed.sources[0].index, str(catalog.indexer.stored.folder)
    if built is None or not built.is_stored:
        raise PermissionDenied(f"cannot write to {quoted(folder)}; give another --state-dir")
    for warning in source.warnings:
        print(f"warning ({warning['code']}): {warning['message']}")
    records = sum(map(len, built.files))
    print(f"{len(built.files):,} files, {records:,} records, indexed in {folder}")
