"""The lines that stream what was inspected."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from recordfeed_engine.catalog.survey.specless import SECTIONS
from recordfeed_server.inspection.tables import Report, specs_by_key


def snippet(report: Report) -> Iterator[str]:
    root = "." if report["root"] == os.getcwd() else report["root"]
    command = f"recordfeed serve {_shell_word(root)}{' --follow-symlinks' * report['links_out']}"
    options, first = _snapshot_options(report) if "tensors" in report else _record_options(report)
    arguments = [_literal(options.pop("file_pattern"))] if "file_pattern" in options else []
    arguments += [f"{name}={_literal(value)}" for name, value in options.items()]
    yield f"# To stream it, run `{command}`, and then:"
    yield "import recordfeed"
    yield ""
    yield 'client = recordfeed.Client("http://127.0.0.1:8000")'
    yield f"with client.stream({', '.join(arguments)}, num_epochs=1) as stream:"
    yield "    for batch in stream:"
    yield f"        print(batch[{_literal(first)}])"


def _snapshot_options(report: Report) -> tuple[dict[str, Any], str]:
    batching = {"batched": True} if report["batched"] else {"batch_size": 256}
    return {"snapshot_path": report["snapshot_path"], **batching}, report["outputs"][0]


def _record_options(report: Report) -> tuple[dict[str, Any], str]:
    options = {name: report[name] for name in ("tfds", "split", "where") if report.get(name)}
    if "tfds" in options:
        splits = report["splits"]
        if len(splits) > 1:
            options.setdefault("split", "train" if "train" in splits else next(iter(splits)))
        options["batch_size"] = 256
    else:
        options |= {"file_pattern": report["file_pattern"], "batch_size": 256}
        options |= _feature_options(report)
    if any(warning["code"] == "weak_shuffle" for warning in report["warnings"]):
        if any(file["compression"] for file in report["files"]):
            options |= {"file_buffer_size": report["records"]} if report["records"] else {}
        else:
            options["shuffle"] = "global"
    return options, next(iter([*report["features"], *report["sequence_features"], "records"]))


def _feature_options(report: Report) -> dict[str, Any]:
    """`auto`, unless it would be refused for a feature that no spec fits."""
    names = {option: list(specs_by_key(report, option)) for option in SECTIONS}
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
