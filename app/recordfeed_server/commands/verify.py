"""`recordfeed verify`."""

import typer

from recordfeed_engine.core.errors import Error
from recordfeed_engine.engine import Engine
from recordfeed_engine.files.reading.items import Chunk, Damage
from recordfeed_engine.files.reading.scan import Scan
from recordfeed_server.offline import Patterns, progress_bar, run_locally

_FAILING_WARNINGS = {"missing_shards": "missing shards", "mixed_shards": "mixed shards"}


def verify(patterns: Patterns) -> None:
    """Check every checksum. Exits with 1 for a damaged spot, or for missing or mixed shards."""
    raise typer.Exit(1 if run_locally(patterns, _verify) else 0)


async def _verify(engine: Engine, pattern: str | list[str]) -> bool:
    source = await engine.catalog.source(pattern)
    faults: dict[int, list[Error]] = {}
    records = shown = 0
    with (
        progress_bar("Verifying", source.total_bytes) as advance,
        Scan(source, engine.resources) as scan,
    ):
        async for index, item in scan:
            if isinstance(item, Chunk):
                records += len(item)
            elif item:
                faults.setdefault(index, []).append(
                    item.error if isinstance(item, Damage) else item
                )
            advance(engine.resources.totals.bytes_read - shown)
            shown = engine.resources.totals.bytes_read
    for index in sorted(faults):
        for fault in faults[index]:
            print(fault.message)
    spots = sum(map(len, faults.values()))
    verdicts = [f"{spots:,} damaged spots in {len(faults):,} files"] if faults else []
    for warning in source.warnings:
        print(f"warning ({warning['code']}): {warning['message']}")
        verdicts += filter(None, [_FAILING_WARNINGS.get(warning["code"])])
    verdict = ", ".join(verdicts) or "no damage"
    print(f"{len(source.files):,} files, {records:,} sound records, {verdict}")
    return bool(verdicts)
