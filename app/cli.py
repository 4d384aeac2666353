"""The `recordfeed` command."""

import sys

import typer

from app.commands import demo, serve, verify
from pipeline.errors import Error

cli = typer.Typer(
    help="Stream TFRecord files to a trainer, parsed and shuffled, without TensorFlow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve.serve, demo.demo, verify.verify):
    cli.command()(command)


def main() -> None:
    try:
        cli()
    except Error as error:
        print(f"recordfeed: {error.message}", file=sys.stderr)
        sys.exit(2)
