"""`recordfeed cluster up`, `status` and `down`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.files.storage.roots import is_url
from recordfeed_server.commands.serve import read_settings, with_setting_flags

cluster = typer.Typer(
    help="Run a server on each node of a Ray cluster.", no_args_is_help=True, rich_markup_mode=None
)
Address = Annotated[
    str, typer.Option(envvar="RAY_ADDRESS", help="HOST:PORT of the head, or `auto` on a node.")
]


def _need_ray() -> None:
    """Each command asks this itself: a callback would come before its `--help`."""
    if not find_spec("ray"):
        raise InvalidArgument("a cluster needs the `ray` extra: pip install '.[ray]'")


@cluster.command()
@with_setting_flags
def up(address: Address = "auto", **flags: Any) -> None:
    """Start a server on each node that has none, and print all their URLs.

    Each listens on its node's own address unless --host is given.
    """
    _need_ray()
    from recordfeed_server.cluster import connected, start

    settings = read_settings(flags)
    given = settings.model_dump(include=settings.model_fields_set)
    # An actor's working folder is not this one.
    given |= {name: path.absolute() for name, path in given.items() if isinstance(path, Path)}
    given["root"] = settings.root if is_url(settings.root) else os.path.abspath(settings.root)
    with connected(address):
        for replica in start(given):
            print(replica.url)


@cluster.command()
def status(address: Address = "auto") -> None:
    """Print each node's address, its server's state and URL. Exits with 1 unless all are ready."""
    _need_ray()
    from recordfeed_server.cluster import connected, replicas

    with connected(address):
        found = replicas()
    for replica in found:
        print(f"{replica.node:16} {replica.state:12} {replica.url}".rstrip())
    raise typer.Exit(any(replica.state != "ready" for replica in found))


@cluster.command()
def down(address: Address = "auto") -> None:
    """Shut all the servers down. The Ray cluster itself stays."""
    _need_ray()
    from recordfeed_server.cluster import connected, stop

    with connected(address):
        print(f"Servers stopped: {stop()}")
