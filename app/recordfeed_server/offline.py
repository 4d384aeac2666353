"""What the commands that read files without a server have in common."""

import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import anyio
import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.engine import Engine
from recordfeed_server.commands.serve import read_settings
from recordfeed_server.logs import configure_logs
from recordfeed_server.settings import default_state_folder

Result = TypeVar("Result")
Patterns = Annotated[
    list[str], typer.Argument(metavar="PATTERN...", help="Files, folders, globs or `name@N`.")
]

_BUCKET = re.compile(r"\w+://[^/]*")


def run_locally(
    patterns: Sequence[str],
    work: Callable[[Engine, str | list[str]], Awaitable[Result]],
    **flags: str | None,
) -> Result:
    """Run `work` with an engine that may read what the user may, and the pattern under its root.

    The limits come from the same variables as a server's, unless `flags` gives them.
    """
    configure_logs(level=logging.WARNING)
    root, relative = _root_of(patterns)
    settings = read_settings({"root": root, "host": "localhost"} | flags)
    # With no server there is no ROOT to keep clear of, and the working folder is often the home.
    indexes = settings.index_folder() or default_state_folder() / "index"

    async def run() -> Result:
        async with Engine(
            root, settings, settings.threads, follow_symlinks=True, index_dir=indexes
        ) as engine:
            return await work(engine, relative)

    return anyio.run(run)


def _root_of(patterns: Sequence[str]) -> tuple[str, list[str]]:
    """The working folder if it holds them all; otherwise their nearest common folder or bucket."""
    if len(patterns) == 1 and not os.path.exists(patterns[0]) and "," in patterns[0]:
        patterns = [part.strip() for part in patterns[0].split(",") if part.strip()]
    if not patterns or not all(patterns):
        raise InvalidArgument("a pattern is empty; use . for the working folder")
    buckets = {match and match[0] for match in map(_BUCKET.match, patterns)}
    if len(buckets) > 1:
        raise InvalidArgument("the patterns must be all local, or all in one bucket")
    if bucket := buckets.pop():
        return bucket, [pattern.removeprefix(bucket).lstrip("/") or "." for pattern in patterns]
    paths = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
    root = os.getcwd()
    if os.path.commonpath([root, *paths]) != root:
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        while not os.path.isdir(root):
            root = os.path.dirname(root)
    return root, [os.path.relpath(path, root) for path in paths]


@contextmanager
def progress_bar(label: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """On standard error, and only if that is a terminal. Yields a function that advances it."""
    console = Console(stderr=True)
    columns = (label, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda size: bar.advance(task, size)
