"""Messages as safetensors files: a u64 header size, a JSON header, then the tensors' bytes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import orjson

from pipeline.messages.base import Piece
from pipeline.messages.json_format import plain_json
from pipeline.tensors.records import Admit
from pipeline.tensors.types import (
    Features,
    Slab,
    Strings,
    Tensor,
    dtype_of,
    kind_of,
    parts_of,
    raw_bytes,
)

_CACHED_HEADERS = 4


class Body(NamedTuple):
    header: bytes  # continues the header from inside `__metadata__`
    pieces: list[Piece]


def _entry(name: str, tensor: Tensor, start: int) -> bytes:
    """A string tensor stands for its bytes."""
    size = tensor.nbytes
    dtype, shape = (
        ("U8", (size,))
        if isinstance(tensor, Strings)
        else (dtype_of(tensor).safetensors, tensor.shape)
    )
    entry = {"dtype": dtype, "shape": shape, "data_offsets": (start, start + size)}
    return b",%b:%b" % (orjson.dumps(name), orjson.dumps(entry))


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


def _arrays(features: Features) -> Iterator[tuple[Slab | str, Tensor]]:
    yield from ((slab, slab.values) for slab in features.slabs)
    for name, feature in features.loose.items():
        for part, tensor in parts_of(name, feature).items():
            if isinstance(tensor, Strings):
                yield f"{part}:sizes", tensor.sizes
                yield f"{part}:bytes", tensor
            else:
                yield part, tensor


class SafetensorsFormat:
    is_text = False
    stream_media_type = media_type = "application/octet-stream"

    def __init__(self) -> None:
        self._layout: tuple[object, bytes] = (None, b"")

    def render(self, features: Features, admit: Admit) -> Body:
        entries, pieces, start = [self._layout_field(features)], [], 0
        # Widest first: the format allows no gaps, and this keeps every tensor aligned.
        for owner, array in sorted(
            _arrays(features), key=lambda item: -getattr(item[1], "itemsize", 1)
        ):
            entries.append(
                _slab_entries(owner, start)
                if isinstance(owner, Slab)
                else _entry(owner, array, start)
            )
            pieces += array.pieces if isinstance(array, Strings) else [raw_bytes(array).data]
            start += array.nbytes
        return Body(b"".join(entries), list(pieces))

    def message(self, fields: Mapping[str, Any], body: Body | None = None) -> list[Piece]:
        texts = {
            name: plain_json(value).decode() if isinstance(value, dict | list) else str(value)
            for name, value in fields.items()
        }
        rest, pieces = body or (b"}", [])
        header = b'{"__metadata__":%b%b}' % (orjson.dumps(texts)[:-1], rest)
        header += b" " * (-len(header) % 8)
        return [len(header).to_bytes(8, "little") + header, *pieces]

    def framed(self, messages: list[list[Piece]]) -> list[Piece]:
        pieces: list[Piece] = []
        for message in messages:
            pieces.append(sum(map(len, message)).to_bytes(8, "little"))
            pieces += message
        return pieces

    def _layout_field(self, features: Features) -> bytes:
        kinds = {name: kind_of(feature) for name, feature in features.loose.items()}
        key, field = self._layout
        if key != (features.names, kinds):
            layout = orjson.dumps(dict.fromkeys(features.names, "dense") | kinds).decode()
            field = b',"layout":%b}' % orjson.dumps(layout)
            self._layout = (features.names, kinds), field
        return field
