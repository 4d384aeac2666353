"""Strings and integers to ids: `vocabulary` and `hash_buckets`."""

import numpy as np

from recordfeed_engine.batch.decoding import kernels
from recordfeed_engine.batch.decoding.kernels import UNKNOWN
from recordfeed_engine.batch.decoding.values import Spans
from recordfeed_engine.core.native.farmhash import DECIMAL_BYTES
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Strings, Tensor, raw_bytes, splits_of


class Lookup:
    def __init__(self, vocabulary: Tensor | None, buckets: int | None) -> None:
        """The vocabulary is flat, has the values' type, and holds nothing twice."""
        self._buckets = buckets
        self._size = 0 if vocabulary is None else vocabulary.size
        if vocabulary is not None:
            words = Spans.of(vocabulary) if isinstance(vocabulary, Strings) else _bytes(vocabulary)
            self._words, self._bounds = words.data, splits_of(words.sizes)
            rows = 1 << (2 * self._size).bit_length()
            self._slots = np.full((rows, kernels.SLOT_COLUMNS), UNKNOWN, np.int64)
            kernels.insert_words(_hashes(words), self._slots)

    def ids(self, values: Spans | Ints, admit: Admit) -> Ints:
        admit(40 * len(values))
        places, hashes = np.full(len(values), UNKNOWN, np.int64), None
        if self._size:
            spans = values if isinstance(values, Spans) else _bytes(values)
            found = _hashes(spans)
            table = self._slots, self._words, self._bounds
            kernels.find_words(spans.data, spans.starts, spans.sizes, found, *table, places)
            hashes = found if spans is values else None
        if self._buckets:
            hashes = _hashes(values) if hashes is None else hashes
            kernels.fill_unknown(hashes, self._buckets, self._size, places)
        admit(-32 * len(values))
        return places


def _bytes(integers: Ints) -> Spans:
    """Integers are looked up as strings of eight bytes."""
    starts = np.arange(0, 8 * len(integers), 8)
    return Spans(raw_bytes(integers), starts, np.full(len(integers), 8))


def _hashes(values: Spans | Ints) -> Ints:
    hashes = np.empty(len(values), np.int64)
    if isinstance(values, Spans):
        kernels.hash_strings(values.data, values.starts, values.sizes, hashes)
    else:
        kernels.hash_integers(values, np.empty(DECIMAL_BYTES, np.uint8), hashes)
    return hashes
