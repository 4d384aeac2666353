"""`recordfeed inspect`."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.filesize import decimal

from app.inspection import report_on
from app.offline import Patterns, run_locally
from pipeline.survey.specless import SECTIONS

Report = dict[str, Any]

_FILES_SHOWN = 10
_WIDEST_PADDING = 120  # one very long name does not push every row aside


def inspect(
    patterns: Patterns,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    count: Annotated[bool, typer.Option(help="Count the records, which reads every file.")] = True,
) -> None:
    """Show files, record counts and features, and the code that streams them."""
    report = run_locally(patterns, lambda engine, pattern: report_on(engine, pattern, count))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        sections = _files(report), _features(report), _snippet(report)
        print("\n\n".join("\n".join(map(_harmless, lines)) for lines in sections))
    raise typer.Exit(1 if report["damage"] else 0)


def _harmless(text: str) -> str:
    """Escapes whatever a terminal would obey, and the bytes of a name that is not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> Iterator[str]:
    """`right` lists the columns that are set flush right."""
    rows = [list(map(_harmless, row)) for row in rows]
    widths = [min(max(map(cell_len, cells)), _WIDEST_PADDING) for cells in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(
            gap + cell if column in right else cell + gap
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ).rstrip()


def _files(report: Report) -> Iterator[str]:
    def row(name: str, compression: str, size: int, records: int | None) -> list[str]:
        return [name, compression, decimal(size), "" if records is None else f"{records:,}"]

    files = report["files"]
    rows = [["file", "compression", "size", "records"]]
    for file in files[:_FILES_SHOWN]:
        rows.append(row(file["path"], file["compression"] or "none", file["size"], file["records"]))
    if len(files) > _FILES_SHOWN:
        rows.append([f"... and {len(files) - _FILES_SHOWN:,} more", "", "", ""])
    if len(files) > 1:
        kinds = ", ".join(sorted({file["compression"] or "none" for file in files}))
        size = sum(file["size"] for file in files)
        rows.append(row(f"all {len(files):,} files", kinds, size, report["records"]))
    yield from _table(rows, right=(2, 3))
    if report["damage"]:
        yield f"Damaged: {report['damage']}. `recordfeed verify` lists every spot."


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _share(part: int, whole: int) -> str:
    """Never rounds to none or to all."""
    if part in (0, whole):
        return f"{part / whole:.0%}"
    return f"{part / whole:.1%}" if 0.001 <= part / whole <= 0.999 else f"{part:,} of {whole:,}"


def _specs_by_key(report: Report, option: str) -> dict[str, Any]:
    return {spec.get("key", name): spec for name, spec in report[option].items()}


def _features(report: Report) -> Iterator[str]:
    statistics = report["statistics"]
    if report["no_schema"]:
        yield f"No schema: {report['no_schema']}."
        return
    rows = [["feature", "type", "kind", "length", "present", "sample"]]
    for option, is_list in SECTIONS.items():
        specs = _specs_by_key(report, option)
        for name, seen in statistics[option].items():
            length = _span(seen["min_len"], seen["max_len"])
            if is_list:
                steps = _span(seen["min_steps"], seen["max_steps"])
                length = f"{steps} step{'s' * (steps != '1')} x {length}"
            kind = specs[name]["kind"] + " list" * is_list if name in specs else "no spec"
            present = _share(seen["present"], statistics["records"])
            sample = report["samples"][option].get(name, "")
            rows.append([name, " or ".join(seen["dtypes"]) or "-", kind, length, present, sample])
    yield from _table(rows, right=(3, 4))
    if not statistics["complete"]:
        yield f"From a sample of {statistics['records']:,} records."
    if statistics["other_records"]:
        yield f"Left out, as they are not Examples: {statistics['other_records']:,} records."


def _feature_options(report: Report) -> dict[str, Any]:
    """`auto`, unless it would be refused for a feature that no spec fits."""
    names = {option: list(_specs_by_key(report, option)) for option in SECTIONS}
    statistics = report["statistics"]
    typed = sum(bool(seen["dtypes"]) for each in SECTIONS for seen in statistics[each].values())
    if 0 < typed == sum(map(len, names.values())):
        return {"features": "auto"}
    return {option: listed for option, listed in names.items() if listed}


def _literal(value: Any) -> str:
    """Python's own spelling, in double quotes where they need no more escapes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def _shell_word(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def _snippet(report: Report) -> Iterator[str]:
    root = "." if report["root"] == os.getcwd() else report["root"]
    options = {"batch_size": 256, **_feature_options(report), "num_epochs": 1}
    arguments = [_literal(report["file_pattern"])]
    arguments += [f"{name}={_literal(value)}" for name, value in options.items()]
    first = next(iter([*report["features"], *report["sequence_features"], "records"]))
    yield f"# To stream it, run `recordfeed serve {_shell_word(root)}`, and then:"
    yield "import recordfeed"
    yield ""
    yield 'client = recordfeed.Client("http://127.0.0.1:8000")'
    yield f"with client.stream({', '.join(arguments)}) as stream:"
    yield "    for batch in stream:"
    yield f"        print(batch[{_literal(first)}])"
