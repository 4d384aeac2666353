"""`recordfeed index`."""

from typing import Annotated

import anyio
import typer

from recordfeed_engine.core.errors import PermissionDenied, Unavailable, quoted
from recordfeed_engine.engine import Engine
from recordfeed_server.offline import Patterns, progress_bar, run_locally

_SECONDS_PER_TICK = 0.1
_StateDir = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="The server's, if it is given one.")
]


def index(patterns: Patterns, state_dir: _StateDir = None) -> None:
    """Build the index for `shuffle: "global"` now, so that no stream has to wait for it."""
    run_locally(patterns, _index, state_dir)


async def _index(engine: Engine, pattern: str | list[str]) -> None:
    indexer, source = engine.catalog.indexer, await engine.catalog.source(pattern)
    built, shown = None, 0
    with progress_bar("Indexing", source.total_bytes) as advance:
        while built is None:
            try:
                deadline = anyio.current_time() + _SECONDS_PER_TICK
                built = await indexer.get(source, plain_only=True, deadline=deadline)
            except Unavailable as unfinished:
                if not isinstance(progress := unfinished.details.get("progress"), float):
                    raise
                advance((done := int(progress * source.total_bytes)) - shown)
                shown = done
    folder = str(indexer.stored.folder)
    if not built.is_stored:
        raise PermissionDenied(f"cannot write to {quoted(folder)}; give another --state-dir")
    for warning in source.warnings:
        print(f"warning ({warning['code']}): {warning['message']}")
    records = sum(map(len, built.files))
    print(f"{len(source.files):,} files, {records:,} records, indexed in {folder}")
