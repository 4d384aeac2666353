"""The `recordfeed` command."""

import sys

import typer

from recordfeed_engine.core.errors import Error
from recordfeed_server import commands
from recordfeed_server.discovery import modules_of


def build_cli(chosen: str | None = None) -> typer.Typer:
    """Given a command's name it has that one alone, which saves importing the others."""
    cli = typer.Typer(
        help="Stream TFRecord files to a trainer, parsed and shuffled, without TensorFlow.",
        callback=lambda: None,  # or Typer would take a lone command for the whole program
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, module in modules_of(commands, only=chosen).items():
        if isinstance(command := getattr(module, name), typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command()(command)
    return cli


def main() -> None:
    try:
        build_cli(*sys.argv[1:2])()
    except Error as error:
        print(f"recordfeed: {error.message}", file=sys.stderr)
        sys.exit(2)
