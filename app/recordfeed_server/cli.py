"""The `recordfeed` command."""

import sys

import typer

from recordfeed_engine.core.errors import Error
from recordfeed_server import commands
from recordfeed_server.discovery import modules_of

cli = typer.Typer(
    help="Stream TFRecord files to a trainer, parsed and shuffled, without TensorFlow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, module in modules_of(commands).items():
    if isinstance(command := getattr(module, name), typer.Typer):
        cli.add_typer(command, name=name)
    else:
        cli.command()(command)


def main() -> None:
    try:
        cli()
    except Error as error:
        print(f"recordfeed: {error.message}", file=sys.stderr)
        sys.exit(2)
