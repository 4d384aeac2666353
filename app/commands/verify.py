"""`recordfeed verify`."""

import typer

from app.offline import Patterns, progress_bar, run_locally
from pipeline.engine import Engine
from pipeline.reading.items import Chunk, Damage
from pipeline.reading.scan import Scan
from pipeline.runtime.errors import Error


def verify(patterns: Patterns) -> None:
    """Check every checksum and list every damaged spot. Exits with 1 if there is one."""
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
    verdict = f"{spots:,} damaged spots in {len(faults):,} files" if faults else "no damage"
    print(f"{len(source.files):,} files, {records:,} sound records, {verdict}")
    return bool(faults)
