"""`recordfeed snapshot`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.engine import Engine
from recordfeed_engine.formats.snapshots.messages import Summary
from recordfeed_engine.stream.saving.options import WriteOptions
from recordfeed_engine.stream.saving.writer import Writer
from recordfeed_server.json_text import parse_json
from recordfeed_server.offline import Patterns, progress_bar, run_locally


def snapshot(
    patterns: Patterns,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    features: Annotated[
        str | None, typer.Option(help="`auto` (the default), names joined by commas, or JSON.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Records an element; 32 if unset.")] = None,
    compression: Annotated[str, typer.Option(help="GZIP or SNAPPY; none by default.")] = "",
    version: Annotated[int, typer.Option(help="TensorFlow's file format: 2 or 1.")] = 2,
    options: Annotated[str, typer.Option(help="Any other stream options, as JSON.")] = "{}",
) -> None:
    """Parse one epoch, and write its batches as a snapshot that tf.data can load."""
    folder = Path(os.path.abspath(os.path.expanduser(destination)))
    if "://" in destination or not folder.name or folder == Path.cwd():
        raise InvalidArgument(f"DEST must be a new local folder, not {quoted(destination)}")

    async def write(engine: Engine, pattern: str | list[str]) -> Summary:
        if not isinstance(others := parse_json(options, engine.limits, "--options"), dict):
            raise InvalidArgument(f"--options takes a JSON object, not {quoted(others, 80)}")
        stream = {"num_epochs": 1, **others, "file_pattern": pattern}
        if batch_size is not None:
            stream["batch_size"] = batch_size
        if features is not None and features.lstrip().startswith(("{", "[")):
            stream["features"] = parse_json(features, engine.limits, "--features")
        elif features is not None:
            stream["features"] = features
        elif not stream.keys() & {"features", "sequence_features", "parse"}:
            stream["features"] = "auto"
        given = {"options": stream, "compression": compression, "version": version}
        return await _write(engine, folder, WriteOptions.read(given, engine.limits))

    summary = run_locally(patterns, write)
    skipped = f", {summary.skipped:,} skipped" if summary.skipped else ""
    print(
        f"{destination}: {summary.records:,} records in {summary.batches:,} batches, "
        f"{summary.stored_bytes / MIB:,.1f} MiB{skipped}"
    )


async def _write(engine: Engine, folder: Path, request: WriteOptions) -> Summary:
    writer, totals = Writer(folder, request, engine.resources), engine.resources.totals
    stream = await writer.begin(engine.open_stream)
    shown = totals.bytes_read
    total = (
        sum(each.source.total_bytes for each in stream.plan.feed.sources)
        * request.options.num_epochs
    )
    with progress_bar("Writing", total or None) as advance:

        def progress() -> None:
            nonlocal shown
            advance(totals.bytes_read - shown)
            shown = totals.bytes_read

        await writer.finish(stream, progress)
    return writer.summary
