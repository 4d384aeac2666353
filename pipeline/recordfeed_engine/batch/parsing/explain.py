"""Says why a record does not fit a column, once the kernels have found that it does not."""

import difflib
import json
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordfeed_engine.batch.parsing.columns import Column, Renames
from recordfeed_engine.batch.parsing.index import entries_of, read_message
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.core.tensors.types import Array

DTYPE_OF_KIND = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}
_LIKENESS = 0.75


def key_text(key: bytes) -> str:
    return quoted(key.decode(errors="backslashreplace"))


def misfit(column: Column, problem: str) -> InvalidArgument:
    name = column.name if column.label is None else column.label
    key = key_text(column.key)
    shown = key if quoted(name) == key else f"{quoted(name)} (key {key})"
    return InvalidArgument(f"feature{' list' * column.is_list} {shown} {problem}", feature=name)


def blamed(column: Column, where: Array, owners: Ints, why: Callable[[int], str]) -> Unparsable:
    """Blame each record for its first value that `where` marks. `owners` has values' records."""
    wrong = np.flatnonzero(where)
    records, firsts = np.unique(owners[wrong], return_index=True)
    faults = zip(records.tolist(), wrong[firsts].tolist(), strict=True)
    return Unparsable({record: misfit(column, why(at)) for record, at in faults})


class Explainer:
    """Explains the faults of one batch. `absent` has the keys that none of its records has."""

    def __init__(
        self,
        columns: Sequence[Column],
        absent: Container[tuple[bool, bytes]],
        renames: Sequence[Renames],
    ) -> None:
        self._columns = columns
        self._absent = absent
        self._renames = renames
        self._hints: dict[tuple[bool, bytes], str | None] = {}  # kept, since they are slow to find

    def explain(self, records: Records, index: int) -> InvalidArgument:
        """Return the first column's objection to this record, which protobuf can read."""
        lists = any(column.is_list for column in self._columns)
        message = read_message(records[index], lists)
        sections = [entries_of(message, False), entries_of(message, True) if lists else {}]
        source = 0 if records.sources is None else records.sources[index]
        renames = self._renames[source] if self._renames else {}
        for column in self._columns:
            key = renames.get(column.key, column.key)
            own = column if key is None or key == column.key else replace(column, key=key)
            if key is not None and (stored := sections[column.is_list].get(key)) is not None:
                if fault := _objection(own, stored):
                    return fault
            elif column.kind == "dense" and column.default is None:
                return self._missing(own, records[index])
        raise AssertionError("the kernels refused a record that fits")

    def _missing(self, column: Column, record: bytes) -> InvalidArgument:
        key = column.is_list, column.key
        if key in self._absent and key not in self._hints:
            self._hints[key] = _near_key(column, record)
        if hint := self._hints.get(key):
            return misfit(column, f"is required but missing; {hint}")
        problem = "is required but missing; a `default` in its spec would stand in for it"
        return _advise(column, problem, column.dtype.name)


def _objection(column: Column, stored: Any) -> InvalidArgument | None:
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


def _near_key(column: Column, record: bytes) -> str | None:
    """Names the stored key that was probably meant, in either section."""
    if (message := read_message(record, lists=True)) is None:
        return None
    stored = {
        _folded(key): (key, is_list)
        for is_list in (not column.is_list, column.is_list)  # so that its own section wins
        for key in entries_of(message, is_list)
    }
    if not (nearest := difflib.get_close_matches(_folded(column.key), stored, 1, _LIKENESS)):
        return None
    key, is_list = stored[nearest[0]]
    if is_list == column.is_list:
        return f"the nearest stored key is {key_text(key)}"
    section = "a feature list, for sequence_features" if is_list else "a feature, for features"
    return f"{key_text(key)} is stored as {section}"


def _folded(key: bytes) -> str:
    return key[:200].decode(errors="replace").strip().casefold()


def _advise(column: Column, problem: str, dtype: str) -> InvalidArgument:
    spec = json.dumps({"dtype": dtype, "kind": "ragged"})
    return misfit(column, f"{problem}; the spec {spec} takes any number of values")
