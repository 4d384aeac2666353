"""Lays a report out as text."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.filesize import decimal

from recordfeed_engine.catalog.survey.specless import SECTIONS
from recordfeed_server.inspection.glimpses import string_glimpse

Report = dict[str, Any]

_FILES_SHOWN, _CLASSES_SHOWN, _STRINGS_SHOWN = 10, 8, 3
_WIDEST_PADDING = 120  # one very long name does not push every row aside
_IMAGE_TYPES = {"gray16": "uint16", "float32": "float32"}


def sections(report: Report) -> list[Iterator[str]]:
    """Some may have no lines."""
    if "tensors" in report:
        return [_files(report, "elements"), _tensors(report), _warnings(report)]
    declared = [_splits(report), _declared(report), _classes(report)] if report["tfds"] else []
    stored = [_features(report), _numbers(report), _strings(report)]
    return [_files(report, "records"), *declared, *stored, _warnings(report)]


def harmless(text: str) -> str:
    """Escapes whatever a terminal would obey, and the bytes of a name that is not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> Iterator[str]:
    """`right` lists the columns that are set flush right."""
    rows = [list(map(harmless, row)) for row in rows]
    widths = [min(max(map(cell_len, cells)), _WIDEST_PADDING) for cells in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(
            gap + cell if column in right else cell + gap
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ).rstrip()


def _files(report: Report, things: str) -> Iterator[str]:
    def row(name: str, compression: str, size: int, records: int | None) -> list[str]:
        return [name, compression, decimal(size), "" if records is None else f"{records:,}"]

    files = report["files"]
    rows = [["file", "compression", "size", things]]
    for file in files[:_FILES_SHOWN]:
        rows.append(row(file["path"], _compression(file), file["size"], file["records"]))
    if len(files) > _FILES_SHOWN:
        rows.append([f"... and {len(files) - _FILES_SHOWN:,} more", "", "", ""])
    if len(files) > 1:
        kinds = ", ".join(sorted({_compression(file) for file in files}))
        size = sum(file["size"] for file in files)
        rows.append(row(f"all {len(files):,} files", kinds, size, report["records"]))
    yield from _table(rows, right=(2, 3))
    if chosen := [f"{name} {report[name]!r}" for name in ("split", "where") if report.get(name)]:
        yield f"The counts are of the records chosen by {' and '.join(chosen)}."
    if report["damage"]:
        yield f"Damaged: {report['damage']}. `recordfeed verify` lists every spot."


def _compression(file: dict[str, Any]) -> str:
    return file["compression"] or "none"


def _warnings(report: Report) -> Iterator[str]:
    if report.get("no_tfds"):
        yield f"Read as plain files, not as a TFDS dataset: {report['no_tfds']}."
    for warning in report["warnings"]:
        yield f"Warning ({warning['code']}): {warning['message']}."


def _tensors(report: Report) -> Iterator[str]:
    rows = [["tensor", "type", "kind", "shape"]]
    for name, tensor in report["tensors"].items():
        shape = "any" if tensor["shape"] is None else _shape(tensor["shape"])
        rows.append([name, tensor["dtype"], tensor["kind"], shape])
    yield from _table(rows, right=())
    if report["batched"]:
        yield "Each element is one batch."


def _shape(sizes: Sequence[int]) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in sizes)}]"


def _splits(report: Report) -> Iterator[str]:
    rows = [[name, f"{count:,}"] for name, count in report["splits"].items()]
    yield from _table([["split", "records"], *rows], right=(1,))


def output_type(spec: dict[str, Any]) -> str:
    """Return the type that a batch has for an inferred or declared spec."""
    decode = spec.get("decode", {})
    pixels = "image" in decode and _IMAGE_TYPES.get(decode["image"], "uint8")
    converted = spec.get("cast") or spec.get("bitcast") or decode.get("raw") or pixels
    return str(converted or spec["dtype"])


