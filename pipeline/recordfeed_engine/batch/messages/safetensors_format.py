"""Messages as safetensors files: a u64 header size, a JSON header, then the tensors' bytes."""

from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import orjson

from recordfeed_engine.batch.messages.base import Piece
from recordfeed_engine.batch.messages.json_format import plain_json
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import (
    Array,
    Features,
    Slab,
    Strings,
    kind_of,
    parts_of,
    raw_bytes,
)

Body: TypeAlias = tuple[bytes, list[Piece]]
"""The header from inside `__metadata__` on, and the tensors' bytes."""

_CACHED_HEADERS = 4
_SMALL_ARRAY = 16 * KIB  # copying one takes less time than making a view of it
_BYTE = np.dtype(np.uint8)
_NESTED = frozenset((dict, list))


@lru_cache(maxsize=1024)
def _entry_template(name: str, dtype: np.dtype[Any], rank: int) -> bytes:
    """To be filled with the shape and the two offsets."""
    return b',%b:{"dtype":"%b","shape":[%b],"data_offsets":[%%d,%%d]}' % (
        orjson.dumps(name).replace(b"%", b"%%"),
        BY_NUMPY[dtype].safetensors.encode(),
        b",".join([b"%d"] * rank),
    )


def _entry(name: str, array: Array, start: int) -> bytes:
    template = _entry_template(name, array.dtype, array.ndim)
    return template % (*array.shape, start, start + array.nbytes)


def _slab_entries(slab: Slab, start: int) -> bytes:
    cache, key = slab.layout.header_cache, (slab.rows, start)
    if (entries := cache.get(key)) is None:
        row_bytes = slab.rows * slab.values.itemsize
        entries = b"".join(
            _entry(name, slab[name], start + before * row_bytes)
            for name, before in slab.layout.starts.items()
        )
        if len(cache) >= _CACHED_HEADERS:
            cache.clear()
        cache[key] = entries
    return entries


def _widest_first(features: Features) -> list[tuple[int, Any, Array | Strings]]:
    """Each array after its item size and its name or slab. The format allows no gaps, and this
    order keeps every tensor aligned. A string tensor stands for its bytes."""
    arrays: list[tuple[int, Any, Array | Strings]] = [
        (slab.values.itemsize, slab, slab.values) for slab in features.slabs
    ]
    for name, feature in features.loose.items():
        for part, tensor in parts_of(name, feature).items():
            if isinstance(tensor, Strings):
                arrays += (8, f"{part}:sizes", tensor.sizes), (1, f"{part}:bytes", tensor)
            else:
                arrays.append((tensor.itemsize, part, tensor))
    arrays.sort(key=itemgetter(0), reverse=True)
    return arrays


class SafetensorsFormat:
    is_text = False
    stream_media_type = media_type = "application/octet-stream"

    def __init__(self) -> None:
        self._layout: tuple[object, bytes] = (None, b"")

    def render(self, features: Features, admit: Admit) -> Body:
        entries, start = [self._layout_field(features)], 0
        pieces: list[Piece] = []
        for _, owner, array in _widest_first(features):
            size = array.nbytes
            if isinstance(array, Strings):
                entries.append(_entry_template(owner, _BYTE, 1) % (size, start, start + size))
                pieces += array.pieces
            else:
                is_slab = isinstance(owner, Slab)
                entries.append(
                    _slab_entries(owner, start) if is_slab else _entry(owner, array, start)
                )
                pieces.append(array.tobytes() if size < _SMALL_ARRAY else raw_bytes(array).data)
            start += size
        return b"".join(entries), pieces

    def message(self, fields: Mapping[str, Any], body: Body | None = None) -> list[Piece]:
        texts = {
            name: plain_json(value).decode() if type(value) in _NESTED else str(value)
            for name, value in fields.items()
        }
        rest, pieces = body or (b"}", [])
        header = b'{"__metadata__":%b%b}' % (orjson.dumps(texts)[:-1], rest)
        size = len(header) + 7 & ~7
        return [size.to_bytes(8, "little") + header.ljust(size), *pieces]

    def framed(self, messages: list[list[Piece]]) -> list[Piece]:
        pieces: list[Piece] = []
        for message in messages:
            pieces.append(sum(map(len, message)).to_bytes(8, "little"))
            pieces += message
        return pieces

    def _layout_field(self, features: Features) -> bytes:
        key = features.names, [*features.loose], [*map(type, features.loose.values())]
        known, field = self._layout
        if key != known:
            kinds = {name: kind_of(feature) for name, feature in features.loose.items()}
            layout = orjson.dumps(dict.fromkeys(features.names, "dense") | kinds).decode()
            field = b',"layout":%b}' % orjson.dumps(layout)
            self._layout = key, field
        return field
