"""Reads a safetensors message. Its numeric arrays are views of the bytes that were received."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from recordfeed._batch import Array, Batch, Padded, Ragged, Sparse
from recordfeed._errors import Error

_DTYPES = {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")} | {
    f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}")
    for kind in "IUF"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}
_BEFORE_LAYOUT = b',"layout":'


class Decoder:
    """Batches of one stream mostly repeat their header from `layout` on, so that is read once."""

    def __init__(self) -> None:
        self._tail: bytes | None = None
        self._tensors: list[tuple[str, list[int], np.dtype[Any], int]] = []
        self._widened: list[str] = []
        self._layout: dict[str, str] = {}

    def decode(self, message: Array) -> Batch | Mapping[str, str]:
        """A batch, or the fields of any other message. An error message is raised."""
        body = message[8 + int.from_bytes(message[:8].data, "little") :]
        header = message[8 : len(message) - len(body)].tobytes()
        head, _, tail = header.partition(_BEFORE_LAYOUT)
        if tail and tail == self._tail:
            fields = json.loads(head + b"}}")["__metadata__"]
        else:
            entries = json.loads(header)
            fields = entries.pop("__metadata__")
            if fields["type"] == "batch":
                self._learn(fields, entries)
                self._tail = tail if list(fields)[-1] == "layout" else None
        if fields["type"] == "error":
            raise Error.from_json(json.loads(fields["error"]))
        if fields["type"] != "batch":
            return dict(fields)

        arrays = {
            name: np.ndarray(shape, dtype, body, at) for name, shape, dtype, at in self._tensors
        }
        for name in self._widened:  # numpy has no bfloat16; float32 holds each value exactly
            arrays[name] = np.asarray(arrays[name].astype(np.uint32) << 16).view(np.float32)
        batch = Batch(
            {
                name: arrays[name]
                if kind == "dense" and name in arrays
                else _feature(name, kind, arrays)
                for name, kind in self._layout.items()
            }
        )
        batch.index, batch.epoch = int(fields["index"]), int(fields["epoch"])
        batch.size, batch.skipped = int(fields["size"]), int(fields["skipped"])
        batch.cursor = fields["cursor"]
        return batch

    def _learn(self, fields: Mapping[str, str], entries: Mapping[str, Any]) -> None:
        self._layout = json.loads(fields["layout"])
        self._widened = [name for name, entry in entries.items() if entry["dtype"] == "BF16"]
        self._tensors = [
            (name, entry["shape"], _DTYPES[entry["dtype"]], entry["data_offsets"][0])
            for name, entry in entries.items()
        ]


def _tensor(name: str, arrays: Mapping[str, Array]) -> Array:
    if name in arrays:
        return arrays[name]
    sizes, data = arrays[f"{name}:sizes"], arrays[f"{name}:bytes"].data
    strings = np.empty(sizes.size, object)
    strings[:] = [bytes(data[start:end]) for start, end in pairwise([0, *sizes.cumsum().tolist()])]
    return strings.reshape(sizes.shape)


def _feature(name: str, kind: str, arrays: Mapping[str, Array]) -> Any:
    if kind == "dense":
        return _tensor(name, arrays)
    values = _tensor(f"{name}:values", arrays)
    if kind == "sparse":
        return Sparse(arrays[f"{name}:indices"], values, arrays[f"{name}:dense_shape"])
    if kind == "padded":
        return Padded(values, arrays[f"{name}:lengths"])
    splits: list[Array] = []
    while (part := f"{name}:row_splits:{len(splits)}") in arrays:
        splits.append(arrays[part])
    return Ragged(values, tuple(splits))
