"""`recordfeed inspect`."""

import json
from functools import partial
from typing import Annotated

import typer

from recordfeed_server.inspection.report import Request, report_on
from recordfeed_server.inspection.snippet import snippet
from recordfeed_server.inspection.tables import harmless, sections
from recordfeed_server.offline import Patterns, run_locally


def inspect(
    patterns: Patterns,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    count: Annotated[bool, typer.Option(help="Count the records, which reads every file.")] = True,
    split: Annotated[str | None, typer.Option(help="Count only these slices: `[:90%]`.")] = None,
    where: Annotated[str | None, typer.Option(help="Count only these records: `fare > 0`.")] = None,
    tfds: Annotated[
        bool | None, typer.Option(help="Read it as a TFDS folder. By default, if it is one.")
    ] = None,
) -> None:
    """Show files, record counts and features, and the code that streams them."""
    report = run_locally(patterns, partial(report_on, Request(count, split, where, tfds)))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        texts = ("\n".join(map(harmless, lines)) for lines in [*sections(report), snippet(report)])
        print("\n\n".join(filter(None, texts)))
    raise typer.Exit(1 if report["damage"] else 0)
