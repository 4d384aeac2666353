"""Says why a record does not fit a column, once the kernels have found that it does not."""

import json
from typing import Any

from pipeline.parsing.columns import Column
from pipeline.parsing.index import entries_of
from pipeline.runtime.errors import InvalidArgument, quoted

DTYPE_OF_KIND = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}


def misfit(column: Column, problem: str) -> InvalidArgument:
    key = column.key.decode(errors="backslashreplace")
    name = column.name if column.label is None else column.label
    shown = quoted(key) if name == key else f"{quoted(name)} (key {quoted(key)})"
    return InvalidArgument(f"feature{' list' * column.is_list} {shown} {problem}", feature=name)


def explain(column: Column, message: Any) -> InvalidArgument | None:
    """None if this column has nothing against the message."""
    stored = entries_of(message, column.is_list).get(column.key)
    if stored is None:
        required = column.kind == "dense" and column.default is None
        return _advise(column, "is required but missing", column.dtype.name) if required else None
    for step, feature in enumerate(stored.steps[: column.length] if column.is_list else [stored]):
        kind = feature.WhichOneof("kind")
        dtype = DTYPE_OF_KIND.get(kind, column.dtype.name)
        count = len(getattr(feature, kind).value) if kind else 0
        where = f" in step {step}" if column.is_list else ""
        if dtype != column.dtype.name:
            return _advise(column, f"holds {dtype}{where}, not {column.dtype.name}", dtype)
        if column.kind == "dense" or (column.is_list and column.kind == "padded"):
            excused = not kind and column.no_kind_is_missing and column.default is not None
            if count != column.width and not excused:
                found = f"has {count} values" if kind else "has no kind set, and so no values,"
                wanted = f"the shape {list(column.shape)} needs {column.width}"
                return _advise(column, f"{found}{where} but {wanted}", dtype)
        elif count % column.width:
            problem = f"has {count} values{where}, which do not fill rows of {list(column.shape)}"
            return _advise(column, problem, dtype)
    return None


def _advise(column: Column, problem: str, dtype: str) -> InvalidArgument:
    spec = json.dumps({"dtype": dtype, "kind": "ragged"})
    return misfit(column, f"{problem}; the spec {spec} takes any number of values")
