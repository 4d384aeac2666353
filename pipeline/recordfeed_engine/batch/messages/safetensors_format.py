"""Messages as safetensors files: a u64 header size, a JSON header, then the tensors' bytes."""

from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from pydantic_core import to_json

from recordfeed_engine.batch.messages.base import Piece
from recordfeed_engine.batch.messages.compact import by_segment, narrowed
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


_Item: TypeAlias = tuple[int, str | Slab, Array | Strings, bytes]
"""A stretch of a message's bytes: the size of its items, its name or slab, its tensor, and how to
restore that. A string tensor stands for its bytes."""


@lru_cache(maxsize=1024)
def _entry_template(name: str, dtype: np.dtype[Any], rank: int) -> bytes:
    """To be filled with the shape, the two offsets and any further field."""
    return b',%b:{"dtype":"%b","shape":[%b],"data_offsets":[%%d,%%d]%%b}' % (
        to_json(name).replace(b"%", b"%%"),
        BY_NUMPY[dtype].safetensors.encode(),
        b",".join([b"%d"] * rank),
    )


def _entry(name: str, array: Array, start: int, restore: bytes) -> bytes:
    template = _entry_template(name, array.dtype, array.ndim)
    more = restore and b',"restore":' + restore
    return template % (*array.shape, start, start + array.nbytes, more)


def _slab_entries(slab: Slab, values: Array, start: int, restore: bytes) -> bytes:
    """`values` are the slab's as they are sent."""
    cache: dict[Any, bytes] = slab.layout.header_cache
    key = slab.rows, start, values.dtype, restore
    if (entries := cache.get(key)) is None:
        sent, row_bytes = Slab(slab.layout, slab.rows, values), slab.rows * values.itemsize
        entries = b"".join(
            _entry(name, sent[name], start + before * row_bytes, restore)
            for name, before in slab.layout.starts.items()
        )
        if len(cache) >= _CACHED_HEADERS:
            cache.clear()
        cache[key] = entries
    return entries


def _widest_first(features: Features, compact: bool, admit: Admit) -> list[_Item]:
    """The format allows no gaps, and this order keeps every tensor aligned."""
    if features.segments and not compact:
        features = Features(dict(features))  # looking them up spreads them over their tokens
    items: list[_Item] = [
        (sent.array.itemsize, name, *sent)
        for segments in features.segments
        for name, sent in by_segment(segments).items()
    ]

    def add(owner: str | Slab, array: Array) -> None:
        array, restore = narrowed(array, admit) if compact else (array, b"")
        items.append((array.itemsize, owner, array, restore))

    for slab in features.slabs:
        add(slab, slab.values)
    for name, feature in features.loose.items():
        for part, tensor in parts_of(name, feature).items():
            if isinstance(tensor, Strings):
                add(f"{part}:sizes", tensor.sizes)
                items.append((1, f"{part}:bytes", tensor, b""))
            else:
                add(part, tensor)
    items.sort(key=itemgetter(0), reverse=True)
    return items


class SafetensorsFormat:
    is_text = False
    stream_media_type = media_type = "application/octet-stream"

    def __init__(self, compact: bool = False) -> None:
        self.is_compact = compact
        self._layout: tuple[object, bytes] = (None, b"")

    def render(self, features: Features, admit: Admit) -> Body:
        entries, start = [self._layout_field(features)], 0
        pieces: list[Piece] = []
        for _, owner, tensor, restore in _widest_first(features, self.is_compact, admit):
            size = tensor.nbytes
            if isinstance(tensor, Strings):
                entries.append(_entry_template(owner, _BYTE, 1) % (size, start, start + size, b""))
                pieces += tensor.pieces
            else:
                if isinstance(owner, Slab):
                    entries.append(_slab_entries(owner, tensor, start, restore))
                else:
                    entries.append(_entry(owner, tensor, start, restore))
                pieces.append(tensor.tobytes() if size < _SMALL_ARRAY else raw_bytes(tensor).data)
            start += size
        return b"".join(entries), pieces

    def message(self, fields: Mapping[str, Any], body: Body | None = None) -> list[Piece]:
        texts = {
            name: plain_json(value).decode() if type(value) in _NESTED else str(value)
            for name, value in fields.items()
        }
        rest, pieces = body or (b"}", [])
        header = b'{"__metadata__":%b%b}' % (to_json(texts)[:-1], rest)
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
            layout = to_json(dict.fromkeys(features.names, "dense") | kinds).decode()
            field = b',"layout":%b}' % to_json(layout)
            self._layout = key, field
        return field