def _declared(report: Report) -> Iterator[str]:
    rows = [["output", "type", "kind", "shape"]]
    for name, spec in report["features"].items():
        decode = spec.get("decode", {})
        levels = [-1] * ((spec["kind"] == "ragged") + len(spec.get("row_lengths", [])))
        shape = _shape([*levels, *spec.get("shape", []), *decode.get("shape", [])])
        rows.append([name, output_type(spec), spec["kind"], shape])
    yield from _table(rows, right=())


def _classes(report: Report) -> Iterator[str]:
    for name, classes in report["class_names"].items():
        shown = [*map(repr, classes[:_CLASSES_SHOWN]), *["..."] * (len(classes) > _CLASSES_SHOWN)]
        yield f"{name} has {len(classes):,} classes: {', '.join(shown)}"


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _share(part: int, whole: int) -> str:
    """Never rounds to none or to all."""
    if part in (0, whole):
        return f"{part / whole:.0%}"
    return f"{part / whole:.1%}" if 0.001 <= part / whole <= 0.999 else f"{part:,} of {whole:,}"


def specs_by_key(report: Report, option: str) -> dict[str, Any]:
    return {spec.get("key", name): spec for name, spec in report[option].items()}


def _features(report: Report) -> Iterator[str]:
    statistics = report["statistics"]
    if report["no_schema"]:
        yield f"No schema: {report['no_schema']}."
        return
    rows = [
        [
            "stored key" if report["tfds"] else "feature",
            "type",
            "kind",
            "length",
            "present",
            "sample",
        ]
    ]
    for option, is_list in SECTIONS.items():
        specs = specs_by_key(report, option)
        for name, seen in statistics[option].items():
            length = _span(seen["min_len"], seen["max_len"])
            if is_list:
                steps = _span(seen["min_steps"], seen["max_steps"])
                length = f"{steps} step{'s' * (steps != '1')} x {length}"
            kind = specs[name]["kind"] + " list" * is_list if name in specs else "no spec"
            present = _share(seen["present"], statistics["records"])
            sample = report["samples"][option].get(name, "")
            rows.append([name, " or ".join(seen["dtypes"]) or "-", kind, length, present, sample])
    if report["tfds"]:  # whose outputs have a table of their own
        yield from _table([[*row[:2], *row[3:]] for row in rows], right=(2, 3))
    else:
        yield from _table(rows, right=(3, 4))
    if not statistics["complete"]:
        yield f"From a sample of {statistics['records']:,} records."
    if statistics["other_records"]:
        yield f"Left out, as they are not Examples: {statistics['other_records']:,} records."


def _described(report: Report, field: str) -> list[tuple[str, dict[str, Any]]]:
    """The features whose statistics have this field. One record's say no more than its sample."""
    statistics = report["statistics"]
    found = [each for option in SECTIONS for each in statistics[option].items()]
    return [(name, seen) for name, seen in found if field in seen and statistics["records"] > 1]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _numbers(report: Report) -> Iterator[str]:
    fields = "min", "max", "mean", "non_finite"
    if found := _described(report, "mean"):
        rows = [[name, *(_number(seen[field]) for field in fields)] for name, seen in found]
        yield from _table([["numbers", "min", "max", "mean", "not finite"], *rows], (1, 2, 3, 4))


def _strings(report: Report) -> Iterator[str]:
    rows = []
    for name, seen in _described(report, "commonest"):
        common = [
            f"{_string(each['value'])} {_share(min(each['count'], seen['values']), seen['values'])}"
            for each in seen["commonest"][:_STRINGS_SHOWN]
            if each["count"] > 1
        ]
        distinct = "many" if seen["distinct"] is None else f"{seen['distinct']:,}"
        rows.append([name, distinct, ", ".join(common)])
    if rows:
        yield from _table([["strings", "distinct", "commonest"], *rows], right=(1,))


def _string(value: str | dict[str, str]) -> str:
    return string_glimpse(value.encode() if isinstance(value, str) else b64decode(value["b64"]))
