"""`recordfeed snapshot`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from app.offline import Patterns, progress_bar, run_locally
from app.requests import parse_json
from pipeline.engine import Engine
from pipeline.errors import InvalidArgument, quoted
from pipeline.limits import MIB, Limits
from pipeline.snapshots.messages import Summary
from pipeline.snapshots.options import WriteOptions
from pipeline.snapshots.writer import Writer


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
        stream = {"num_epochs": 1} | _object(options, "--options", engine.limits)
        stream |= {"file_pattern": pattern} | (
            {} if batch_size is None else {"batch_size": batch_size}
        )
        if features is not None:
            is_map = features.lstrip().startswith(("{", "["))
            stream["features"] = (
                _json(features, "--features", engine.limits) if is_map else features
            )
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


def _json(text: str, flag: str, limits: Limits) -> Any:
    try:
        return parse_json(text, limits)
    except InvalidArgument as error:
        raise InvalidArgument(f"{flag}: {error.message.removeprefix('the request is ')}") from None


def _object(text: str, flag: str, limits: Limits) -> dict[str, Any]:
    if not isinstance(value := _json(text, flag, limits), dict):
        raise InvalidArgument(f"{flag} takes a JSON object, not {quoted(value, 80)}")
    return value


async def _write(engine: Engine, folder: Path, request: WriteOptions) -> Summary:
    writer, totals = Writer(folder, request, engine.resources), engine.resources.totals
    stream = await writer.begin(engine.open_stream)
    shown = totals.bytes_read
    total = stream.plan.feed.source.total_bytes * request.options.num_epochs
    with progress_bar("Writing", total or None) as advance:

        def progress() -> None:
            nonlocal shown
            advance(totals.bytes_read - shown)
            shown = totals.bytes_read

        await writer.finish(stream, progress)
    return writer.summary
