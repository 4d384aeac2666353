"""The lines that stream what was inspected."""

import math
import os
import shlex
from collections.abc import Iterator
from typing import Any

from recordfeed_engine.catalog.survey.specless import SECTIONS
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.tensors.dtypes import dtype_named
from recordfeed_server.inspection.tables import Report, output_type, specs_by_key

_USUAL_BATCH_SIZE = 256
_BYTES_PER_BATCH = 128 * MIB  # an eighth of the default limit, since several are in flight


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
    element_bytes = sum(file["size"] for file in report["files"]) / (report["records"] or math.inf)
    batching = {"batched": True} if report["batched"] else {"batch_size": _fitting(element_bytes)}
    return {"snapshot_path": report["snapshot_path"], **batching}, report["outputs"][0]


def _record_options(report: Report) -> tuple[dict[str, Any], str]:
    options = {name: report[name] for name in ("tfds", "split", "where") if report.get(name)}
    if "tfds" in options:
        present = report["present_splits"]
        split = report["split"] or ("train" if "train" in present else next(iter(present), None))
        if split and (report["split"] or len(report["splits"]) > 1 or present[split] != split):
            options["split"] = present.get(split, split)
        options["batch_size"] = _fitting(_bytes_per_record(report))
    else:
        options["file_pattern"] = report["file_pattern"]
        options["batch_size"] = _fitting(_bytes_per_record(report))
        options |= _feature_options(report)
        options |= {"allow": report["allow"]} if report["allow"] else {}
    if any(warning["code"] == "weak_shuffle" for warning in report["warnings"]):
        if any(file["compression"] for file in report["files"]):
            options |= {"file_buffer_size": report["records"]} if report["records"] else {}
        else:
            options["shuffle"] = "global"
    return options, next(iter([*report["features"], *report["sequence_features"], "records"]))


def _fitting(record_bytes: float) -> int:
    """Return a batch size for records of this size: a power of two, and 1 at least."""
    most = min(int(_BYTES_PER_BATCH // max(record_bytes, 1)), _USUAL_BATCH_SIZE)
    return 1 << max(most.bit_length() - 1, 0)


def _bytes_per_record(report: Report) -> float:
    """Estimate what a large record takes in a batch: its stored bytes, and what they decode to."""
    statistics = report["statistics"]
    total: float = statistics["bytes"] / max(statistics["records"] + statistics["other_records"], 1)
    for option in SECTIONS:
        for key, spec in specs_by_key(report, option).items():
            if seen := statistics[option].get(key):
                sizes = [size for size in spec.get("decode", {}).get("shape", []) if size > 0]
                values = seen["max_len"] * seen.get("max_steps", 1) * math.prod(sizes)
                total += values * dtype_named(output_type(spec)).numpy.itemsize
    return total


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
