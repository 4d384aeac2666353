"""Strings that are each a zlib or gzip stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from zlib_ng import zlib_ng

from recordfeed_engine.batch.decoding.values import BadValue, BadValues, Spans
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Strings

_DeflateError = cast(type[Exception], zlib_ng.error)
_ZLIB_OR_GZIP = 32 + 15
_INPUT_PIECE, _OUTPUT_PIECE = 64 * KIB, 512 * KIB


@dataclass(frozen=True)
class Inflation:
    most_bytes: int  # of one string
    limit: str  # what errors say that this is


def inflate(spans: Spans, inflation: Inflation, admit: Admit) -> Spans:
    inflated, problems = [], {}
    for index in range(len(spans)):
        try:
            inflated.append(_inflate_one(spans[index], inflation, admit))
        except BadValue as problem:
            problems[index] = str(problem)
    if problems:
        raise BadValues.of(problems, len(spans))
    sizes = np.array([sum(map(len, pieces)) for pieces in inflated], np.int64)
    admit(total := int(sizes.sum()))
    data = b"".join(piece for pieces in inflated for piece in pieces)
    admit(-total)  # the pieces
    return Spans.of(Strings(sizes, np.frombuffer(data, np.uint8)))


def _inflate_one(stored: Bytes, inflation: Inflation, admit: Admit) -> list[bytes]:
    pieces: list[bytes] = []
    size = 0
    try:
        for piece in _pieces(stored):
            if size + len(piece) > inflation.most_bytes:
                raise BadValue(f"it grows past {inflation.most_bytes:,} bytes ({inflation.limit})")
            admit(len(piece))
            pieces.append(piece)
            size += len(piece)
    except (BadValue, _DeflateError) as problem:
        admit(-size)
        raise BadValue(f"cannot be inflated: {problem}") from None
    return pieces


def _pieces(stored: Bytes) -> Iterator[bytes]:
    """Of one stream or, as gzip allows, of several in a row."""
    at = 0
    while at < len(stored) or not at:
        stream = zlib_ng.decompressobj(_ZLIB_OR_GZIP)
        while not stream.eof:
            given = stored[at : at + _INPUT_PIECE]
            piece = stream.decompress(given, _OUTPUT_PIECE)
            if not len(given) and not piece:
                raise BadValue("it is cut short")
            at += len(given) - len(stream.unused_data or stream.unconsumed_tail)
            yield piece
