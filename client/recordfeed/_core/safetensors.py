"""Reads a safetensors message. Arrays that were sent as they are stay views of its bytes."""

import io
import json
from collections.abc import Callable, Mapping
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from recordfeed._arrays import Array
from recordfeed._batch import Batch
from recordfeed._core.compact import Restorer
from recordfeed._errors import Error
from recordfeed._parts import Padded, Ragged, Sparse

_DTYPES = {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")} | {
    f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}")
    for kind in "IUF"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}
_BEFORE_LAYOUT = b',"layout":'
_SHORT_STRING_BYTES = 512
_read_json = json.JSONDecoder().raw_decode

_Builder: TypeAlias = Callable[[Mapping[str, Array]], Any]


_Restore: TypeAlias = Mapping[str, Any]
"""What a header says of a tensor that came in the compact form."""

_Run: TypeAlias = tuple[list[str], list[int], np.dtype[Any], int, _Restore | None]
"""Tensors that are alike and lie end to end, so that they are one array's rows: their names, shape,
type and start, and how to widen them."""


class Decoder:
    """Batches of one stream mostly repeat their header from `layout` on, so that is read once."""

    def __init__(self) -> None:
        self._tail: bytes | None = None
        self._runs: list[_Run] = []
        self._by_segment: dict[str, _Restore] = {}
        self._restorer = Restorer()
        self._layout = ""
        self._bfloat16: list[str] = []
        self._blank: dict[str, Any] = {}  # gives a batch its order
        self._builders: dict[str, _Builder] = {}  # for each feature that is not just a tensor
        self.warnings: str | None = None
        """Those of the last message, as JSON."""

    def decode(self, message: Array) -> Batch | Mapping[str, str]:
        """A batch, or the fields of any other message. An error message is raised."""
        data = message.data
        end = 8 + int.from_bytes(data[:8], "little")
        header = bytes(data[8:end])
        head, _, tail = header.partition(_BEFORE_LAYOUT)
        fields: dict[str, str]
        if tail == self._tail:
            fields = _read_json(head.decode() + "}}")[0]["__metadata__"]
        else:
            fields = self._learn(header, tail)
        self.warnings = fields.get("warnings")
        if fields["type"] != "batch":
            if fields["type"] == "error":
                raise Error.from_json(json.loads(fields["error"]))
            return fields

        batch = Batch(self._blank)
        if self._builders:
            arrays: dict[str, Array] = {}
            self._add_tensors(arrays, message, end)
            batch.update(zip(self._blank, map(arrays.get, self._blank), strict=True))
            for name, build in self._builders.items():
                batch[name] = build(arrays)
        else:
            self._add_tensors(batch, message, end)
        batch.index, batch.epoch = int(fields["index"]), int(fields["epoch"])
        batch.size, batch.skipped = int(fields["size"]), int(fields["skipped"])
        batch.cursor, batch._edition = fields["cursor"], fields.get("edition", "")
        batch._step_size = int(fields.get("step_size", 0))
        return batch

    def _add_tensors(self, arrays: dict[str, Any], message: Array, body: int) -> None:
        for names, shape, dtype, start, restore in self._runs:
            is_single = len(names) == 1
            array: Array = np.ndarray(
                shape if is_single else (len(names), *shape), dtype, message, body + start
            )
            if restore:
                wide, offset = _DTYPES[restore["dtype"]], restore.get("offset", 0)
                array = self._restorer.widened(names[0], array, wide, offset)
            if is_single:
                arrays[names[0]] = array
            else:
                arrays.update(zip(names, array, strict=False))  # a check would cost an exception
        if self._by_segment:
            self._spread_over_tokens(arrays)
        for name in self._bfloat16:  # numpy has no bfloat16; float32 holds each value exactly
            arrays[name] = np.asarray(arrays[name].astype(np.uint32) << 16).view(np.float32)

    def _spread_over_tokens(self, arrays: dict[str, Any]) -> None:
        used_lengths = set()
        for name, restore in self._by_segment.items():
            spread = self._restorer.repeated if "repeat" in restore else self._restorer.counted
            used_lengths.add(lengths := restore.get("repeat") or restore["count"])
            flat = spread(name, arrays[name], arrays[lengths], _DTYPES[restore["dtype"]])
            arrays[name] = flat.reshape(restore["shape"])
        for lengths in used_lengths:
            del arrays[lengths]

    def _learn(self, header: bytes, tail: bytes) -> dict[str, str]:
        try:
            entries = _read_json(header.decode())[0]
            fields: dict[str, str] = entries.pop("__metadata__")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Error("the answer is not a recordfeed message") from None
        if fields["type"] != "batch":
            return fields
        self._by_segment = {
            name: entry.pop("restore")
            for name, entry in entries.items()
            if "shape" in entry.get("restore", ())
        }
        self._runs = _runs_of(entries)
        self._tail = tail if tail and next(reversed(fields)) == "layout" else None
        if fields["layout"] != self._layout:
            self._layout, kinds = fields["layout"], json.loads(fields["layout"])
            self._blank = dict.fromkeys(kinds)
            self._bfloat16 = [name for name, entry in entries.items() if entry["dtype"] == "BF16"]
            self._builders = {
                name: _builder(name, kind, entries)
                for name, kind in kinds.items()
                if kind != "dense" or name not in entries
            }
        return fields


def _runs_of(entries: Mapping[str, Any]) -> list[_Run]:
    runs: list[_Run] = []
    previous, end = None, None
    for name, entry in entries.items():
        start, stop = entry["data_offsets"]
        form = shape, dtype, restore = entry["shape"], entry["dtype"], entry.get("restore")
        if form == previous and start == end and shape:
            runs[-1][0].append(name)
        else:
            runs.append(([name], shape, _DTYPES[dtype], start, restore))
        previous, end = form, stop
    return runs


def _builder(name: str, kind: str, entries: Mapping[str, Any]) -> _Builder:
    if kind == "dense":
        return _tensor_builder(name, entries)
    values = _tensor_builder(f"{name}:values", entries)
    if kind == "sparse":
        indices, dense_shape = f"{name}:indices", f"{name}:dense_shape"
        return lambda arrays: Sparse(arrays[indices], values(arrays), arrays[dense_shape])
    if kind == "padded":
        lengths = f"{name}:lengths"
        return lambda arrays: Padded(values(arrays), arrays[lengths])
    levels: list[str] = []
    while (level := f"{name}:row_splits:{len(levels)}") in entries:
        levels.append(level)
    if len(levels) == 1:
        return lambda arrays: Ragged(values(arrays), (arrays[levels[0]],))
    return lambda arrays: Ragged(values(arrays), tuple(map(arrays.__getitem__, levels)))


def _tensor_builder(name: str, entries: Mapping[str, Any]) -> _Builder:
    if name in entries:
        return itemgetter(name)
    sizes, data = f"{name}:sizes", f"{name}:bytes"
    return lambda arrays: _strings(arrays[sizes], arrays[data].data)


def _strings(sizes: Array, data: memoryview) -> Array:
    if len(data) < _SHORT_STRING_BYTES * sizes.size:  # a second copy costs less than a Python loop
        strings = map(io.BytesIO(data).read, sizes.ravel().tolist())
    else:
        bounds = pairwise([0, *sizes.cumsum().tolist()])
        strings = map(bytes, [data[start:end] for start, end in bounds])
    flat = np.fromiter(strings, object, sizes.size)
    return flat if sizes.ndim == 1 else flat.reshape(sizes.shape)
